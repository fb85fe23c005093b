import tempfile
from functools import cache, partial
from pathlib import Path

import pytest

from batchwell import BatchDataset
from tests.support.images import TinyVlm


@pytest.fixture(scope="session")
def tiny(server):
    return cache(lambda name: TinyVlm(name, Path(tempfile.mkdtemp(dir=server.data_root))))


@pytest.fixture
def dataset(server, tiny):
    """Of a tiny Qwen2.5-VL, in the order of the file, unless a test says otherwise."""
    usual = {"task": "sft", "max_length": 512, "batch_size": 4, "shuffle": False, "processor": True}
    return partial(BatchDataset, server.address, tokenizer=tiny("qwen2_5_vl").folder, **usual)
