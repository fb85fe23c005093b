import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def programs(monkeypatch, pytestconfig):
    """The PATH of `make test`."""
    folders = [Path(sys.executable).parent, os.environ["PATH"], pytestconfig.rootpath / ".tools/bin"]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
