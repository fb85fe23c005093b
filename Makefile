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
OLDEST_TRANSFORMERS := 'transformers[kernels]==5.3.0'
# An environment that has all of .venv, torch included, under what is installed into it.
SITE := -c 'import site; print(site.getsitepackages()[0])'
layered_environment = $(BIN)/python -m venv $(1) \
	&& echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(1)/bin/python $(SITE))/base.pth"
LAYERED_PIP := bin/python -m pip install --quiet --no-compile

.PHONY: test quick-test slow-test parallel-test oldest-test programs lint proto-check proto demo soak cluster-test hang-test memory upgrade-test banking77 bench release-bench

# Three at a time even on two cores, since many tests wait for servers.
test:
	$(MAKE) --jobs=3 .venv/.dev .venv-proto/.generator programs
	$(MAKE) lint
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

QUICK_TESTS := client server $(addprefix tests/,cases core layouts orders records steps tensors windows \
	chat/test_spans.py client/test_dataset.py client/test_state.py client/test_tensors.py sources/test_as_saved.py \
	sources/test_shapes.py stored/test_stored.py)

quick-test: .venv/.dev
	scripts/programs.sh redis-server
	$(BIN)/pytest -n 2 --dist loadfile $(QUICK_TESTS) $(ARGS)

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
	scripts/programs.sh redis-server ip nginx
	$(BIN)/python -m tests.faults.soak $(ARGS)

# Like the soak, it needs root for its network namespaces.
cluster-test: .venv/.dev
	scripts/programs.sh redis-server ip nginx promtool munged slurmctld slurmd sbatch
	$(BIN)/pytest tests/cluster $(ARGS)

hang-test: .venv/.dev
	scripts/programs.sh redis-server
	$(BIN)/python -m tests.faults.hangs
	$(BIN)/python -m tests.faults.forks $(ARGS)

memory: .venv/.dev
	$(BIN)/python -m tests.faults.memory $(ARGS)

upgrade-test: .venv/.dev
	scripts/programs.sh redis-server
	$(BIN)/python -m tests.upgrade.mixed_versions $(FIRST_RELEASE)

banking77: .venv/.dev
	$(BIN)/python -m tests.trainers.banking77 $(ARGS)

# The slow tests of the trainers, with DeepSpeed and torchtitan, which slow-test skips.
parallel-test: .venv-parallel/.installed
	PATH="$(CURDIR)/.venv-parallel/bin:$$PATH" .venv-parallel/bin/python -m pytest -m slow tests/trainers $(ARGS)

# The server stays on the newest transformers, as it needs. Some of .venv's pytest plugins are too new for the rest.
oldest-test: .venv-oldest/.installed
	TEST_SERVER_PYTHON=$(CURDIR)/$(BIN)/python PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		.venv-oldest/bin/python -m pytest -p pytest_timeout tests/trainers \
		-k 'not (lightning or accelerate or torch or agreement or guides or isolation or recipes)' $(ARGS)

bench: .venv/.bench
	scripts/programs.sh redis-server
	$(BIN)/python -m benchmarks $(ARGS)

release-bench: .venv/.dev
	scripts/programs.sh redis-server
	$(BIN)/python -m benchmarks.release $(FIRST_RELEASE) $(ARGS)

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
# Any other boto3 would send pip through years of releases, in search of one that suits s3fs.
.venv/.bench: .venv/.dev
	$(PIP) matplotlib lightning-utilities obstore tifffile zephon==0.2.0 gigatoken==0.10.0 \
		boto3==$$($(BIN)/python -c 'import botocore; print(botocore.__version__)')
	$(PIP) --no-deps litdata==0.2.76
	@touch $@

# Without their own requirements, which would bring GPU kernels and change other packages.
.venv-parallel/.installed: .venv/.dev
	$(call layered_environment,.venv-parallel)
	.venv-parallel/$(LAYERED_PIP) einops grain==0.2.18 hjson msgpack ninja py-cpuinfo pydantic tensorboard
	.venv-parallel/$(LAYERED_PIP) --no-deps deepspeed==0.20.3 torchtitan==0.4.0 spmd_types==0.3.1
	@touch $@

.venv-oldest/.installed: .venv/.dev
	$(call layered_environment,.venv-oldest)
	.venv-oldest/$(LAYERED_PIP) $(OLDEST_TRANSFORMERS)
	@touch $@

.venv-proto/.generator:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install --quiet $(GENERATOR)
	@touch $@
