import gzip
import json
import random
import tempfile
from pathlib import Path

import pytest

from tests.support.mixtures import FIRST_IDS, LENGTHS, SIZES


@pytest.fixture(scope="session")
def files(server):
    """Each source is four gzip shards of token ids, of which none comes twice."""
    root, found = Path(tempfile.mkdtemp(dir=server.data_root)), {}
    for name, size in SIZES.items():
        rng, first, records = random.Random(size), FIRST_IDS[name], []
        for _ in range(size):
            length = rng.randint(*LENGTHS[name])
            records.append({"input_ids": list(range(first, first + length))})
            first += length
        (found.setdefault(name, root / name)).mkdir()
        for shard in range(4):
            lines = map(json.dumps, records[shard * size // 4 : (shard + 1) * size // 4])
            (found[name] / f"{shard}.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    return found


@pytest.fixture
def mixture(files):
    def make(keyword, shares):
        return {name: {"data": files[name], keyword: share} for name, share in shares.items()}

    return make
