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
        with Server(data_root=root) as server:
            yield server
