"""Three sources whose tokens show where they are from. The examples of one are nine times another's."""

import gzip
import json
from collections import Counter

from tests.support.data import GPT2
from tests.support.jobs import trained_ids

SIZES = {"long": 400, "short": 2000, "tiny": 20}
LENGTHS = {"long": (18, 54), "short": (2, 6), "tiny": (8, 12)}
FIRST_IDS = {"long": 100, "short": 20_000, "tiny": 40_000}
FINITE = {"tokenizer": GPT2, "task": "causal", "max_length": 64, "shuffle_window": 16384}
ENDLESS = FINITE | {"repeat": True}


def source_of(token):
    return list(SIZES)[token // 20_000]


def tokens_by_source(batches):
    return Counter(map(source_of, trained_ids(batches)))


def records_in(folder):
    lines = (
        line for path in sorted(folder.iterdir()) for line in gzip.decompress(path.read_bytes()).split(b"\n")
    )
    return [json.loads(line)["input_ids"] for line in lines if line]


def ids_in(folder):
    return [token for record in records_in(folder) for token in record]


def origins(batches, source=None):
    return [origin for batch in batches for origin in batch.info.origins if source in (None, origin.source)]
