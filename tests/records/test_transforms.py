"""`transform`: who may name one, what it may give, and that its code is in every key."""

import importlib
import os
import textwrap
from itertools import islice

import pytest

from batchwell import BatchDataset, DataError, SpecError
from batchwell_server.core.transform import Transform
from batchwell_server.sources.computed.catalog import Catalog
from batchwell_server.sources.computed.transforms import load_transform
from tests.support.data import GPT2, reference
from tests.support.sources import documents, read, read_skipping, read_texts, save

SPEC = {"tokenizer": GPT2, "task": "causal", "max_length": 16, "batch_size": 4}


def write(path, code):
    """With the times of the file before, as after a quick edit, which fools Python's own bytecode cache."""
    save(path, textwrap.dedent(code))
    os.utime(path, (1e9, 1e9))
    return path


def found(file, name="change", options="{}"):
    return Catalog([file]).look_up(Transform(name=name, options=options))


def texts_of(dataset):
    return sorted(
        reference(GPT2).decode(batch["input_ids"][row, start : end - 1])
        for batch in dataset
        for row, start, end in batch.info.spans
    )


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_transform_sees_every_column_and_runs_before_the_filter(tmp_path, suffix):
    file = write(
        tmp_path / "a.py",
        """
        def change(record, mark):
            words = record["odd name"].split()
            return [{"word": word + mark, "size": len(word)} for word in words] if words[1:] else None
        """,
    )
    data = save(tmp_path / f"a.{suffix}", [{"odd name": text, "n": 1} for text in ("a bb cc", "dd", "ee f")])
    keywords = {"transform": found(file, options='{"mark": "!"}'), "where": "size > 1"}
    records, counts = read_skipping(data, columns={"text": "<{{ word }}>"}, **keywords)
    assert [one["text"] for one in records] == ["<bb!>", "<cc!>", "<ee!>"]
    assert dict(counts) == {"read": 6, "skipped.filtered": 3}


def test_a_file_whose_start_is_all_left_out_is_read(tmp_path):
    file = write(tmp_path / "a.py", "def change(record): return {'text': 'Kept.'} if record['n'] else None")
    data = save(tmp_path / "a.jsonl.gz", [{"n": 0, "pad": "x" * 4000}] * 400 + [{"n": 1}])
    assert read_texts(data, transform=found(file)) == ["Kept."]


def test_all_that_is_made_of_one_record_falls_on_one_side_of_a_split(tmp_path):
    code = "def change(record): return [{'text': part + record['text']} for part in 'abc']"
    keywords = {"transform": found(write(tmp_path / "a.py", code)), "validation_share": 0.5}
    data = save(tmp_path / "a.jsonl", documents(40))
    sides = [read_texts(data, split=split, **keywords) for split in ("train", "validation")]
    train, validation = ({text[1:] for text in side} for side in sides)
    assert train and validation and train.isdisjoint(validation)
    assert sum(map(len, sides)) == 120


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("record['txet']", r"raised KeyError: 'txet' \(a.py, line 2\)"),
        ("__import__('sys').exit(3)", "raised SystemExit: 3"),
        ("'text'", "returned a value that is a string, not a dict"),
        ("False", "returned a value that is true or false"),
        ("(one for one in [record])", "returned a value that is of the type generator"),
        ("[record, None]", "returned a list with an item that is null"),
        ("{'text': object()}", "returned a record that is not plain data"),
        ("{'text': '\\ud800'}", "returned a record that is not plain data"),
    ],
)
def test_a_transform_that_fails_names_the_line_or_is_counted(tmp_path, result, cause):
    file = write(
        tmp_path / "a.py", f"def change(record):\n  return {result} if '1' in record['text'] else record"
    )
    data = save(tmp_path / "a.jsonl", documents(3))
    with pytest.raises(DataError, match=f"a.jsonl, line 2: the transform change {cause}"):
        read(data, transform=found(file))
    records, counts = read_skipping(data, transform=found(file))
    assert (len(records), counts["skipped.transform"]) == (2, 1)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("def change(record) pass", "a.py, line 1 is not valid Python"),
        ("import absent_module\ndef change(record): pass", r"No module named 'absent_module' \(a.py, line 1"),
        ("def change(record, limit): pass", "missing a required argument: 'limit'"),
        ("def chnage(record): pass", 'Did you mean "chnage"'),
        ("from copy import copy as change", "This server has: none"),
    ],
)
def test_a_transform_that_cannot_run_is_refused(tmp_path, code, error):
    with pytest.raises(SpecError, match=error):
        load_transform(found(write(tmp_path / "a.py", code)))


def test_an_installed_transform_follows_an_edit_of_a_module_that_it_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "cleaners-1.dist-info/METADATA", "Name: cleaners\nVersion: 1\n")
    write(
        tmp_path / "cleaners-1.dist-info/entry_points.txt", "[batchwell.transforms]\nmark = cleaners.web:run"
    )
    write(tmp_path / "cleaners/__init__.py", "")
    write(
        tmp_path / "cleaners/web.py", "def run(record):\n  from . import marks\n  return {'text': marks.END}"
    )
    data, versions = save(tmp_path / "a.jsonl", documents(1)), []
    for mark in "!?":
        write(tmp_path / "cleaners/marks.py", f"END = '{mark}'")
        versions.append(Catalog().look_up(Transform(name="mark")))
    assert [read_texts(data, transform=one) for one in versions] == [["!"], ["?"]]
    assert versions[0].version != versions[1].version


def test_a_state_notices_only_the_code_that_its_transform_reaches(tmp_path):
    """The digest is in saved states, so it must stay as it is."""
    code = "LIMIT = 3\ndef _cut(text): return text[:LIMIT]\ndef change(one): return _cut(one)\n"

    def version(text):
        return found(write(tmp_path / "a.py", text)).version

    assert version(code) == version(f"import re\n{code}def other(one): return one\n") == "74cc7b20c842"
    edits = (code.replace("3", "4"), code.replace("[:LIMIT]", "[LIMIT:]"), f"{code}LIMIT += 1\n")
    assert len({version(code), *map(version, edits)}) == 4


def test_a_shared_server_runs_only_what_its_operator_installed(server, folder):
    write(server.transforms, "import os\nfrom copy import copy\ndef _own(one): pass\ndef offered(one): pass")
    file = write(folder / "mine.py", f"open({str(folder / 'ran')!r}, 'w')\ndef change(record): return record")
    data = save(folder / "a.jsonl", documents(1))
    for name in (
        f"{file}:change",
        f"{folder.name}/mine.py:change",
        "copy",
        "copy:copy",
        "os.getenv",
        "_own",
        "",
    ):
        with pytest.raises(SpecError, match=r"This server has: offered\. .* its operator installed"):
            next(iter(BatchDataset(server.address, data=data, transform=name, **SPEC)))
    assert not (folder / "ran").exists()


def test_an_edited_transform_is_never_served_from_the_cache_and_refuses_a_state(server, folder):
    data = save(folder / "a.jsonl", [{"text": "one"}, {"text": "two"}])
    code = "def change(record, end=''): return {'text': record['text'] + '!' + end}"

    def dataset(transform="change"):
        return BatchDataset(server.address, data=data, transform=transform, **SPEC)

    write(server.transforms, code)
    first = dataset()
    assert texts_of(first) == ["one!", "two!"]
    assert texts_of(dataset({"change": {"end": "x"}})) == ["one!x", "two!x"]
    write(server.transforms, code.replace("!", "?"))
    assert texts_of(dataset()) == ["one?", "two?"]
    with pytest.raises(SpecError, match=r"transform was change #\w+ and is now change #\w+"):
        dataset().load_state_dict(first.state_dict())


def test_each_record_that_a_transform_makes_is_counted_and_has_the_origin_of_its_source(server, folder):
    write(
        server.transforms, "def change(one): return [{'text': 'a' + ' a' * n, 'n': n} for n in one['sizes']]"
    )
    data = save(folder / "a.parquet", [{"sizes": sizes} for sizes in ([1, 99, 2, 3], [], [99], [4, 5, 6])])
    keywords = {"transform": "change", "where": "n != 5", "keep": "n", "overlong": "drop"}
    dataset = BatchDataset(server.address, data=data, **SPEC, **keywords)
    infos = [batch.info for batch in dataset]
    pairs = [
        (n, one.record) for info in infos for n, one in zip(info.columns["n"], info.origins, strict=True)
    ]
    assert sorted(pairs) == [(1, 0), (2, 0), (3, 0), (4, 3), (6, 3)]
    stats = dataset.stats()
    assert (stats["read"], stats["delivered"]) == (9, 5)
    assert (stats["skipped"], stats["dropped"]) == ({"filtered": 2}, {"overlong": 2})


def test_a_function_that_cannot_be_imported_is_refused_by_the_client():
    for function in (lambda record: record, islice):
        with pytest.raises(SpecError, match="can't import"):
            BatchDataset("127.0.0.1:1", transform=function)


def test_the_private_server_takes_a_function_and_a_dataset(tmp_path, monkeypatch, request):
    from datasets import Dataset, DatasetDict

    monkeypatch.chdir(request.config.rootpath)  # Where other tests have a private server too.
    monkeypatch.delenv("BATCHWELL_ADDRESS", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    code = "def shout(record, end):\n  print(' ' * 70_000)\n  return {'text': record['text'].upper() + end}"
    write(tmp_path / "my_cleaning.py", code)
    transform = {importlib.import_module("my_cleaning").shout: {"end": "!"}}

    def dataset(words, **keywords):
        data = Dataset.from_dict({"text": words}).select([2, 0])
        return BatchDataset(
            data=data, transform=transform, **SPEC | {"batch_size": 1}, shuffle=False, **keywords
        )

    first = next(iter(dataset(["a", "b", "c"])))
    assert texts_of([first]) == ["C!"]
    again = dataset(["a", "other", "c"])
    again.load_state_dict(first.info.state)
    assert texts_of(again) == ["A!"]
    assert texts_of(dataset(["x", "b", "c"])) == ["C!", "X!"]
    with pytest.raises(SpecError, match="only with the private server"):
        dataset(["a", "b", "c"], address="127.0.0.1:1")
    with pytest.raises(SpecError, match=r'data\["train"\]'):
        BatchDataset(data=DatasetDict(train=Dataset.from_dict({"text": ["a"]})), **SPEC)
