"""What a cold pass over `hf://` asks of the hub, counted by an imitation of it on loopback."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from batchwell import BatchDataset
from benchmarks.cluster import count_tokens, new_redis, new_server
from benchmarks.corpora import TEXT, Corpora
from benchmarks.costs import Figures
from tests.support.hub import ROOT, Hub

# Files, rows per file, and rows per row group. A row has 3 KB of text, and 3 KB that is not read.
_LAYOUTS = ((2, 4_000, 1_000), (2, 40_000, 1_000), (2, 20_000, 20_000), (100, 500, 1_000))
_WORKERS = 8


def hub(corpora: Corpora, rounds: int) -> Figures:
    """These are counts, so one round is enough, and a busy machine changes nothing."""
    prose = " ".join(json.loads(line)["text"] for line in corpora.text.open())
    folder, read_bytes = corpora.scratch / "hub", {}
    for files, rows, group_rows in _LAYOUTS:
        paths = [folder / f"{files}-{rows}-{group_rows}/{number:03}.parquet" for number in range(files)]
        read_bytes[paths[0].parent.name] = sum(_write(path, prose, rows, group_rows) for path in paths)
    with Hub() as imitation:
        imitation.commit(folder)
        for layout, (name, needed) in zip(_LAYOUTS, read_bytes.items(), strict=True):
            _cold_pass(imitation, name, _local_tokenizer(corpora))
            calls = imitation.calls
            yield (
                "hf://, {} Parquet files of {:,} rows in groups of {:,}".format(*layout)
                + f": bytes moved against the {needed / 1e6:.0f} MB of the column",
                f"{imitation.all_sent / needed:.2f}x, with {calls['api']} API calls, "
                f"{calls['resolve']} requests for a file's link and {calls['download']} downloads",
            )


def _cold_pass(imitation: Hub, name: str, tokenizer: Path) -> None:
    with new_redis() as redis:
        server = new_server(redis, "--workers", _WORKERS, "--data-root", ROOT)
        server.env |= {"HF_ENDPOINT": imitation.url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        with server:
            imitation.reset_counts()
            spec = TEXT | {"tokenizer": str(tokenizer), "data": f"{ROOT}/{name}"}
            count_tokens(BatchDataset(server.address, **spec))


def _local_tokenizer(corpora: Corpora) -> Path:
    """The imitation has no models."""
    from transformers import AutoTokenizer

    if not (folder := corpora.scratch / "tokenizer").exists():
        AutoTokenizer.from_pretrained(TEXT["tokenizer"]).save_pretrained(folder)
    return folder


def _write(path: Path, prose: str, rows: int, group_rows: int) -> int:
    """A file with the columns of a web corpus. Gives the stored size of `text`."""
    rng = random.Random(path.name)

    def passages() -> Iterator[str]:
        for _ in range(rows):
            start = rng.randrange(len(prose) - 6000)
            yield prose[start : start + rng.randrange(200, 5800)]

    columns = {
        "text": list(passages()),
        "id": [f"<urn:uuid:{rng.getrandbits(128):032x}>" for _ in range(rows)],
        "url": [f"https://example.org/{rng.getrandbits(160):x}" for _ in range(rows)],
        "author": [rng.choice([None, "Anonymous"]) for _ in range(rows)],
        "html": list(passages()),
        "score": [rng.random() for _ in range(rows)],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group_rows)
    footer = pq.read_metadata(path)
    return sum(footer.row_group(at).column(0).total_compressed_size for at in range(footer.num_row_groups))
