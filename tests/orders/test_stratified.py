"""The streaming and global orders of sources far larger than a test could write, whose files are made up."""

import hashlib
import math
import random
from collections import Counter

import numpy as np
import pytest

from batchwell_server.core.spec import Spec
from batchwell_server.orders import open_order
from batchwell_server.orders.order import ExtentSize, Reached, WindowId
from batchwell_server.sources.extents import CHUNK_BYTES, File, Listing

KIB, MIB = 1 << 10, 1 << 20


class Corpus:
    """Compressed files that hold so many bytes at such a ratio. A ratio of 0 stands for a plain file."""

    def __init__(self, sizes, ratios, record=1, **spec):
        self.sizes, self.ratios, self.record = sizes, ratios, record
        files = [
            File(
                name=f"{index:05}",
                url="",
                size=size // (ratio or 1),
                version="",
                extent_bytes=size if ratio else CHUNK_BYTES,
                single_chunk=not ratio,
                expansion=3 if ratio else 1,
            )
            for index, (size, ratio) in enumerate(zip(sizes, ratios, strict=True))
        ]
        spec = Spec(
            sources=(), tokenizer="", task="", max_length=8, batch_size=1, **{"order": "streaming"} | spec
        )
        counts = [
            ExtentSize(self.chunks(index), sizes[index], 0) for index, ratio in enumerate(ratios) if ratio
        ]
        self.order = open_order(
            spec, Listing(tuple(files), CHUNK_BYTES), 0, 0, counts if spec.order == "global" else None
        )

    def chunks(self, file):
        size = self.sizes[file]
        if self.record > 128 * KIB:
            return math.ceil(size / self.record)
        return math.ceil(size / (32 * KIB)) if size <= 128 * KIB else 3 + math.ceil(size / (128 * KIB))

    def offset(self, file, chunk):
        if self.record > 128 * KIB:
            return min(chunk * self.record, self.sizes[file])
        return min(chunk * 32 * KIB if chunk <= 4 else (chunk - 3) * 128 * KIB, self.sizes[file])

    def reached(self, pick):
        if not self.ratios[pick.file_index]:
            return Reached(1, True, 0)
        share = self.offset(pick.file_index, pick.chunks.stop) / self.sizes[pick.file_index]
        size = self.offset(pick.file_index, pick.chunks.stop) - self.offset(
            pick.file_index, pick.chunks.start
        )
        # The ratio drifts by a tenth along a file, so early estimates are off.
        return Reached(share * (1 + (pick.file_index % 3 - 1) * (1 - share) / 10), share == 1, size)

    def windows(self, epoch=0):
        """Each window that holds records: its id, and the file, the start and the bytes of each chunk."""
        at = WindowId(epoch)
        while at.epoch == epoch:
            assert self.order.has(at) and 0 <= self.order.progress(at) < 1
            picks, held = self.order.picks(at), []
            for pick in (pick for pick in picks if not pick.only_measured):
                if not self.ratios[file := pick.file_index]:
                    held.append((file, pick.extent.start, pick.extent.size))
                    continue
                for chunk in pick.chunks[: max(self.chunks(file) - pick.chunks.start, 0)]:
                    held.append(
                        (file, start := self.offset(file, chunk), self.offset(file, chunk + 1) - start)
                    )
            if held:
                yield at, held
            following = self.order.after(at, list(map(self.reached, picks)))
            assert self.order.predict(at) in (None, following)
            at = following


def random_corpus(rng, **spec):
    count, kinds = rng.choice([1, 2, 7, 150, 400]), rng.choice([[0], [2, 3, 20], [0, 3]])
    sizes = [int(rng.lognormvariate(0, 1.5) * 100 * MIB / count) + 99 for _ in range(count)]
    return Corpus(sizes, rng.choices(kinds, k=count), shuffle_window=rng.choice([4, 32, 256]) * MIB, **spec)


@pytest.mark.parametrize("order", ["streaming", "global"])
def test_an_epoch_has_every_byte_once_in_windows_of_bounded_size(order):
    rng = random.Random(0)
    for _ in range(15):
        corpus = random_corpus(rng, order=order, seed=rng.randrange(99))
        windows = [held for _, held in corpus.windows(epoch=2)]
        ends = [0] * len(corpus.sizes)
        for file, start, size in sorted(chunk for held in windows for chunk in held):
            assert start == ends[file]
            ends[file] += size
        assert ends == corpus.sizes
        assert max(sum(size for *_, size in held) for held in windows) < 3 * corpus.order.window_bytes


def published(count=600, mean=8 * MIB, **spec):
    """Twelve domains of unequal size, each of which compresses in its own way."""
    domains = (12 * np.linspace(0, 0.999, count) ** 2).astype(int)
    sizes = (np.random.default_rng(0).lognormal(0, 0.4, count) * mean).astype(int)
    return Corpus(sizes.tolist(), (2 + domains % 5).tolist(), **spec), domains


@pytest.mark.parametrize("window", [32, 256])
def test_every_window_of_sorted_shards_has_the_true_shares_and_none_is_small(window):
    corpus, domains = published(shuffle_window=window * MIB)
    true = np.bincount(domains, corpus.sizes) / sum(corpus.sizes)
    sizes, distances = [], []
    for _, held in corpus.windows():
        files, _, lengths = np.array(held).T
        sizes.append(lengths.sum() / MIB)
        assert len(set(files)) >= 120
        distances.append(np.abs(np.bincount(domains[files], lengths, 12) / lengths.sum() - true).sum() / 2)
    # 512 rows of a perfect shuffle are 0.055 away on average. The drift shows most at the end of a group.
    assert np.mean(distances) < 0.035 and max(distances) < 1.5 * 0.055
    assert sizes[:2] == pytest.approx([8, 16], rel=0.15)
    assert 0.65 * window < min(sizes[5:]) <= max(sizes) < 1.5 * window


@pytest.mark.parametrize("order", ["streaming", "global"])
def test_records_far_longer_than_a_chunk_do_not_swell_the_windows(order):
    corpus = Corpus([30 * MIB] * 130, [3] * 130, record=600 * KIB, order=order)
    sizes = [sum(size for *_, size in held) for _, held in corpus.windows()]
    assert sum(sizes) == sum(corpus.sizes) and max(sizes) < 64 * MIB and np.median(sizes) > 6 * MIB


def test_most_windows_can_be_named_before_the_one_before_them_is_read():
    corpus, _ = published(count=130, mean=100 * MIB)
    known = Counter(corpus.order.predict(at) is not None for at, _ in corpus.windows())
    assert known[True] > 350 and known[False] < 25


def test_a_terabyte_of_plain_files_starts_with_a_small_window_from_all_over_it():
    windows = Corpus([1 << 30] * 1000, [0] * 1000).windows()
    first = [next(windows)[1] for _ in range(4)]
    assert [len(held) * CHUNK_BYTES / MIB for held in first] == pytest.approx([8, 16, 32, 32], rel=0.01)
    assert np.bincount([file // 125 for file, *_ in first[0]]).tolist() == pytest.approx([4] * 8, abs=1)


@pytest.mark.parametrize("ratio", [0, 2, 6])
def test_a_source_that_fits_is_one_window(ratio):
    assert len(list(Corpus([MIB] * 10 + [5000] * 300, [ratio] * 310).windows())) == 1


@pytest.mark.parametrize(
    ("order", "released"), [("streaming", "40d78e1b80d5324b"), ("global", "25f9420ccc7a7970")]
)
def test_the_order_of_a_large_source_is_the_one_that_was_released(order, released):
    """Saved positions depend on it, as on what `tests/stored` pins for small sources."""
    sizes = [(index * 7919 % 900 + 1) * 9000 for index in range(500)]
    corpus = Corpus(sizes, [index % 7 for index in range(500)], order=order, seed=3)
    windows = [(at.group, at.window, at.offsets, held) for at, held in corpus.windows(epoch=2)]
    assert hashlib.sha256(repr(windows).encode()).hexdigest()[:16] == released
