import pytest
from transformers import AutoTokenizer, DataCollatorForTokenClassification

from batchwell import DataError
from tests.support.data import BERT, T5, reference
from tests.support.tasks import as_lists, dataset_of
from tests.support.tokenizers import ROBERTA

NAMES = ["B-LOC", "B-PER", "I-PER", "O"]
RECORDS = [
    {
        "tokens": ["Ada", "Lovelace", "wasn't", "in", "Zürich", "."],
        "ner_tags": ["B-PER", "I-PER", *"OO", "B-LOC", "O"],
    },
    {"tokens": ["北京", "1,234.5", "New York", "unbelievably"], "ner_tags": ["B-LOC", "O", "B-LOC", "O"]},
    {"tokens": ["Hi"], "ner_tags": ["O"]},
]


def from_transformers(tokenizer, records, max_length):
    """As transformers' own guide aligns tags, by `word_ids`."""
    rows = []
    for record in records:
        encoded = tokenizer(
            record["tokens"], is_split_into_words=True, truncation=True, max_length=max_length
        )
        words = encoded.word_ids()
        labels = [
            -100 if word is None or word == before else NAMES.index(record["ner_tags"][word])
            for before, word in zip([None, *words], words, strict=False)
        ]
        rows.append({**encoded, "labels": labels})
    return as_lists(DataCollatorForTokenClassification(tokenizer)(rows))


@pytest.fixture
def tag(server, folder):
    def make(records, options=None, tokenizer=BERT, **keywords):
        task = {"token_classification": options}
        return dataset_of(server, folder, records, tokenizer=tokenizer, task=task, **keywords)

    return make


@pytest.mark.parametrize("name", [BERT, ROBERTA, pytest.param(T5, marks=pytest.mark.slow)])
def test_tags_are_aligned_as_in_transformers(tag, name):
    tokenizer = (
        AutoTokenizer.from_pretrained(name, add_prefix_space=True) if name == ROBERTA else reference(name)
    )
    for max_length in (64, 7):
        dataset = tag(RECORDS, tokenizer=name, max_length=max_length)
        assert list(map(as_lists, dataset)) == [from_transformers(tokenizer, RECORDS, max_length)]
        assert dataset.label_names == NAMES


def test_a_sentence_that_starts_with_a_bracket_is_no_list(tag):
    [batch] = tag([{"words": "[1] Ada , 1843", "tags": "O B-PER O O"}], {"labels": NAMES})
    assert [label for label in batch["labels"][0].tolist() if label != -100] == [3, 1, 3, 3]


def test_ids_for_tags_and_lists_as_a_table_has_them(tag):
    records = [{"words": "Ada Lovelace wrote", "tags": "[1, 2, 3]"}, {"words": '["Hi"]', "tags": "O"}]
    [batch] = tag(records, {"labels": NAMES})
    assert batch["labels"].tolist() == [[-100, 1, 2, -100, 3, -100], [-100, 3, *[-100] * 4]]


@pytest.mark.parametrize("layout", ["pad", "pack"])
def test_a_split_text_keeps_every_tag_once(tag, layout):
    batches = list(tag(RECORDS, overlong="split", max_length=7, layout=layout))
    labels = [NAMES[label] for batch in batches for label in batch["labels"].flatten() if label != -100]
    assert sorted(labels) == sorted(name for record in RECORDS for name in record["ner_tags"])
    assert all(row[0] == 101 for batch in batches for row in batch["input_ids"])


def test_a_word_with_no_token_moves_no_tag_and_is_noted(tag):
    records = [{"tokens": ["\u200b", "Ada", "", "wrote"], "ner_tags": ["O", "B-PER", "I-PER", "O"]}]
    dataset = tag(records, {"labels": NAMES})
    assert list(map(as_lists, dataset)) == [from_transformers(reference(BERT), records, 64)]
    assert dataset.stats()["noted"] == {"word_without_token": 1}


@pytest.mark.parametrize(
    ("record", "reason", "message"),
    [
        ({"tokens": ["a", "b"], "ner_tags": ["O"]}, "unequal_lengths", "it has 2 words and 1 tags"),
        ({"tokens": ["a"], "ner_tags": ["B-ORG"]}, "unknown_label", 'its label "B-ORG" is none of'),
        ({"tokens": [7], "ner_tags": ["O"]}, "wrong_shape", "the words are not all strings"),
    ],
)
def test_a_bad_record_is_named_or_counted(tag, record, reason, message):
    with pytest.raises(DataError, match=f"line 4: {message}"):
        list(tag([*RECORDS, record], {"labels": NAMES}))
    dataset = tag([*RECORDS, record], {"labels": NAMES}, on_error="skip")
    assert len(next(iter(dataset))["labels"]) == 3 and dataset.stats()["skipped"] == {reason: 1}
