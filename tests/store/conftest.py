import secrets

import pytest

from batchwell_server.store import breaker, objects
from tests.support.hosts import minio


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(breaker, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(objects, "_RETRY_PAUSES", (0, 0))


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A client of a real MinIO, which the variables of this process point to."""
    with minio(tmp_path_factory.mktemp("minio")) as (client, _):
        yield client


@pytest.fixture
def url(s3):
    return f"s3://corpus/{secrets.token_hex(4)}"
