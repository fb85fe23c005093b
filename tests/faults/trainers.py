"""Ranks as threads, which note a digest of every batch that they get."""

import math
import threading
from unittest import mock

import torch
import xxhash

from batchwell import BatchDataset
from batchwell._connect import connection
from tests.faults.cluster import SPEC
from tests.support.servers import Server
from tests.support.streams import NARROW


def digest(batch):
    info = batch.info
    hashed = xxhash.xxh3_128(repr((info.state, info.tokens, info.loss_tokens, info.origins)).encode())
    for key, value in batch.items():
        is_tensor = isinstance(value, torch.Tensor)
        hashed.update(repr((key, value.dtype, value.shape) if is_tensor else (key, value)).encode())
        hashed.update(value.numpy().tobytes() if is_tensor else b"")
    return hashed.digest()


class Trainers:
    """A context manager. Each rank goes through `epochs`, but only as far as `allow` lets it."""

    def __init__(self, addresses, world_size, epochs=lambda: [0], **spec):
        self.digests = [[] for _ in range(world_size)]
        self._limit, self._closed, self._errors = 0, False, []
        self._changed = threading.Condition()
        datasets = [
            BatchDataset(addresses, rank=rank, world_size=world_size, prefetch=0, **SPEC | spec)
            for rank in range(world_size)
        ]
        self._running = set(range(world_size))
        self._threads = [
            threading.Thread(target=self._train, args=(rank, dataset, epochs()), daemon=True)
            for rank, dataset in enumerate(datasets)
        ]

    def __enter__(self):
        # Or a whole epoch would arrive before a fault could strike it.
        self._narrowing = mock.patch.object(
            connection, "_CHANNEL_OPTIONS", connection._CHANNEL_OPTIONS + NARROW
        )
        self._narrowing.start()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(10)
        self._narrowing.stop()

    def allow(self, batches=math.inf):
        with self._changed:
            self._limit = batches
            self._changed.notify_all()

    def run(self, batches=math.inf):
        """The digests, once every rank has that many or has ended."""
        self.allow(batches)

        def arrived():
            return self._errors or all(len(self.digests[rank]) >= batches for rank in self._running)

        with self._changed:
            assert self._changed.wait_for(arrived, 200), f"ranks are stuck at {list(map(len, self.digests))}"
        if self._errors:
            raise self._errors[0]
        return self.digests

    def _train(self, rank, dataset, epochs):
        mine = self.digests[rank]
        try:
            if self._may_go_on(mine):
                for epoch in epochs:
                    dataset.set_epoch(epoch)
                    for batch in dataset:
                        mine.append(digest(batch))
                        if not self._may_go_on(mine):
                            return
        except Exception as error:
            self._errors.append(error)
        finally:
            with self._changed:
                self._running.remove(rank)
                self._changed.notify_all()

    def _may_go_on(self, mine):
        with self._changed:
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or len(mine) < self._limit)
            return not self._closed


def calm_run(folder, world_size, epochs=lambda: [0], **spec):
    """Each rank's digests from a server of its own, with no Redis and no fault."""
    with Server(data_root=folder) as server, Trainers(server.address, world_size, epochs, **spec) as trainers:
        return trainers.run()
