import itertools

import pytest

from tests.support.ranks import Launcher
from tests.support.servers import Server
from tests.support.tiny_models import Tiny
from tests.support.training import EXAMPLES, run_script


@pytest.fixture(scope="session")
def examples_server(tmp_path_factory):
    """It reads the examples' data, and what tests write."""
    with Server("--data-root", EXAMPLES, data_root=tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def launch(examples_server):
    with Launcher(examples_server.address) as launcher:
        yield launcher


@pytest.fixture
def train(launch, tiny, tmp_path):
    """Runs an example script, and gives each rank's `Run`. Runs with the same `output` share checkpoints."""
    fresh = itertools.count()

    def train(script, edits=None, *, ranks=2, output=None, crash_at=None, model=tiny.folder):
        return launch(
            ranks, run_script, script, model, tmp_path / str(output or next(fresh)), edits, crash_at
        )

    return train
