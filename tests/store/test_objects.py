import json
import socket

import fsspec
import pytest

from batchwell_server.store import breaker, writes
from batchwell_server.store.objects import ObjectBackend
from tests.support.hosts import WebHost
from tests.support.ports import free_port
from tests.support.store import fill, held, opened, values
from tests.support.waiting import asynchronous, eventually


@asynchronous
async def test_values_outlive_the_store_and_a_damaged_one_is_replaced(s3, url):
    entries = values(20) | {"survey:5f2c": bytes(1 << 20)}
    async with opened(url) as store:
        assert (str(store), store.capacity) == (url, 0)
        assert await fill(store, entries)
    async with opened(f"{url}/") as store:
        assert await held(store, [*values(30), "survey:5f2c"]) == entries
        listed = s3.list_objects_v2(Bucket="corpus", Prefix=url.rpartition("/")[2])["Contents"]
        s3.put_object(Bucket="corpus", Key=max(listed, key=lambda each: each["Size"])["Key"], Body=b"damaged")
        assert await held(store, entries) == values(20)
        store.backfill("chunk:5f2c:0", b"not written")
        store.backfill("new", b"written")
        await fill(store, {"survey:5f2c": entries["survey:5f2c"]})
        assert await held(store, [*entries, "new"]) == entries | {"new": b"written"}


@asynchronous
async def test_the_chunks_of_an_unknown_file_are_not_asked_for_one_by_one(url, monkeypatch):
    asked, read = [], ObjectBackend.read
    monkeypatch.setattr(ObjectBackend, "read", lambda self, key: asked.append(key) or read(self, key))
    async with opened(url) as store:
        await fill(store, values(1))
        assert await held(store, [*values(2048, 0, "chunk:unknown"), *values(10)]) == values(1)
    assert sorted(asked) == sorted(values(10))


@asynchronous
async def test_a_read_only_bucket_is_still_read(s3, url, monkeypatch, caplog):
    def allow(*actions):
        resources = ["arn:aws:s3:::corpus", "arn:aws:s3:::corpus/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": actions, "Resource": resources}
        s3.put_bucket_policy(
            Bucket="corpus", Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        )

    async with opened(url) as store:
        await fill(store, values(10))
    allow("s3:GetObject", "s3:ListBucket")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    async with opened(url) as store:
        assert not await fill(store, values(20))
        assert await held(store, values(20)) == values(10)
        allow("s3:GetObject", "s3:ListBucket", "s3:PutObject")
        await eventually(store.flush)
    failure, recovery = caplog.messages
    assert "keeps nothing new: PermissionError. Check" in failure and "keeps values again" in recovery


@asynchronous
async def test_a_missing_bucket_is_reported_and_not_made(s3, caplog):
    async with opened("s3://absent/tokens") as store:
        assert not await fill(store, values(3)) and await held(store, values(3)) == {}
    assert ["the bucket exists" in line for line in caplog.messages] == [True]
    assert [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]] == ["corpus"]


@asynchronous
async def test_one_failed_request_is_tried_again_and_an_outage_ends(url, tmp_path, monkeypatch, caplog):
    with WebHost(tmp_path) as host:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", host.url)
        async with opened(url) as store:
            host.faults = [503, 404]
            assert await store.get_each(["key"]) == [None] and not caplog.messages
            host.faults = [503] * 7 + [404]
            assert await store.get_each(["key"]) == [None]
            await eventually(lambda: len(caplog.messages) == 2)
    assert "can't be read" in caplog.messages[0] and "can be read again" in caplog.messages[1]


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
@pytest.mark.parametrize("first", ["read", "write"])
@asynchronous
async def test_a_dead_store_keeps_no_caller_waiting(url, monkeypatch, caplog, fault, first):
    monkeypatch.setattr(breaker, "CALL_SECONDS", 0.2)
    monkeypatch.setattr(breaker, "RETRY_SECONDS", 1000)
    monkeypatch.setattr(writes, "QUEUE_BYTES", 5000)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if fault == "hangs" else free_port()
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{port}")
        async with opened(url) as store:
            if first == "read":
                assert await held(store, values(2048)) == {}
            assert not await fill(store, values(2048))
    [line] = caplog.messages
    assert url in line and "Check that the bucket" in line
