from types import SimpleNamespace

import pytest
from accelerate import PartialState
from datasets import Dataset
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference, KTOTrainer

from batchwell import DataError, SpecError
from tests.support.data import GPT2, SMOL, reference
from tests.support.tasks import as_lists, dataset_of
from tests.support.templates import say

STRINGS = [
    {"prompt": "The sky is, on any clear day,", "completion": " blue from end to end.", "label": True},
    {"prompt": "A word is spl", "completion": "it here", "label": False},
    {"prompt": "long " * 20, "completion": "gone", "label": False},
    {"prompt": "Ends in a space ", "completion": "yes", "label": False},
    {"prompt": "天气", "completion": "很好 and long " * 9, "label": True},
    {"prompt": "Hi", "completion": "", "label": True},
]
MESSAGES = [
    {key: [say(role, record[key])] for key, role in (("prompt", "user"), ("completion", "assistant"))}
    | {"label": record["label"]}
    for record in STRINGS
]


def from_trl(records, name, batch_size, max_length, kl=True):
    """What the KTO trainer's own preparation and collator make of the records, in their order."""
    PartialState(cpu=True)
    tokenizer = reference(name)
    args = SimpleNamespace(
        dataset_num_proc=None, max_length=max_length, per_device_train_batch_size=batch_size
    )
    trainer = SimpleNamespace(_tokenizer=tokenizer, calculate_KL=kl)
    stream = Dataset.from_list(records).to_iterable_dataset()
    rows = list(KTOTrainer._prepare_dataset(trainer, stream, tokenizer, args, ""))
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    collate = DataCollatorForUnpairedPreference(pad, max_length)
    return [as_lists(collate(rows[at : at + batch_size])) for at in range(0, len(rows), batch_size)]


@pytest.fixture
def kto(server, folder):
    def make(records, options=None, tokenizer=SMOL, **keywords):
        keywords = {"batch_size": 3, "max_length": 256} | keywords
        return dataset_of(server, folder, records, tokenizer=tokenizer, task={"kto": options}, **keywords)

    return make


@pytest.mark.parametrize(
    ("records", "name", "max_length"),
    [
        (STRINGS, GPT2, 256),
        (STRINGS, GPT2, 12),
        (STRINGS, SMOL, 12),
        (MESSAGES, SMOL, 256),
        (MESSAGES, SMOL, 42),
    ],
)
def test_batches_are_what_trl_makes_of_the_records(kto, records, name, max_length):
    batches = list(map(as_lists, kto(records, tokenizer=name, max_length=max_length)))
    assert batches == from_trl(records, name, 3, max_length)


def test_llama_factorys_shapes_and_labels_as_a_table_has_them(kto):
    expected = from_trl(MESSAGES, SMOL, 3, 256)
    chats = [{"messages": one["prompt"] + one["completion"], "label": int(one["label"])} for one in MESSAGES]
    assert list(map(as_lists, kto(chats))) == expected
    alpaca = [
        {"instruction": one["prompt"], "input": "", "output": one["completion"], "kto_tag": str(one["label"])}
        for one in STRINGS
    ]
    assert list(map(as_lists, kto(alpaca, {"chat_template": True}))) == expected


@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize("records", [STRINGS, MESSAGES])
def test_a_pair_gives_a_good_and_a_bad_answer(kto, records, implicit):
    good, bad = records[0], records[0] | {"completion": records[3]["completion"], "label": False}
    pair = {"prompt": good["prompt"], "chosen": good["completion"], "rejected": bad["completion"]}
    if implicit:
        pair = {key: pair["prompt"] + pair[key] for key in ("chosen", "rejected")}
    dataset = kto([pair], batch_size=2)
    assert (
        list(map(as_lists, dataset)) == from_trl([pair], SMOL, 2, 256) == from_trl([good, bad], SMOL, 2, 256)
    )
    assert dataset.stats()["read"] == dataset.stats()["delivered"] == 1


def test_without_the_kl_rows_a_batch_of_one_has_its_log_probability(kto):
    records = [record | {"ref_logps": -1.5 * at} for at, record in enumerate(STRINGS)]
    batches = list(map(as_lists, kto(records, {"kl": False}, batch_size=1)))
    assert batches == from_trl(records, SMOL, 1, 256, kl=False)


def test_a_rank_mismatches_only_its_own_real_rows(kto):
    numbered = [{"prompt": f"{at} is", "completion": f" {at}", "label": at % 2 == 0} for at in range(5)]
    rows = []
    for rank in range(2):
        [batch] = kto(numbered, tokenizer=GPT2, rank=rank, world_size=2)
        own, mismatched = (
            [
                text.split(" is ")
                for text in reference(GPT2).batch_decode(batch[key], skip_special_tokens=True)
            ]
            for key in ("input_ids", "KL_input_ids")
        )
        assert mismatched == [[own[at][0], own[at - 1][1]] for at in range(len(own))]
        rows += own
    assert sorted(rows) == [[str(at)] * 2 for at in range(5)]


@pytest.mark.parametrize(
    ("records", "keywords", "error", "message"),
    [
        (
            STRINGS[1:4],
            {},
            DataError,
            r"Every label in .*jsonl.* is false.*one_class.*first record is .*jsonl, line 1",
        ),
        ([STRINGS[0] | {"label": None}, STRINGS[1]], {}, DataError, 'line 1: the record has no "label"'),
        (STRINGS, {"batch_size": 1}, SpecError, "batch_size of at least 2"),
        (STRINGS, {"padding_side": "left"}, SpecError, "padded on the right"),
        ([*STRINGS, STRINGS[0] | {"label": 0.7}], {}, DataError, 'line 7: its label "0.7" is neither'),
        ([*STRINGS, STRINGS[0] | {"label": None}], {}, DataError, 'line 7: the record has no "label"'),
        (
            [{"messages": MESSAGES[0]["prompt"], "label": one} for one in (1, 0)],
            {},
            DataError,
            "line 1: .*no reply",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(kto, records, keywords, error, message):
    with pytest.raises(error, match=message):
        list(kto(records, **keywords))


def test_one_class_can_be_allowed_and_the_other_is_found_at_the_end_of_a_sorted_file(kto):
    assert next(iter(kto(STRINGS[1:4], {"one_class": True})))["label"].tolist() == [False] * 3
    dataset = kto(STRINGS[1:2] * 200 + STRINGS[:1], shuffle_window=1024, batch_size=201)
    assert next(iter(dataset))["label"].sum() == 1
