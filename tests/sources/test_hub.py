"""`hf://` with the real huggingface_hub, against an imitation of the hub on loopback."""

import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, constants

from batchwell.errors import AccessError, DataError, UnavailableError
from batchwell_server.sources import reader
from batchwell_server.sources.formats import parquet
from batchwell_server.sources.places import fetch, retries, shared_ranges
from batchwell_server.sources.places import hub as hub_place
from batchwell_server.sources.reader import read_chunk
from batchwell_server.sources.roots import DataRoots
from batchwell_server.sources.sniff import sniff
from tests.support.hub import ROOT, Hub
from tests.support.sources import chunks_of, documents, everything, plan, read, records_of, save

ROOTS = DataRoots([ROOT])
COMMIT = "0" * 40


def as_in_a_new_worker():
    for function in (hub_place._find_link, parquet._footer, reader._detect, sniff):
        function.cache_clear()


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with Hub() as hub:
        # What HF_ENDPOINT sets when the library is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_someone")
        monkeypatch.setenv(shared_ranges._FOLDER_VARIABLE, str(tmp_path_factory.mktemp("ranges")))
        monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)
        as_in_a_new_worker()
        yield hub
    HfFileSystem.clear_instance_cache()


@pytest.mark.parametrize("data", [".", "**/*.json*", "sub/d é+#%41.csv"])
def test_the_hub_gives_the_chunks_of_a_local_folder(corpus, hub, data):
    hub.commit(corpus)
    assert everything(data, f"{ROOT}/data") == everything(data, corpus / "data")


def test_a_pass_moves_the_column_once_and_asks_the_hub_once_per_file_and_worker(hub, tmp_path):
    rng, calls = random.Random(0), []
    for rows in (2000, 4000):
        texts, pages = ([rng.randbytes(1500).hex() for _ in range(rows)] for _ in range(2))
        pq.write_table(pa.table({"text": texts, "html": pages}), tmp_path / "a.parquet", row_group_size=500)
        hub.commit(tmp_path)
        hub.reset_counts()
        extents, reading = plan(
            "a.parquet", roots=ROOTS, chunk_bytes=(tmp_path / "a.parquet").stat().st_size // 127
        )
        assert len(extents) == 2
        found = []
        for extent in extents:
            as_in_a_new_worker()
            found += records_of(chunks_of(extent, reading))
        assert [record["text"] for record in found] == texts
        assert hub.all_sent < 1.1 * sum(map(len, texts))
        calls.append((hub.calls["api"], hub.calls["resolve"]))
    assert calls == [(1, 2), (1, 2)]


def test_workers_that_begin_a_file_together_download_its_start_once(hub, tmp_path, monkeypatch):
    content = save(tmp_path / "a.jsonl", documents(100)).read_bytes()
    hub.commit(tmp_path)
    file = plan("a.jsonl", roots=ROOTS)[0][0].file
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: fetch(file, 0, 100, shared=True), range(8))) == {content[:100]}
    assert hub.calls["download"] == 1

    monkeypatch.setattr(shared_ranges, "_MAX_BYTES", 1000)
    for start in range(20):
        fetch(file, start, start + 100, shared=True)
    hub.reset_counts()
    assert [fetch(file, start, start + 100) for start in range(20)] == [
        content[at : at + 100] for at in range(20)
    ]
    assert hub.calls["download"] == 10, "the others are within the limit"

    monkeypatch.setenv(shared_ranges._FOLDER_VARIABLE, str(tmp_path / "removed"))
    assert fetch(file, 0, 100, shared=True) == content[:100]


@pytest.mark.parametrize("root", [ROOT, f"{ROOT}/data"])
def test_a_commit_lies_under_its_repositorys_root_and_other_revisions_under_their_own(hub, tmp_path, root):
    save(tmp_path / "data/a.jsonl", documents(3))
    first = hub.commit(tmp_path)
    hub.branches |= {"v1.0": first, "refs/convert/parquet": first}
    save(tmp_path / "data/a.jsonl", documents(5))
    hub.commit(tmp_path)
    roots = DataRoots([root])
    assert read(f"{ROOT}@{first}/data", roots=roots) == documents(3)
    for revision in ("v1.0", "refs/convert/parquet", "refs%2Fconvert%2Fparquet"):
        assert read(f"{ROOT}@{revision}/data", roots=DataRoots([f"{ROOT}@{revision}"])) == documents(3)
    for revision in ("v1.0", "refs/convert/parquet", "refs/pr/1", "refs%2Fpr%2F1", first[:7], f"{first}x"):
        with pytest.raises(AccessError, match="needs a root of its own"):
            roots.resolve(f"{ROOT}@{revision}/data")
    assert read(f"{ROOT}/data", roots=roots) == documents(5)
    with pytest.raises(DataError, match="No data file is found"):
        read(f"{ROOT}@{COMMIT}/data/a.jsonl", roots=roots)


@pytest.mark.parametrize(
    ("root", "url"),
    [
        (f"{ROOT}/data", f"{ROOT}@{COMMIT}/private.jsonl"),
        (f"{ROOT}/data", f"{ROOT}@{COMMIT}/data/../private.jsonl"),
        (f"{ROOT}/data", f"{ROOT}@{COMMIT}%2F..%2F../data/a.jsonl"),
        (f"{ROOT}/convert", f"{ROOT}@refs/convert/parquet/private.jsonl"),
        (ROOT, f"{ROOT}2@{COMMIT}/a.jsonl"),
        (f"{ROOT}@v1", f"{ROOT}@{COMMIT}/a.jsonl"),
        (f"{ROOT}@v1", f"{ROOT}/a.jsonl"),
    ],
)
def test_a_revision_opens_nothing_beside_the_root(root, url):
    with pytest.raises(AccessError, match="outside the server's data roots"):
        DataRoots([root]).resolve(url)


@pytest.mark.parametrize(("name", "redirects"), [("a.jsonl", True), ("a.csv", True), ("a.csv", False)])
def test_a_later_commit_is_never_read(hub, tmp_path, name, redirects):
    hub.redirects_small_files = redirects
    old = save(tmp_path / name, documents(50)).read_bytes()
    hub.commit(tmp_path)
    file = plan(name, roots=ROOTS)[0][0].file
    assert fetch(file, 0, 10) == old[:10]
    save(tmp_path / name, old.replace(b"says", b"said"))
    hub.commit(tmp_path)
    assert fetch(file, 0, file.size) == old
    as_in_a_new_worker()
    with pytest.raises(DataError, match=f"{name} changed"):
        fetch(file, 0, file.size)


def test_a_link_that_has_expired_and_a_commit_of_another_file_stop_nothing(hub, tmp_path):
    save(tmp_path / "a.jsonl", documents(50))
    hub.commit(tmp_path)
    extents, reading = plan("a.jsonl", roots=ROOTS, chunk_bytes=500)
    read_chunk(extents[0], 0, reading)
    save(tmp_path / "README.md", "# New")
    hub.commit(tmp_path)
    hub.signature += 1
    assert records_of(read_chunk(extent, 0, reading) for extent in extents) == documents(50)


def test_refusals_name_the_token(hub, tmp_path, monkeypatch):
    save(tmp_path / "a.csv", documents(3))
    hub.commit(tmp_path)
    hub.token = "hf_member"
    with pytest.raises(AccessError, match=r"org/name is gated.*HF_TOKEN") as refusal:
        read("a.csv", roots=ROOTS)
    assert "hf_someone" not in str(refusal.value)
    hub.private = True
    for data in ("a.csv", ".", "*.csv"):
        with pytest.raises(DataError, match=r"no such repository.*HF_TOKEN"):
            read(data, roots=ROOTS)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert read(".", roots=ROOTS) == documents(3)
    hub.faults = [403]
    with pytest.raises(AccessError, match=r"HTTP 403.*HF_TOKEN"):
        read("a.csv", roots=ROOTS)
    hub.faults = [429] * 4
    with pytest.raises(UnavailableError, match=r"rate limit.*HF_TOKEN"):
        read("a.csv", roots=ROOTS)
