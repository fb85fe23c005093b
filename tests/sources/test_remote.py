"""Remote sources against a real web server and a real S3-compatible store, on loopback."""

import base64
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs

from batchwell.errors import AccessError, DataError, UnavailableError
from batchwell_server.sources.places import retries, stores, web
from batchwell_server.sources.reader import read_chunk
from batchwell_server.sources.roots import DataRoots
from tests.support.hosts import WebHost
from tests.support.sources import as_jsonl, chunks_of, documents, everything, plan, read, records_of, save

MODES = ["ranges", "short ranges", "no ranges", "no version"]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)


@pytest.mark.parametrize("mode", MODES)
def test_a_web_server_gives_the_chunks_of_a_local_folder(corpus, mode):
    with WebHost(corpus, mode) as host:
        for data in (".", "*.jsonl*", "sub/d é+#%41.csv"):
            assert everything(data, f"{host.url}/data") == everything(data, corpus / "data")


@pytest.mark.parametrize("data", [".", "sub", "**/*.json*", "sub/d é+#%41.csv"])
def test_a_store_gives_the_chunks_of_a_local_folder(corpus, store, data):
    assert everything(data, "s3://corpus/data") == everything(data, corpus / "data")


def test_a_listing_of_several_pages_is_whole(corpus, new_session):
    pages = []

    def shorten(params, **_):
        params["MaxKeys"] = 2
        pages.append("ContinuationToken" in params)

    stores._store("s3").s3.meta.events.register("before-parameter-build.s3.ListObjectsV2", shorten)
    remote, local = (plan("data", roots=DataRoots([root]))[0] for root in ("s3://corpus", str(corpus)))
    assert [extent.file.name for extent in remote] == [extent.file.name for extent in local]
    assert any(pages)


def test_a_range_of_an_object_is_one_request(new_session):
    extents, reading = plan("a.jsonl", roots=DataRoots(["s3://corpus/data"]), chunk_bytes=500)
    read_chunk(extents[0], 0, reading)
    requests = []
    events = stores._store("s3").s3.meta.events
    events.register("before-call.s3", lambda model, **_: requests.append(model.name))
    assert len(read_chunk(extents[1], 0, reading))
    assert requests == ["GetObject"]


def test_a_folders_page_is_read_as_html(tmp_path):
    for number, name in enumerate(["a&b.jsonl", "bare.jsonl", "it's.jsonl", "old.jsonl"]):
        save(tmp_path / name, documents(1, number))
    page = """<![if x]><![ ]><A class=file HREF='a&amp;b.jsonl'>a</A> <a href=bare.jsonl>b</a> <a name="top">
        <a href="it's.jsonl">c</a> <!-- <a href="old.jsonl">d</a> --> <link href="old.jsonl">"""
    save(tmp_path / "index.html", page)
    with WebHost(tmp_path) as host:
        assert read(".", roots=DataRoots([host.url])) == documents(3)


def test_an_extent_costs_a_range_and_not_the_file(tmp_path):
    path = save(tmp_path / "a.jsonl", documents(40_000))
    with WebHost(tmp_path) as host:
        extents, reading = plan("a.jsonl", roots=DataRoots([host.url]), chunk_bytes=10_000)
        assert len(read_chunk(extents[150], 0, reading))
        assert host.sent < path.stat().st_size / 10


def test_a_server_that_ignores_ranges_sends_its_file_once(tmp_path):
    save(tmp_path / "a.jsonl", documents(500))
    with WebHost(tmp_path, "no ranges") as host:
        assert read("a.jsonl", roots=DataRoots([host.url]), chunk_bytes=200) == documents(500)
        assert len(host.requests) < 8


def test_threads_share_one_download_and_the_oldest_copy_makes_room(tmp_path, monkeypatch):
    monkeypatch.setattr(web, "_MAX_COPIES", 2)
    paths = [save(tmp_path / f"{number}.jsonl", documents(500, number)) for number in range(3)]
    with WebHost(tmp_path, "no version") as host, ThreadPoolExecutor(8) as threads:
        files = [extent.file for extent in plan(".", roots=DataRoots([host.url]))[0]]
        for number, downloads in [(0, 1), (1, 1), (0, 0), (2, 1), (0, 0), (1, 1)]:
            before = len(host.requests)
            pieces = threads.map(web.fetch, [files[number]] * 8, range(0, 800, 100), range(100, 900, 100))
            assert b"".join(pieces) == paths[number].read_bytes()[:800]
            assert len(host.requests) - before == downloads


@pytest.mark.parametrize("mode", ["ranges", "no version"])
def test_dropped_connections_and_busy_answers_change_nothing(corpus, mode):
    with WebHost(corpus, mode) as host:
        extents, reading = plan("data", roots=DataRoots([host.url]), chunk_bytes=3000)
        host.faults = ["drop", 503, 429, None] * 500
        assert records_of(chunk for one in extents for chunk in chunks_of(one, reading)) == documents(720)
        assert len(host.faults) < 1990


def test_retries_are_bounded_and_a_roots_secrets_are_used_but_never_shown(corpus):
    with WebHost(corpus) as host:
        roots = DataRoots([host.url.replace("://", "://me:hunter2@") + "/data?signature=hunter2"])
        extents, reading = plan(f"{host.url}/data/a.jsonl", roots=roots)
        assert host.requests[0][0] == "/data/a.jsonl?signature=hunter2"
        assert host.requests[0][1]["Authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()
        for fault, error, tries in [
            ("drop", UnavailableError, 4),
            (500, UnavailableError, 4),
            (403, AccessError, 1),
            (404, DataError, 1),
        ]:
            host.faults = [fault] * 10
            with pytest.raises(error, match=r"a\.jsonl") as refusal:
                read_chunk(extents[0], 0, reading)
            assert 10 - len(host.faults) == tries
            assert "hunter2" not in f"{refusal.value} {extents[0]}"
        host.faults = []
        with pytest.raises(DataError, match=f"data roots: {host.url}/data\\.$"):
            plan("missing.jsonl", roots=roots)


def test_a_redirect_is_followed_only_inside_the_roots(corpus):
    with WebHost(corpus) as host, WebHost(corpus) as other:
        roots = DataRoots([f"{host.url}/data"])
        host.redirects = {"/data/moved.jsonl": "a.jsonl", "/data/loop.jsonl": "loop.jsonl"}
        extents, reading = plan("moved.jsonl", roots=roots)
        assert records_of(chunks_of(extents[0], reading)) == documents(120)
        with pytest.raises(DataError, match="redirects more than"):
            plan("loop.jsonl", roots=roots)
        for target in ("../private.jsonl", f"{other.url}/data/a.jsonl", f"file://{corpus}/private.jsonl"):
            host.redirects["/data/moved.jsonl"] = target
            with pytest.raises(AccessError, match="outside the server's data roots"):
                plan("moved.jsonl", roots=roots)
            with pytest.raises(AccessError):
                read_chunk(extents[0], 0, reading)
        assert not other.requests
        assert not any("private" in path for path, _ in host.requests)

        host.redirects["/data/moved.jsonl"] = f"{other.url}/data/a.jsonl"
        for wider in (DataRoots([host.url, other.url]), DataRoots(["."], unrestricted=True)):
            assert read(f"{host.url}/data/moved.jsonl", roots=wider) == documents(120)


@pytest.mark.parametrize("mode", MODES)
def test_a_file_that_changes_on_a_web_server_is_named(tmp_path, mode):
    path = save(tmp_path / "a.jsonl", documents(50))
    with WebHost(tmp_path, mode) as host:
        extents, reading = plan("a.jsonl", roots=DataRoots([host.url]))
        os.utime(save(path, path.read_bytes().replace(b"says", b"said")), (1, 1))
        with pytest.raises(DataError, match=r"a\.jsonl changed"):
            read_chunk(extents[0], 0, reading)


@pytest.mark.parametrize(
    "new", [as_jsonl(documents(50)).replace("says", "said"), "short", None], ids=range(3)
)
def test_an_object_that_changes_in_a_store_is_named(store, new):
    client, where = store[0], {"Bucket": "corpus", "Key": "changing.jsonl"}
    client.put_object(**where, Body=as_jsonl(documents(50)).encode())
    extents, reading = plan("changing.jsonl", roots=DataRoots(["s3://corpus"]), chunk_bytes=500)
    read_chunk(extents[0], 0, reading)
    client.put_object(**where, Body=new.encode()) if new else client.delete_object(**where)
    with pytest.raises(DataError, match=r"changing\.jsonl changed"):
        read_chunk(extents[2], 0, reading)


@pytest.fixture
def new_session(store):
    s3fs.S3FileSystem.clear_instance_cache()
    yield
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("url", ["s3://corpus/missing.jsonl", "s3://corpus/data/*.xml", "s3://absent/a"])
def test_a_missing_object_names_the_roots(store, url):
    with pytest.raises(DataError, match=r"No data file is found.*s3://corpus, s3://absent"):
        plan(url, roots=DataRoots(["s3://corpus", "s3://absent"]))


def test_wrong_credentials_are_an_access_error(new_session, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(AccessError, match="refused the server") as refusal:
        plan("a.jsonl", roots=DataRoots(["s3://corpus/data"]))
    assert "hunter2" not in str(refusal.value)


def test_a_store_that_keeps_failing_is_unavailable_after_few_tries(new_session, monkeypatch, tmp_path):
    with WebHost(tmp_path) as host:
        host.faults = [503] * 50
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", host.url)
        with pytest.raises(UnavailableError, match=r"a\.jsonl could not be read in 4 tries"):
            plan("a.jsonl", roots=DataRoots(["s3://corpus/data"]))
        assert len(host.requests) == 4
