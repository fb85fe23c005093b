"""Which files a name stands for, and that none lies outside the data roots."""

import os
import pickle

import pytest

from batchwell.errors import AccessError, DataError, SpecError
from batchwell_server.sources.reader import read_chunk
from batchwell_server.sources.roots import DataRoots
from tests.support.sources import plan, read_texts, save


@pytest.fixture
def root(tmp_path):
    save(tmp_path / "root-private/secret.txt", "secret")
    for name in ("b.txt", "a.txt", "sub/c.txt", "sub/deep/d.txt", "[x]/e.txt"):
        save(tmp_path / "root" / name, name)
    return tmp_path / "root"


def names(data, *roots, **keywords):
    extents, _ = plan(data, roots=DataRoots(list(map(str, roots))), **keywords)
    return [extent.file.name for extent in extents]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (".", ["[x]/e.txt", "a.txt", "b.txt", "sub/c.txt", "sub/deep/d.txt"]),
        ("sub/", ["sub/c.txt", "sub/deep/d.txt"]),
        ("*.txt", ["a.txt", "b.txt"]),
        ("s*/*.txt", ["sub/c.txt"]),
        ("**/[ad].txt", ["a.txt", "sub/deep/d.txt"]),
        ("sub/**", ["sub/c.txt", "sub/deep/d.txt"]),
        ("[x]/*.txt", ["[x]/e.txt"]),
        (["b.txt", "?.txt", "sub/../a.txt"], ["a.txt", "b.txt"]),
    ],
)
def test_a_source_is_its_files_once_each_and_sorted(root, data, expected):
    assert names(data, root) == expected


def test_what_comes_with_a_dataset_is_left_out_unless_it_is_named(tmp_path):
    extras = "README.md README.txt LICENSE .git/a.json .a.jsonl _SUCCESS dataset_infos.json load.py a.png"
    for name in ["train.jsonl", "license_plates.csv", *extras.split()]:
        save(tmp_path / name, "a")
    assert names(".", tmp_path) == names("*", tmp_path) == ["license_plates.csv", "train.jsonl"]
    assert names(".", tmp_path, format="json") == ["train.jsonl"]
    assert names("*.py", tmp_path, format="whole_file") == ["load.py"]
    assert names("README.txt", tmp_path) == ["README.txt"]


@pytest.mark.parametrize(
    "files",
    [
        ["data/test_sft-00000-of-00001.parquet", "data/train_sft-00000-of-00001.parquet"],
        ["train/data-00000-of-00001.arrow", "validation/data-00000-of-00001.arrow"],
        ["train/00.jsonl.zst", "val.jsonl.zst"],
    ],
)
def test_a_folder_with_a_test_set_beside_its_training_set_is_read_only_by_a_glob(tmp_path, files):
    for name in files:
        save(tmp_path / "set" / name, "a")
    with pytest.raises(DataError, match=r'training set \(set/.*train.*beside a held-out one.*"set/\*\*"'):
        names("set/", tmp_path)
    assert names("set/**", tmp_path) == [f"set/{name}" for name in files]


def test_a_folder_of_one_split_is_read_whatever_its_own_name(tmp_path):
    for name in ("test/train.txt", "test/latest.txt", "test/train_test_prep.txt"):
        save(tmp_path / name, "a")
    assert len(names("test", tmp_path)) == 3


def test_names_are_relative_to_their_root_so_that_a_copy_has_the_same(root, tmp_path):
    (tmp_path / "mount").symlink_to(root)
    assert names([root / "a.txt", f"file://{root}/b.txt"], tmp_path / "other", root) == ["a.txt", "b.txt"]
    assert names(["a.txt", root / "b.txt"], tmp_path / "mount") == ["a.txt", "b.txt"]


@pytest.mark.parametrize("data", ["nothing.jsonl", "*.csv", "a.txt/b", "pipe.jsonl"])
def test_a_missing_file_names_the_roots(root, data):
    os.mkfifo(root / "pipe.jsonl")
    with pytest.raises(DataError, match=f"No data file is found.*data roots: {root}"):
        names(data, root)


@pytest.mark.parametrize("format", ["", "megatron"])
def test_a_root_without_data_is_no_prefix_of_files_beside_it(tmp_path, format):
    (root := tmp_path / "corpus").mkdir()
    save(tmp_path / "corpus.bin", "outside")
    with pytest.raises(DataError, match="No data file is found"):
        names(root, root, format=format)


@pytest.mark.parametrize(
    ("name", "is_top"),
    [
        ("s3://corpus/data", True),
        ("s3://corpus/data/web", False),
        ("https://host/data", True),
        ("s3://other", True),
        ("https://other", True),
        ("hf://datasets/org/name", True),
        ("hf://datasets/org/name/web", False),
    ],
)
def test_no_other_host_bucket_or_repository_is_asked_for_a_pair(name, is_top):
    roots = DataRoots(["s3://corpus/data", "https://me:secret@host/data?key=1"], unrestricted=True)
    assert roots.is_top(roots.resolve(name)) == is_top


def test_links_inside_the_roots_are_followed_by_their_own_names_and_never_in_circles(root):
    save(root / "blobs/4f", '{"text": "linked"}')
    (root / "sub/deep/train.jsonl").symlink_to(root / "blobs/4f")
    (root / "sub/deep/up").symlink_to(root / "sub")
    assert read_texts("sub", roots=DataRoots([str(root)])) == ["sub/c.txt", "sub/deep/d.txt", "linked"]


@pytest.mark.parametrize(
    "data",
    [
        "../root-private/{name}.txt",
        "{outside}/{name}.txt",
        "sub/../../root-private/{name}.txt",
        "file://{outside}/{name}.txt",
        "file://{root}/%2e%2e/root-private/{name}.txt",
        "../*/{name}.txt",
        "{root}*/{name}.txt",
        "*/../../root-private/{name}.txt",
        "door/{name}.txt",
        "door/../root-private/{name}.txt",
        "d*/{name}.txt",
        "**/{name}.txt",
        "links/{name}.txt",
        "links/{name}*",
        "simplecache::file://{outside}/{name}.txt",
        "zip://a.txt::{outside}/{name}.txt",
        "local://{outside}/{name}.txt",
    ],
)
def test_nothing_outside_the_roots_is_read_or_shown_to_exist(root, data):
    outside = root.parent / "root-private"
    (root / "door").symlink_to(outside)
    (root / "links").mkdir()
    refusals = set()
    for name in ("secret", "absent"):
        (root / f"links/{name}.txt").symlink_to(outside / f"{name}.txt")
        with pytest.raises(AccessError) as refusal:
            names(data.format(name=name, root=root, outside=outside), root)
        refusals.add(str(refusal.value).replace(name, ""))
    assert len(refusals) == 1


def test_a_link_that_takes_a_listed_files_place_is_not_read(root):
    extents, reading = plan(root / "a.txt")
    (root / "a.txt").unlink()
    (root / "a.txt").symlink_to(root.parent / "root-private/secret.txt")
    with pytest.raises(DataError, match="changed"):
        read_chunk(extents[0], 0, reading)


def test_the_private_server_reads_whatever_its_owner_can(root):
    roots = pickle.loads(pickle.dumps(DataRoots([str(root)], unrestricted=True)))
    assert read_texts("../root-private", roots=roots) == ["secret"]
    assert roots.local_folder("../root-private") == root.parent / "root-private"


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/data2/a",
        "s3://bucket/data/../a",
        "s3://other/data/a",
        "s3://*/data/a",
        "s3://key:secret@bucket/data/a",
        "gs://bucket/data/a",
        "../a",
        "/a",
        "https://host.example/a",
        "http://host.example/data/a",
        "https://host.example:8443/data/a",
        "https://host.example.other.example/data/a",
        "https://host.example@other.example/data/a",
        "https://host.example/data/%2e%2e/a",
        "https://host.example/data/%252e%252e%252fa",
        "https://host.example/data/..\\a",
        "https://host.example/data/.\t./a",
        "https://host.example/data/a::s3://other/a",
    ],
)
def test_a_url_outside_the_roots_is_refused_before_any_request(url):
    roots = DataRoots(["s3://bucket/data", "https://me:secret@host.example/data/?key=secret"])
    assert (
        roots.resolve("https://HOST.example:443/data/a") == "https://me:secret@host.example/data/a?key=secret"
    )
    with pytest.raises(AccessError) as refusal:
        roots.resolve(url)
    assert "secret" not in f"{refusal.value} {roots} {roots!r}"


@pytest.mark.parametrize("url", ["ftp://host.example/", "s3://me:secret@bucket", "https://me:secret/x@host/"])
def test_a_root_that_cannot_work_is_refused_without_its_secret(url):
    with pytest.raises(SpecError) as refusal:
        DataRoots([url])
    assert "secret" not in str(refusal.value)


def test_a_tokenizer_is_a_folder_under_the_roots_or_a_name_on_the_hub(root):
    roots = DataRoots([str(root)])
    assert roots.local_folder("sub/deep") == roots.local_folder(str(root / "sub/deep")) == root / "sub/deep"
    assert [roots.local_folder(name) for name in ("gpt2", "org/model", "org/model@refs/pr/1")] == [None] * 3
    for name in ("./missing", "a/b/c", str(root / "missing"), "a.txt"):
        with pytest.raises(SpecError, match="is not a folder"):
            roots.local_folder(name)


@pytest.mark.parametrize(
    "name", ["../root-private", "../absent", "door", "door/absent", "sub", "s3://bucket/a"]
)
def test_a_tokenizer_outside_the_roots_is_refused(root, name):
    (root / "door").symlink_to(root.parent / "root-private")
    (root / "sub/deep/inside").symlink_to(root / "[x]")
    (root / "[x]/tokenizer.json").symlink_to(root.parent / "absent")
    with pytest.raises(AccessError):
        DataRoots([str(root)]).local_folder(name)
