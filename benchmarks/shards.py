"""A corpus as pretraining data is published: many shards, sorted by domain."""

import gzip
import json
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# The shards of each domain.
DOMAINS = (150, 110, 80, 60, 50, 40, 30, 25, 20, 15, 12, 8)
SUFFIXES = {"gzip": "jsonl.gz", "zstd": "jsonl.zst", "Parquet": "parquet", "plain": "jsonl"}


@dataclass(frozen=True)
class Shards:
    """Domains differ in their number of shards, in their documents' length and in how well they compress.

    Shards differ in size by a log-normal factor. A record's `text` starts with the number of its shard.
    """

    text: Path
    scratch: Path
    mean_bytes: int
    domains: tuple[int, ...] = DOMAINS

    @cached_property
    def domain_of_shard(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.domains)), self.domains)

    @cached_property
    def records(self) -> np.ndarray:
        """Of each shard."""
        sizes = np.random.default_rng(0).lognormal(-0.08, 0.4, sum(self.domains)) * self.mean_bytes
        return np.maximum(sizes // self._document_bytes(self.domain_of_shard), 1).astype(int)

    def folder(self, kind: str) -> Path:
        folder = self.scratch / f"{sum(self.domains)}-shards-{self.mean_bytes}-{kind}"
        if not folder.exists():
            folder.mkdir(parents=True)
            prose = " ".join(json.loads(line)["text"] for line in self.text.open())
            prose = prose.encode("ascii", "ignore").decode()
            for shard, domain in enumerate(self.domain_of_shard.tolist()):
                path = folder / f"domain{domain:02}-{shard:04}.{SUFFIXES[kind]}"
                _write(path, kind, self._texts(prose, shard, domain))
        return folder

    def _document_bytes(self, domain):
        return 1500 + domain % 4 * 1000

    def _texts(self, prose: str, shard: int, domain: int) -> list[str]:
        """Every third domain says everything twice, as code and templates nearly do."""
        rng, repeats, texts = random.Random(shard), 1 + (domain % 3 == 1), []
        for _ in range(self.records[shard]):
            size = int(rng.uniform(0.2, 1.8) * self._document_bytes(domain)) // repeats
            start = rng.randrange(len(prose) - size)
            texts.append(f"{shard} {prose[start : start + size] * repeats}")
        return texts


def as_shards(path: Path, kind: str, count: int) -> Path:
    """The texts of a JSONL file, in their order, as a folder of shards."""
    folder = path.with_name(f"{path.stem}-{kind}")
    folder.mkdir()
    texts = [json.loads(line)["text"] for line in path.open()]
    for index in range(count):
        start, stop = (len(texts) * border // count for border in (index, index + 1))
        _write(folder / f"{index:04}.{SUFFIXES[kind]}", kind, texts[start:stop])
    return folder


def _write(path: Path, kind: str, texts: list[str]) -> None:
    if kind == "Parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=1000)
        return
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    if kind == "zstd":
        # As a stream, so that the file doesn't state the size of its content.
        with pa.CompressedOutputStream(str(path), "zstd") as stream:
            stream.write(lines)
    else:
        path.write_bytes(gzip.compress(lines, 1) if kind == "gzip" else lines)
