import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from batchwell import BatchwellError
from batchwell._connect.connection import Connection
from tests.support.small_job import write_job

TRAINER = """
import json, os, sys, psutil
from torch.utils.data import DataLoader
from batchwell import BatchDataset, SpecError

job = json.loads(sys.argv[1])
first, second = BatchDataset(**job), BatchDataset(**job, seed=1)
steps = [len(list(DataLoader(first, batch_size=None, num_workers=1))), len(list(second))]
[server] = [child for child in psutil.Process().children() if "private" in child.cmdline()]
folder = os.path.dirname(server.cmdline()[-1])
mode = oct(os.stat(folder).st_mode & 0o777)
server.kill()
try:
    list(BatchDataset(**job | {"batch_size": 0}))
except SpecError:  # Only a server says so.
    steps.append("answered")
processes = [child.pid for child in psutil.Process().children(recursive=True)]
print(json.dumps([steps, mode, folder, processes]))
"""


def test_one_private_server_serves_all_datasets_comes_back_and_ends_with_its_owner(tmp_path):
    job = write_job(tmp_path) | {"data": "text.jsonl"}
    command = [sys.executable, "-c", TRAINER, json.dumps(job)]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True, timeout=200).stdout
    steps, mode, folder, processes = json.loads(output)
    assert (steps, mode) == ([7, 7, "answered"], "0o700")
    assert not Path(folder).exists() and not psutil.pid_exists(processes[0])


def test_without_the_server_extra_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "fastokens")
    with pytest.raises(BatchwellError, match=r"without fastokens.*\[server\]"):
        Connection()
