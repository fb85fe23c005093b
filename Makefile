# Each target installs what it needs: Python packages into .venv, programs as scripts/programs.sh says.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.tools/bin
# Or each of the tests' many servers would compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
# Installed first and alone, so that no other package picks another.
TORCH := torch==2.13.0
FIRST_RELEASE := 5c770a7
# Its output runs on protobuf 5 to 7. It needs an old protobuf itself, hence an environment of its own.
GENERATOR := grpcio-tools==1.65.5
PROTOC := .venv-proto/bin/python -m grpc_tools.protoc --proto_path=proto
generate = $(PROTOC) --python_out=$(1) --pyi_out=$(1) proto/batchwell/v1/*.proto \
	&& $(PROTOC) --grpc_python_out=$(1) proto/batchwell/v1/service.proto

.PHONY: test slow-test programs lint proto-check proto demo soak memory upgrade-test banking77 bench

# Three at a time even on two cores, since many tests wait for servers.
test:
	$(MAKE) --jobs=3 .venv/.dev .venv-proto/.generator programs
	$(MAKE) lint
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

slow-test: .venv/.dev programs
	$(BIN)/pytest -n 3 --dist loadfile -m slow $(ARGS)

programs:
	scripts/programs.sh redis-server chromium shellcheck docker-compose minio buf

lint: .venv/.dev proto-check
	scripts/programs.sh shellcheck
	shellcheck .ci/run scripts/*.sh deploy/*.sbatch
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

proto-check: .venv-proto/.generator
	scripts/programs.sh buf
	cd proto && buf lint
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call generate,$$fresh) \
		&& diff -r -x '__*' "$$fresh/batchwell/v1" client/batchwell/v1 \
		|| { echo "The generated code is stale: run make proto."; exit 1; }

proto: .venv-proto/.generator
	$(call generate,client)

demo: .venv/.demo
	$(BIN)/python examples/demo.py $(ARGS)

soak: .venv/.dev
	scripts/programs.sh redis-server
	$(BIN)/python -m tests.faults.soak $(ARGS)

memory: .venv/.dev
	$(BIN)/python -m tests.faults.memory $(ARGS)

upgrade-test: .venv/.dev
	scripts/programs.sh redis-server
	$(BIN)/python -m tests.upgrade.mixed_versions $(FIRST_RELEASE)

banking77: .venv/.dev
	$(BIN)/python -m tests.trainers.banking77 $(ARGS)

bench: .venv/.bench
	scripts/programs.sh redis-server
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) $(TORCH)
	@touch $@

.venv/.demo: .venv/.torch pyproject.toml
	$(PIP) --editable '.[server]'
	@touch $@

.venv/.dev: .venv/.torch pyproject.toml
	$(PIP) --editable '.[dev]'
	@touch $@

# LitData's own requirements would bring torchvision, and with it another torch.
.venv/.bench: .venv/.dev
	$(PIP) --editable '.[dev]' matplotlib boto3 lightning-utilities obstore tifffile
	$(PIP) --no-deps litdata==0.2.76
	@touch $@

.venv-proto/.generator:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install --quiet $(GENERATOR)
	@touch $@
