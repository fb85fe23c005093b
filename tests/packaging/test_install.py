"""batchwell is really built and installed. What it declares that it needs, and nothing else, is linked in
from the environment of the tests, which saves downloading gigabytes."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.data import ROOT
from tests.support.ports import free_port
from tests.support.program import PROGRAM, expected_output, output_of, running, write_chats


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from only those files that the image is built from."""
    source = tmp_path_factory.mktemp("source")
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            path = ROOT / line[1:]
            if path.is_dir():
                # Other tests' imports write and rename files there while it is copied.
                shutil.copytree(path, source / path.name, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(path, source)
    output_of(sys.executable, "-m", "build", "--no-isolation", source)
    [built] = source.glob("dist/*.whl")
    return built


def needs(distribution, extras, seen):
    for requirement in map(Requirement, distribution.requires or ()):
        marker, key = requirement.marker, (requirement.name, *requirement.extras)
        if key not in seen and (not marker or any(marker.evaluate({"extra": one}) for one in ["", *extras])):
            seen.add(key)
            yield (needed := importlib.metadata.distribution(requirement.name))
            yield from needs(needed, requirement.extras, seen)


def link(distribution, site):
    shared = ("google", "nvidia")  # Folders that several distributions write to.
    tops = {file.parts[: 2 if file.parts[0] in shared else 1] for file in distribution.files}
    for top in tops:
        if not (path := site.joinpath(*top)).exists():
            path.parent.mkdir(exist_ok=True)
            path.symlink_to(distribution.locate_file(Path(*top)))


def install(source, extras, folder):
    """The programs of a new environment."""
    venv.create(folder, symlinks=True)
    output_of(sys.executable, "-m", "pip", "--python", folder, "install", "--no-deps", "--no-compile", source)
    [site] = folder.glob("lib/*/site-packages")
    [installed] = importlib.metadata.distributions(name="batchwell", path=[str(site)])
    for distribution in needs(installed, extras, set()):
        link(distribution, site)
    return folder / "bin"


def has(programs, module):
    found = f"import importlib.util; print(bool(importlib.util.find_spec('{module}')))"
    return output_of(programs / "python", "-I", "-c", found) == "True"


def test_a_server_with_no_torch_feeds_a_client_with_no_transformers_or_redis(wheel, tmp_path):
    server, client = install(wheel, ["server"], tmp_path / "s"), install(wheel, ["torch"], tmp_path / "c")
    modules = ["torch", "transformers", "redis"]
    assert [has(server, module) for module in modules] == [False, True, True]
    assert [has(client, module) for module in modules] == [True, False, False]

    write_chats(tmp_path)
    address = f"127.0.0.1:{free_port()}"
    serve = [server / "batchwell", "serve", "--listen", address]
    with running(serve, [server / "batchwell", "health", "--server", address], cwd=tmp_path):
        env = os.environ | {"BATCHWELL_ADDRESS": address}
        assert output_of(client / "python", "-I", "-c", PROGRAM, env=env) == expected_output()

    refused = subprocess.run([client / "batchwell", "serve"], capture_output=True, text=True, timeout=60)
    assert refused.returncode and "[server]" in refused.stderr and "Traceback" not in refused.stderr


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_an_install_from_a_git_url_runs_the_main_job_on_its_private_server(tmp_path):
    programs = install(f"git+file://localhost{ROOT}", ["server", "torch"], tmp_path / "env")
    write_chats(tmp_path)
    assert output_of(programs / "python", "-I", "-c", PROGRAM, cwd=tmp_path) == expected_output()
