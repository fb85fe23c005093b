"""`gs://` with the real gcsfs, against an imitation of the service on loopback."""

import gzip

import fsspec
import pytest

from batchwell.errors import AccessError, DataError
from batchwell_server.sources.reader import read_chunk
from batchwell_server.sources.roots import DataRoots
from tests.support.gcs import gcs_bucket
from tests.support.sources import as_jsonl, documents, everything, plan, read

ROOTS = DataRoots(["gs://corpus"])


@pytest.fixture
def bucket():
    with gcs_bucket() as bucket:
        yield bucket


def test_a_bucket_gives_the_chunks_of_a_local_folder(corpus, bucket):
    for path in corpus.rglob("*.*"):
        bucket.put(str(path.relative_to(corpus)), path.read_bytes())
    for data in (".", "sub/d é+#%41.csv"):
        assert everything(data, "gs://corpus/data") == everything(data, corpus / "data")


def test_a_range_is_one_request_which_notices_a_change(bucket):
    text = as_jsonl(documents(60))
    bucket.put("changing.jsonl", text.encode())
    extents, reading = plan("changing.jsonl", roots=ROOTS, chunk_bytes=500)
    read_chunk(extents[0], 0, reading)
    bucket.requests.clear()
    assert len(read_chunk(extents[1], 0, reading))
    assert len(bucket.requests) == 1
    bucket.put("changing.jsonl", text.replace("says", "said").encode())
    with pytest.raises(DataError, match=r"changing\.jsonl changed"):
        read_chunk(extents[2], 0, reading)


def test_an_object_with_a_content_encoding_is_read_as_it_is_stored(bucket):
    """As `gcloud storage cp --gzip-local` leaves it: compressed, under its old name."""
    records = documents(2000)
    stored = gzip.compress(as_jsonl(records).encode(), 0)
    assert len(stored) > 64 << 10, "several ranges"
    bucket.put("encoded.jsonl", stored, contentEncoding="gzip")
    assert read("encoded.jsonl", roots=ROOTS, chunk_bytes=20_000) == records

    bucket.always_decompresses = True
    bucket.put("encoded.jsonl", stored, contentEncoding="gzip")
    with pytest.raises(DataError, match=r"encoded\.jsonl was sent whole.*--clear-content-encoding"):
        read("encoded.jsonl", roots=ROOTS)


def test_a_bucket_that_makes_its_readers_pay_names_the_variable(bucket):
    bucket.put("paid.jsonl", as_jsonl(documents(3)).encode())
    bucket.requester_pays = True
    with pytest.raises(AccessError, match="FSSPEC_GS_REQUESTER_PAYS"):
        read("paid.jsonl", roots=ROOTS)
    fsspec.config.set_conf_env(fsspec.config.conf, {"FSSPEC_GS_REQUESTER_PAYS": "my-project"})
    assert read("paid.jsonl", roots=ROOTS) == documents(3)
    assert "userProject=my-project" in bucket.requests[-1]
