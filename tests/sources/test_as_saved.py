"""The same records as people save them."""

import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell.errors import DataError
from tests.support.sources import (
    CHAT,
    COMPRESS,
    as_csv,
    as_jsonl,
    documents,
    read,
    read_skipping,
    read_texts,
    save,
)

ANSWERS = ("007", "1.50", "NA", "null", "2024-01-02", " oui, très; bien ", 'a "b"\nc') * 3
RECORDS = [{"id": str(at), "question": f"Café {at}?", "answer": answer} for at, answer in enumerate(ANSWERS)]
PAIRS = [{"prompt": record["question"], "response": record["answer"]} for record in RECORDS]
CSV, JSONL = as_csv(RECORDS, lineterminator="\n"), as_jsonl(RECORDS)
BODY = CSV.partition("\n")[2]

SAVED = {
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "cr.jsonl": JSONL.replace("\n", "\r"),
    "blank lines.jsonl": "\n" + JSONL.replace("\n", "\n \t\n"),
    "no final newline.jsonl": JSONL.rstrip(),
    "joined with marks.jsonl": "\ufeff" + as_jsonl(RECORDS[:5]) + "\ufeff" + as_jsonl(RECORDS[5:]),
    "other case.JSONL": as_jsonl(RECORDS[:9]).replace('"question"', '"Question"') + as_jsonl(RECORDS[9:]),
    "from pandas.jsonl": JSONL.replace('"id"', '"score": NaN, "id"'),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "one line.jsonl": json.dumps(RECORDS),
    "a record a line.json": "[\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n]",
    "pretty records.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS, "more": [1]}),
    "wrapped and pretty.json": json.dumps({"data": RECORDS}, indent=1),
    "no suffix": JSONL,
    "compressed in secret.jsonl": gzip.compress(JSONL.encode()),
    "not compressed.jsonl.gz": JSONL,
    "odd [1] *?#%20 'é'::x.jsonl": JSONL,
    "crlf.csv": as_csv(RECORDS),
    "cr.csv": as_csv(RECORDS, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": as_csv(RECORDS, delimiter=";"),
    "pipes.csv": as_csv(RECORDS, delimiter="|"),
    "tabs.csv": as_csv(RECORDS, delimiter="\t"),
    "commas.tsv": CSV,
    "declared.csv": "sep=;\n" + as_csv(RECORDS, delimiter=";"),
    "spaces.csv": as_csv(RECORDS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "other case.csv": "ID,Question , ANSWER\n" + BODY,
    "title.csv": "Questions of March\n\n" + CSV,
    "padded title.csv": "Question,,\nExported, by me,\n,,\n" + CSV,
    "blank rows.csv": CSV.replace("007\n", "007\n\n,,\n"),
    "joined.csv": as_csv(RECORDS[:5]) + as_csv(RECORDS[5:]),
    "no final newline.csv": CSV.rstrip(),
}


@pytest.mark.parametrize("chunk_bytes", [128, 256 << 10])
@pytest.mark.parametrize("name", SAVED)
def test_however_records_are_saved_they_are_the_same(tmp_path, name, chunk_bytes):
    assert read(save(tmp_path / name, SAVED[name]), CHAT, chunk_bytes=chunk_bytes) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "txt"])
def test_unicode_encodings_are_detected(tmp_path, suffix, encoding):
    path = save(tmp_path / f"a.{suffix}", documents(20))
    save(path, path.read_bytes().decode().encode(encoding))
    assert read(path, chunk_bytes=128) == read(path) == documents(20)


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_utf_32_without_a_mark_may_have_any_second_character(tmp_path, encoding):
    assert read(save(tmp_path / "a.txt", "Příliš\n".encode(encoding))) == [{"text": "Příliš"}]


@pytest.mark.parametrize("start", [b"\0\0\0", b"{\0\0\0", bytes(4096)])
def test_zeros_at_the_start_of_a_utf_8_file_cost_one_record(tmp_path, start):
    records, counts = read_skipping(save(tmp_path / "a.jsonl", start + as_jsonl(documents(3)).encode()))
    assert (records, counts["skipped.unreadable"]) == (documents(3)[1:], 1)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "txt"])
def test_a_legacy_encoding_is_never_guessed_and_can_be_passed(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", documents(20))
    save(path, path.read_bytes().decode().encode("cp1252"))
    with pytest.raises(DataError, match=r'(line|record) [23]: .*not valid UTF-8.*encoding="cp1252"'):
        read(path)
    assert read(path, encoding="cp1252", chunk_bytes=128) == documents(20)


def test_what_the_given_encoding_cannot_decode_costs_one_record(tmp_path):
    path = save(tmp_path / "a.txt", "日本\n".encode("shift_jis") + b"\xff\n" + "語\n".encode("shift_jis"))
    records, counts = read_skipping(path, encoding="shift_jis")
    assert (records, counts["skipped.unreadable"]) == ([{"text": "日本"}, {"text": "語"}], 1)


@pytest.mark.parametrize("packing", COMPRESS)
def test_archives_that_were_joined_are_read_whole(tmp_path, packing):
    parts = [COMPRESS[packing](as_jsonl(documents(5, start)).encode()) for start in (0, 5)]
    assert read(save(tmp_path / f"a.jsonl{packing}", b"".join(parts))) == documents(10)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_plain_text_is_a_document_a_line_a_paragraph_or_a_file(tmp_path, end):
    text = "\n One,\ntwo. \n \n\nThree\u2028four.\n"
    path = save(tmp_path / "a.txt", "\ufeff" + text.replace("\n", end))
    assert read_texts(path) == [" One,", "two. ", "Three\u2028four."]
    assert read_texts(path, format="paragraphs", chunk_bytes=4) == [" One,\ntwo. ", "Three\u2028four."]
    assert read_texts(path, format="whole_file", chunk_bytes=4) == [text]


def test_quotes_in_a_tsv_file_that_knows_no_quoting_are_text(tmp_path):
    path = save(tmp_path / "a.tsv", '"Hi," she said\t1\n"open\t2\n5" nails\t3\n')
    assert read_texts(path, columns={"text": 0}) == ['"Hi," she said', '"open', '5" nails']


def test_a_known_word_in_a_record_does_not_make_it_the_header(tmp_path):
    with pytest.raises(DataError, match='Its columns: "post", "kind"'):
        read(save(tmp_path / "a.csv", "post,kind\nHello,text\nimport os,code\n"))


def test_a_table_of_one_column_is_not_split_at_other_separators(tmp_path):
    assert read_texts(save(tmp_path / "a.csv", "text\na; b\ntext\nc; d\n")) == ["a; b", "text", "c; d"]


def test_numbers_name_the_columns_of_a_file_with_or_without_a_header(tmp_path):
    paths = [
        save(tmp_path / "bare.csv", BODY),
        save(tmp_path / "a.csv", CSV),
        save(tmp_path / "a.parquet", RECORDS),
    ]
    paths.append(save(tmp_path / "lists.jsonl", [list(record.values()) for record in RECORDS]))
    for path in paths:
        assert read(path, CHAT, columns={"prompt": 1, "response": 2}) == PAIRS


def test_an_answer_that_is_a_json_number_stays_as_it_was_written(tmp_path):
    numbers = ["18", "2.50", "1e3", "12345678901234567890123", "true"]
    path = save(tmp_path / "a.jsonl", "".join(f'{{"question": "?", "answer": {n}}}\n' for n in numbers))
    assert [record["response"] for record in read(path, CHAT)] == numbers


def test_a_lone_record_is_not_taken_for_a_wrapper(tmp_path):
    path = save(tmp_path / "a.json", json.dumps({"text": "a", "examples": [{"text": "b"}]}, indent=1))
    assert read_texts(path) == ["a"]


@pytest.mark.parametrize(
    "kind",
    [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())],
    ids=str,
)
def test_every_arrow_type_of_text_is_text(tmp_path, kind):
    pq.write_table(pa.table({"text": pa.array(["a", "é", "a"]).cast(kind)}), tmp_path / "a.parquet")
    assert read_texts(tmp_path / "a.parquet") == ["a", "é", "a"]


def test_a_folder_that_datasets_saved_is_read_without_its_bookkeeping(tmp_path):
    from datasets import Dataset

    Dataset.from_list(documents(30)).save_to_disk(tmp_path, num_shards=3)
    assert read(tmp_path) == documents(30)
