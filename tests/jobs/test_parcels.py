"""Which chunks share a lease and a worker's call."""

from types import SimpleNamespace

import pytest

from batchwell_server.jobs.chunks import Loading, _parcels
from batchwell_server.orders.order import Pick
from batchwell_server.sources.extents import CHUNK_BYTES, Extent, File


@pytest.mark.parametrize(
    ("chunks", "workers", "reading", "per_parcel"),
    [
        *((16, 2, {}, 1), (64, 2, {}, 4), (256, 2, {}, 8), (256, 16, {}, 2)),
        *((256, 2, {"images": True}, 1), (256, 2, {"transform": True}, 1)),
    ],
)
def test_chunks_share_a_call_only_where_they_are_many_and_quick(chunks, workers, reading, per_parcel):
    size = chunks * CHUNK_BYTES
    file = File(name="a", url="/a", size=size, version="", extent_bytes=CHUNK_BYTES, single_chunk=True)
    extents = [Extent(file, start, start + CHUNK_BYTES) for start in range(0, size, CHUNK_BYTES)]
    loadings = [Loading(Pick(0, extent, range(1)), key="", affinity=0) for extent in extents]
    source = SimpleNamespace(
        listing=SimpleNamespace(chunk_bytes=CHUNK_BYTES),
        reading=SimpleNamespace(**{"images": None, "transform": None} | reading),
    )
    expected = [loadings[start : start + per_parcel] for start in range(0, chunks, per_parcel)]
    assert _parcels(loadings, source, workers) == expected
