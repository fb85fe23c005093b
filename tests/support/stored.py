"""The data of `tests/stored`, in another place than where its states were saved."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.data import ROOT
from tests.support.glm import save_glm_tokenizer
from tests.support.servers import Server

STORED = ROOT / "tests/stored"


@contextmanager
def serving_a_copy():
    with tempfile.TemporaryDirectory() as scratch:
        root = shutil.copytree(STORED / "data", Path(scratch, "data"))
        save_glm_tokenizer(root / "glm")
        with Server("--store", store := Path(scratch, "store"), data_root=root) as server:
            server.store = store
            yield server
