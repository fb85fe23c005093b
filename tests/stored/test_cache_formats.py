"""Cache keys hold a version and not the code, so a change to what is cached must raise that version.

When a test here fails, raise the version that it names in `jobs/keys.py`, and put it here with its digest.
"""

import hashlib
import shutil
from collections import Counter

import numpy as np

from batchwell._connect.connection import Connection
from batchwell._connect.releases import with_order
from batchwell._describe.spec import to_spec
from batchwell.v1.service_pb2 import SurveyRequest
from batchwell_server.batches.finished import Packet, dump_packet
from batchwell_server.core.examples import Examples
from batchwell_server.core.spec import Spec
from batchwell_server.core.tokens import Tokens
from batchwell_server.jobs.keys import BATCHES_VERSION, TOKENS_VERSION
from batchwell_server.layouts import LAYOUTS
from batchwell_server.orders import open_order
from batchwell_server.orders.order import Reached, WindowId
from batchwell_server.sources.extents import File, Listing
from batchwell_server.tasks import make_task
from batchwell_server.tokenizer.vocabulary import Vocabulary
from batchwell_server.windows.content import Content
from batchwell_server.windows.index import dump_index
from batchwell_server.windows.payload import dump_rows
from batchwell_server.windows.window import build_window
from tests.stored.test_stored import SPECS
from tests.support.data import read_jsonl
from tests.support.sources import save
from tests.support.store import entry_files
from tests.support.stored import STORED

TOKENS = {8: "452a6ac412582e1d", 9: "452a6ac412582e1d"}
BATCHES = {9: "aeb9a7f83f0ed37d", 10: "2c562ea8090c4b4a"}

CHATS = [
    {
        "messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "No.", "weight": 0}]
        * 2
    },
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "assistant", "content": "<|im_end|>"},
        ]
    },
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi."}]},
            {"role": "gpt", "content": "Yes."},
        ]
    },
    {"messages": 5},
]


def digest_of(values):
    return hashlib.sha256(repr(list(values)).encode()).hexdigest()[:16]


def test_a_change_to_tokenized_chunks_raises_their_version(copy):
    folder = shutil.copytree(STORED / "data", copy.data_root / "formats")
    answers = list(read_jsonl(folder / "answers.jsonl").values())
    specs = [spec for name, spec in SPECS.items() if name == spec["task"] or name == "pad"]
    for suffix in ("csv", "json", "parquet", "arrow"):
        specs.append(SPECS["sft"] | {"data": save(folder / f"answers.{suffix}", answers).name})
    specs.append(SPECS["sft"] | {"data": save(folder / "chats.jsonl", CHATS).name, "on_error": "skip"})
    specs.append(SPECS["sft"] | {"task": {"sft": {"generate": True}}})

    def survey(spec):
        """Its last report comes when the store has all that was computed."""
        request = SurveyRequest(spec=with_order(to_spec(spec)), world_size=1)
        assert not list(Connection(copy.address).survey(request))[-1].cache_failed
        return set(entry_files(copy.store))

    before = survey(SPECS["pad"])
    *_, after = (survey(spec | {"data": f"formats/{spec['data']}"}) for spec in specs)
    # Without the header, whose checksum covers the key and so the folder's path.
    values = sorted(path.read_bytes()[16:] for path in after - before)
    chunks = [value for value in values if 0x90 <= value[0] < 0xA0]  # MessagePack arrays, unlike totals.
    assert len(chunks) > 300
    assert digest_of(chunks) == TOKENS.get(TOKENS_VERSION), "raise TOKENS_VERSION"


def test_a_change_to_windows_or_packets_as_they_are_cached_raises_their_version():
    """What they mean is pinned by the other tests in this folder."""
    spec = Spec(sources=(), tokenizer="", task="causal", max_length=16, batch_size=1, order="streaming")
    unused = dict.fromkeys(["name", "content_digest", "behaviour_digest"], "") | {"prefix": (), "suffix": ()}
    tables = {"ids": {"e": 1}, "added_ids": {}, "special_tokens": {"eos_token": "e"}, "chat_templates": {}}
    vocabulary = Vocabulary(size=999, special_ids=frozenset(), position_offset=0, **unused, **tables)
    lengths = np.arange(3, 13)
    ids = np.arange(lengths.sum(), dtype=np.uint16)
    examples = Examples((Tokens.of(lengths, ids=ids, trained=ids % 5 > 0),), lengths * 100, lengths % 2)
    content = Content(
        examples=examples, counts=Counter(read=10), reached=[Reached(0.5, False, 99)], stored_bytes=0
    )
    order = open_order(spec, Listing((File.undivided("a", "a", 99, ""),), 1 << 18), 0, 0, None)
    window = build_window(content, make_task(spec, vocabulary), LAYOUTS["pack"], order, WindowId(0))
    values = [
        dump_index(window.index),
        *map(bytes, next(dump_rows(window.rows))),
        dump_packet(Packet(b"run", b"end", 7, 1)),
    ]
    assert digest_of(values) == BATCHES.get(BATCHES_VERSION), "raise BATCHES_VERSION"
