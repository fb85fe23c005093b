import os
import tempfile
from functools import partial
from pathlib import Path

import pytest

from tests.support.data import SHARED
from tests.support.redis import Redis
from tests.support.servers import Server

# Tests run side by side, and threads that spin make their tiny models many times slower.
# torch reads this when it is first imported, which nothing above does.
os.environ["OMP_NUM_THREADS"] = "1"
# tests/stored/test_later_tasks.py pins their order.
LATER_TASKS = ("kto", "classification", "token_classification", "embedding")


@pytest.fixture(scope="session", autouse=True)
def user_cache(tmp_path_factory):
    """Keeps the stores of private servers out of the real cache folder, and leaves downloads in it.

    BATCHWELL_STORE would not do, since some tests clear batchwell's variables.
    """
    real = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = tmp_path_factory.mktemp("user-cache")
    with pytest.MonkeyPatch.context() as patch:
        for name, subfolder in {"HF_HOME": "huggingface", "PIP_CACHE_DIR": "pip"}.items():
            patch.setenv(name, os.environ.get(name, str(real / subfolder)))
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.delenv("BATCHWELL_STORE", raising=False)
        patch.delenv("BATCHWELL_STORE_SIZE", raising=False)
        yield folder


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real server with a real Redis (`server.redis`). It can also read `../shared`, by absolute paths.

    A test that needs a transform writes it into the file `server.transforms`.
    """
    public = ["--data-root", SHARED] if SHARED.exists() else []
    root = tmp_path_factory.mktemp("root")
    transforms = tmp_path_factory.mktemp("operator") / "transforms.py"
    transforms.write_text("def unchanged(record):\n    return record\n")
    with (
        Redis("--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru") as redis,
        Server("--redis", redis.url, *public, "--transforms", transforms, data_root=root) as server,
    ):
        server.redis, server.transforms = redis, transforms
        yield server
        server.check_log()


@pytest.fixture
def folder(server):
    """A fresh folder that the server may read."""
    return Path(tempfile.mkdtemp(dir=server.data_root))


@pytest.fixture(autouse=True)
def released_order(request):
    """`tests/stored` stays as it was released, when the legacy order was the only one and had no name.

    The tests there that load a state are not told, since the state has to choose that order by itself.
    """
    if getattr(request.node, "originalname", "") == "test_every_task_has_its_order_pinned":
        released = [task for task in request.module.TASKS if task not in LATER_TASKS]
        request.getfixturevalue("monkeypatch").setattr(request.module, "TASKS", released)
    if getattr(request.node, "originalname", "") == "test_the_order_is_the_one_that_was_released":
        legacy = partial(request.module.BatchDataset, order="legacy")
        request.getfixturevalue("monkeypatch").setattr(request.module, "BatchDataset", legacy)
