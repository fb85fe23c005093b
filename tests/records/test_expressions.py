"""`where`, and templates in `columns`."""

import datetime
from collections import Counter

import pytest

from batchwell.errors import DataError, SpecError
from batchwell_server.sources.computed.checking import check_reading
from batchwell_server.sources.formats import columnar
from tests.support.records import encode_file
from tests.support.sources import CHAT, plan, read, read_chunks, read_skipping, read_texts, save

RECORDS = [
    {"text": f"Page {at}.", "Score": at % 12, "lang": ["en", "de", "fr"][at % 3], "spam": at % 5 == 0}
    for at in range(60)
]


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst", "json", "parquet", "arrow", "csv", "tsv"])
@pytest.mark.parametrize(
    ("where", "wanted"),
    [
        ("score >= 3 and lang == 'en'", lambda one: one["Score"] >= 3 and one["lang"] == "en"),
        ("score == 10 or not spam", lambda one: one["Score"] == 10 or not one["spam"]),
        ("score in [1, 2] and spam == false", lambda one: one["Score"] in (1, 2) and not one["spam"]),
        ("score * 2 + 1 > text | length", lambda one: one["Score"] * 2 + 1 > len(one["text"])),
        (
            "text.endswith('7.') or column('Score') / 2 < 1",
            lambda one: "7." in one["text"] or one["Score"] < 2,
        ),
    ],
)
def test_a_filter_keeps_the_same_records_in_every_format(tmp_path, suffix, where, wanted):
    records, counts = read_skipping(save(tmp_path / f"a.{suffix}", RECORDS), where=where, chunk_bytes=200)
    assert records == [{"text": one["text"]} for one in RECORDS if wanted(one)]
    assert (counts["read"], counts["skipped.filtered"]) == (60, 60 - len(records))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("meta.lang == 'en'", "a"),
        ("meta['lang'] != 'en'", "bc"),
        ("meta.lang is none", "bc"),
        ("meta is defined and not meta.lang", "b"),
        ("meta.items | default(0) > 1", "a"),
        ("turns and turns[0].role is defined", "a"),
        ("turns and turns | selectattr('role', 'eq', 'user')", "a"),
    ],
)
def test_a_null_and_an_absent_key_are_alike(tmp_path, suffix, where, kept):
    records = [
        {"text": "a", "meta": {"lang": "en", "items": 2}, "turns": [{"role": "user"}]},
        {"text": "b", "meta": {"lang": None, "items": 1}, "turns": [{"role": None}]},
        {"text": "c"},
    ]
    assert read_texts(save(tmp_path / f"a.{suffix}", records), where=where) == list(kept)


def test_what_a_filter_gives_item_by_item_prints_as_a_list(tmp_path):
    data = save(tmp_path / "a.jsonl", [{"tags": ["a", "b"]}])
    template = "{{ tags | map('upper') }} {{ tags | reverse }} {{ tags[0] | reverse }}"
    assert read_texts(data, columns={"text": template}) == ["['A', 'B'] ['b', 'a'] a"]


def test_a_date_compares_as_its_iso_text(tmp_path):
    records = [{"text": str(year), "day": datetime.date(year, 5, 1)} for year in (2019, 2021)]
    assert read_texts(save(tmp_path / "a.parquet", records), where="day >= '2020'") == ["2021"]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_template_prints_its_columns_and_every_line_break(tmp_path, suffix):
    records = [
        {"path": "a.py", "Note": "0", "content": "{{ x }}", "id": 1},
        {"path": "b", "content": "y", "id": 2},
    ]
    template = "# {{ path | upper }}{% if note %}\n{{ note }}{% endif %}\n{{ content }}\n"
    encoded = encode_file(save(tmp_path / f"a.{suffix}", records), "causal", columns={"text": template})
    assert [text.partition("<")[0] for text in encoded.texts] == ["# A.PY\n0\n{{ x }}\n", "# B\ny\n"]
    assert encoded.group("unused") == {"id": 2}


def test_a_template_of_one_expression_gives_its_value(tmp_path):
    data = save(tmp_path / "a.jsonl", [{"q": "Why?", "replies": ["No.", "So."], "namespace": "Be brief."}])
    messages = "{{ [{'role': 'user', 'content': q}, dict(role='assistant', content=replies[-1])] }}"
    assert read(data, CHAT, columns={"messages": messages, "system": "{{ namespace }}"}) == [
        {
            "messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}],
            "system": "Be brief.",
        }
    ]


def test_what_a_template_prints_is_not_read_again_by_its_name(tmp_path):
    data = save(tmp_path / "a.jsonl", [{"system": "S", "question": "Q", "answer": 2.5, "id": 0}])
    data.write_text(data.read_text().replace("2.5", "2.50"))
    columns = {"prompt": "{% set question = question | lower %}{{ system }} {{ question }}"}
    assert read(data, CHAT, columns=columns, where="id == 0") == [{"prompt": "S q", "response": "2.50"}]


def test_a_template_can_give_the_reasoning(tmp_path):
    data = save(tmp_path / "a.jsonl", [{"question": "Q", "answer": "First add. #### 4"}])
    columns = {"reasoning": "{{ answer.split(' #### ')[0] }}", "response": "{{ answer.split(' #### ')[1] }}"}
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}|{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    encoded = encode_file(data, options={"chat_template": template}, columns=columns)
    assert encoded.trained == ["First add.|4<|im_end|>"]


def test_a_table_with_no_header_has_numbered_columns(tmp_path):
    data = save(tmp_path / "a.csv", "one,uno,1\ntwo,dos,5\n")
    columns = {"text": "{{ column(0) }}={{ column(1) }}"}
    assert read_texts(data, columns=columns, where="column(2) > 2") == ["two=dos"]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_only_the_needed_columns_of_a_table_become_values(tmp_path, monkeypatch, suffix):
    records = [{"a": "x", "score": 1, "id": 2, "embedding": [0.5] * 9, "html": "<p>"}] * 3
    seen, convert = set(), columnar._records
    monkeypatch.setattr(
        columnar, "_records", lambda batch, n: seen.update(batch.schema.names) or convert(batch, n)
    )
    data = save(tmp_path / f"a.{suffix}", records)
    [chunk] = read_chunks(data, columns={"text": "{{ a }}!"}, where="score", keep=("id",))
    assert seen == {"a", "score", "id"}
    assert {key for key in chunk.counts if key.startswith("unused")} == {"unused.embedding", "unused.html"}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_records_that_are_left_out_have_no_say_in_the_shape(tmp_path, suffix):
    others = [{"kind": "scan", "text": None, "pixels": "x" * 2000, "content": "y" * 2000}] * 600
    data = save(tmp_path / f"a.{suffix}", [*others, {"kind": "page", "text": "Kept.", "content": None}])
    columns = {"text": "text"} if suffix == "parquet" else {}
    assert read_texts(data, where="kind == 'page'", columns=columns, chunk_bytes=1 << 22) == ["Kept."]


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"where": "score >= 3"}, 'where failed: the record has no value for "score"'),
        ({"where": "1 / n"}, "where failed: division by zero"),
        ({"where": "n or (text | attr('__class__')).mro()"}, "where failed: .*unsafe"),
        ({"columns": {"text": "{{ score }}!"}}, r'columns\["text"\] failed: .* no value for "score"'),
        ({"columns": {"text": "{{ [score] }}!"}}, ".* no value"),
        ({"columns": {"text": "{{ text ~ score }}"}}, ".* no value"),
        ({"columns": {"text": "{{ text if n else (text | trim).upper }}!"}}, ".* print a function"),
    ],
)
def test_an_expression_that_fails_names_the_line_or_is_counted(tmp_path, keywords, cause):
    good = {"text": "a", "score": 3, "n": 1}
    data = save(tmp_path / "a.jsonl", [good, {"text": "b", "n": 0}, good])
    with pytest.raises(DataError, match=rf'(?s)a.jsonl, line 2: {cause}.*on_error="skip"'):
        read(data, **keywords)
    records, counts = read_skipping(data, **keywords)
    assert (len(records), counts["skipped.expression"]) == (2, 1)


def test_an_unreadable_record_is_not_hidden_by_a_filter(tmp_path):
    data = save(tmp_path / "a.jsonl", '{"text": "a", "n": 0}\n{"text": \n{"text": "b", "n": 1}\n')
    assert read_skipping(data, where="n")[1] == Counter(
        {"read": 3, "skipped.filtered": 1, "skipped.unreadable": 1}
    )


@pytest.mark.parametrize(
    ("text", "excess"),
    [
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}{{ text }}", "steps"),
        ("{{ text * 99999999 }}", "longer than"),
        ("{{ text }}{% for a in range(9999) %}" + "x" * 999 + "{% endfor %}", "longer than"),
    ],
    ids=["loops", "product", "output"],
)
def test_an_expression_past_the_limits_stops_even_when_errors_are_skipped(tmp_path, text, excess):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: .*{excess}"):
        read_skipping(save(tmp_path / "a.jsonl", RECORDS), columns={"text": text})


def test_the_limits_grow_with_the_record(tmp_path):
    data = save(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b" * 5_000_000}, {"text": "c"}])
    assert list(map(len, read_texts(data, columns={"text": "# {{ text }}"}))) == [3, 5_000_002, 3]


def check(data, **keywords):
    extents, reading = plan(data, **keywords)
    check_reading(reading, list(dict.fromkeys(extent.file for extent in extents)), are_all=True)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"where": "score = 3"}, "where is not valid: unexpected '='"),
        ({"where": "score >"}, "where is not valid"),
        ({"where": "{{ score }}"}, "needs no {{"),
        ({"where": "len(text) > 3"}, r"text \| length"),
        ({"where": "text | lenght"}, "No filter named 'lenght'"),
        ({"where": "(" * 999 + "1" + ")" * 999}, "too deep"),
        ({"columns": {"text": "a\n{{ text }"}}, r'columns\["text"\] is not valid, line 2'),
        ({"columns": {"text": "{{ text }}{% break %}"}}, "outside loop"),
        ({"where": "spam", "ignore": ("spam",)}, "is in ignore"),
    ],
)
def test_what_cannot_work_is_refused_before_the_start(tmp_path, keywords, error):
    with pytest.raises(SpecError, match=error):
        check(save(tmp_path / "a.jsonl", RECORDS), **keywords)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"where": "meta.langauge == 'en'"},
        {"where": "meta.langauge is defined"},
        {"keep": ("meta.langauge",)},
        {"columns": {"text": "{{ text }}{% if meta.langauge %}!{% endif %}"}},
    ],
)
def test_a_column_that_no_record_has_is_an_error(tmp_path, suffix, keywords):
    data = save(tmp_path / f"a.{suffix}", [{"text": "a", "meta": {"language": "en"}}])
    with pytest.raises(DataError, match=rf'(?s)No record of a.{suffix} has .*Did you mean "meta.language"'):
        check(data, on_error="skip", **keywords)


def test_a_nested_key_that_is_always_null_is_not_taken_for_misspelt(tmp_path):
    data = save(tmp_path / "a.jsonl", [{"text": "a", "meta": {"licence": None}}])
    check(data, where="meta.licence is none")
    assert read_texts(data, where="meta.licence is none") == ["a"]


def test_a_rare_column_may_be_absent_from_whole_files(tmp_path):
    save(tmp_path / "data/a.jsonl", RECORDS)
    save(tmp_path / "data/b.jsonl", [*RECORDS * 20, {"text": "Bad.", "flagged": True}])
    check(tmp_path / "data", where="not flagged")
    assert len(read(tmp_path / "data", where="not flagged")) == 21 * len(RECORDS)
