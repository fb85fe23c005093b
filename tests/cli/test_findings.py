"""`preview` and `stats` show what is not used and what is noted, and name a record for each."""

import json

import pytest

from tests.support.cli import of_class, output, parse_page
from tests.support.data import SMOL, read_jsonl, write_jsonl

PAIRED = {"prompt": "Why?", "response": "So."}
RECORDS = [
    PAIRED,
    PAIRED | {"response": ""},
    PAIRED | {"\x1b[2J<b>": 1},
    PAIRED | {"response": "word " * 80, "evidence": "A page."},
    PAIRED | {"prompt": "word " * 80},
    PAIRED | {"label": False},
    PAIRED | {"evidence": "Another."},
]


@pytest.fixture
def flags(server, folder):
    data = write_jsonl(folder / "a.jsonl", RECORDS)
    return {"server": server.address, "data": data, "tokenizer": SMOL, "task": "sft", "max_length": 64}


def places(server, flags):
    name = flags["data"].removeprefix(f"{server.data_root}/")
    return [f"{name} @{offset}" for offset in read_jsonl(flags["data"])]


def test_each_count_of_stats_names_its_first_record(server, flags):
    at = places(server, flags)
    report = json.loads(output("stats", "--json", "--no-shuffle", batch_size=4, last_step="drop", **flags))
    assert report["unused"] == {"\x1b[2J<b>": 1, "evidence": 2}
    assert report["first"] == {
        "dropped": {"no_label": at[4], "last_step": at[6]},
        "skipped": {"undesirable": at[5]},
        "cut": {"examples": at[3], "tokens": at[3], "last_step_tokens": at[6]},
        "noted": {"empty_reply": at[1], "stop_cut": at[3]},
        "unused": {"\x1b[2J<b>": at[2], "evidence": at[3]},
    }
    shown = " ".join(output("stats", **flags).split())
    assert f"unused: evidence 2 28.6% first: {at[3]}" in shown and "\x1b" not in shown
    assert (
        f'"evidence" is not used in 2 records, and it looks like a part of the example (first: {at[3]})'
        in shown
    )
    assert "evidence" not in output("stats", ignore="evidence", **flags)


def test_preview_shows_each_records_notes_and_the_unused_fields(server, flags, tmp_path):
    at, shown = places(server, flags), output("preview", **flags)
    notes = {
        block.split("  ")[0]: block.partition("\n! ")[2].split(":")[0] for block in shown.split("╭ ")[1:]
    }
    assert notes == {at[0]: "", at[1]: "empty_reply", at[2]: "", at[3]: "stop_cut", at[6]: ""}
    assert f"evidence: 2 of 7 records, first: {at[3]}" in shown and "\x1b" not in shown

    output("preview", html=tmp_path / "page.html", **flags)
    page = parse_page((tmp_path / "page.html").read_text())
    assert sorted(one.text.split(":")[0] for one in of_class(page, "note")) == ["empty_reply", "stop_cut"]
    assert f"\\x1b[2J<b>: 1 of 7 records, first: {at[2]}" in [one.text for one in page.iter("li")]


def test_a_mixtures_records_are_named_with_their_source(server, flags, folder):
    other = write_jsonl(folder / "b.jsonl", [PAIRED | {"id": 1}])
    at, data = places(server, flags), flags.pop("data")
    mixture = [
        f"one.data={data}",
        "one.weight=1",
        'one.ignore=["evidence"]',
        f"two.data={other}",
        "two.weight=1",
    ]
    shown = output("preview", "--repeat", mixture=mixture, batch_size=10, **flags)
    assert f"first: two: {folder.name}/b.jsonl @0" in shown and f"(first: one: {at[1]})" in shown
    assert "! empty_reply" in shown and "evidence" not in shown
