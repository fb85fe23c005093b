import pytest

from batchwell.errors import SpecError
from batchwell_server.cli.spec_file import read_spec_file


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "spec.yaml").write_bytes(text.encode(encoding))
        return read_spec_file(tmp_path / "spec.yaml")

    return read


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *(
            (text, text)
            for text in ("no", "on", "Yes", "010", "0x10", "1:30", "2024-01-01", ".nan", "1.2.3", "=")
        ),
        *(("true", True), ("False", False), ("null", None), ("", None), ("~", None)),
        *(("-7", -7), ("32_768", 32768), ("1e-3", 0.001), (".5", 0.5), ("2.0", 2.0)),
        *(('"7"', "7"), ("'true'", "true"), ("!!str 7", "7"), ("[1, a]", [1, "a"]), ("{1: a}", {"1": "a"})),
    ],
)
def test_a_value_has_the_type_that_it_seems_to_have(read, written, value):
    found = read(f"task:\n  sft:\n    system: {written}\n")["task"]["sft"]["system"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(read, encoding):
    assert read("data: é.jsonl  # Note\r\nseed: 1\r\n", encoding) == {"data": "é.jsonl", "seed": 1}


def test_sources_can_share_settings(read):
    text = "mixture:\n  a: &a {data: a.txt, weight: 2}\n  2024: {<<: *a, data: b.txt}\n"
    assert read(text)["mixture"]["2024"] == {"data": "b.txt", "weight": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nlayout: pad\nseed: 2", 'line 3: "seed" is given twice'),
        ("columns: {text: a, 'text': b}", '"text" is given twice'),
        ("max_lenght: 8", 'Did you mean "max_length"'),
        ("shuffle: no", "Pass True or False"),
        ("seed: 010", "Pass an integer"),
        ("data: 2024", "Pass a string"),
        ("data: *.jsonl", "line 1.*quotes"),
        ("task: {sft: {chat_template: {{ x }}}}", "quotes"),
        ("seed: !!python/object/apply:os.getpid []", "can't be used"),
        ("seed: !!int x", "can't be used"),
        ("seed: 1\n---\nseed: 2", "line 2: expected a single document"),
        ("columns:\n\ttext: a", "line 2"),
        ("data: &a [*a]", "holds itself"),
        ("data: \0", "not plain text"),
        ("# Nothing", "no keywords"),
        ("- seed: 1", "no keywords"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "more than",
        ),
    ],
    ids=lambda text: text[:24],
)
def test_a_wrong_file_is_refused_by_name(read, text, cause):
    with pytest.raises(SpecError, match=rf"spec\.yaml.*{cause}"):
        read(text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SpecError, match=r"absent\.yaml can't be read: No such file"):
        read_spec_file(tmp_path / "absent.yaml")
