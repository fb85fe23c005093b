import pytest
import torch

from batchwell import SpecError
from tests.support.data import BERT, GPT2, reference
from tests.support.tasks import batch_of, pairs, seen

A, B, C, D, EOS = 64, 275, 269, 288, 50256
X = -100


@pytest.fixture
def prefix_lm(server, folder):
    return lambda records, **keywords: batch_of(
        server, folder, records, **{"tokenizer": GPT2, "task": "prefix_lm"} | keywords
    )


def test_the_prompt_sees_itself_and_the_response_is_causal_and_ends_in_one_eos(prefix_lm):
    batch = prefix_lm(pairs(("a b", " c d"), ("a", " c<|endoftext|>")))
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    assert batch["input_ids"].tolist() == [[A, B, C, D, EOS], [A, C, EOS, EOS, EOS]]
    assert batch["labels"].tolist() == [[X, X, C, D, EOS], [X, C, EOS, X, X]]
    assert seen(batch["attention_mask"]) == [
        ["11000", "11000", "11100", "11110", "11111"],
        ["10000", "11000", "11100", "00010", "00001"],
    ]
    assert batch["attention_mask"].unique().tolist() == [torch.finfo(torch.float32).min, 0]


def test_no_token_straddles_prompt_and_response(prefix_lm):
    encode = reference(GPT2).encode
    assert len(encode("hello")) == 1
    assert prefix_lm(pairs(("hel", "lo")))["input_ids"].tolist() == [[*encode("hel"), *encode("lo"), EOS]]


def test_the_tokenizers_first_token_is_part_of_the_prompt(prefix_lm):
    batch = prefix_lm(pairs(("a", "b")), tokenizer="FacebookAI/roberta-base")
    assert batch["input_ids"].tolist() == [[0, 102, 428, 2]]
    assert seen(batch["attention_mask"]) == [["1100", "1100", "1110", "1111"]]


def test_a_cut_on_the_left_shortens_the_prefix(prefix_lm):
    batch = prefix_lm(pairs(("a b c", " d")), max_length=4, overlong="truncate_left", dense_mask="bfloat16")
    assert batch["input_ids"].tolist() == [[B, C, D, EOS]]
    assert seen(batch["attention_mask"]) == [["1100", "1100", "1110", "1111"]]
    assert batch["attention_mask"].dtype == torch.bfloat16


def test_prompts_get_a_4d_mask_only_when_dense_mask_asks_for_it(prefix_lm):
    records, task = pairs(("a b", " c"), ("a", " d")), {"prefix_lm": {"generate": True}}
    batch = prefix_lm(records, task=task)
    assert batch["attention_mask"].tolist() == [[1, 1], [0, 1]]
    assert (batch["is_causal"], batch["use_cache"]) == (False, True)
    assert list(batch.info.references) == [" c", " d"]
    batch = prefix_lm(records, task=task, dense_mask="float32")
    assert list(batch) == ["input_ids", "attention_mask", "position_ids"]
    assert seen(batch["attention_mask"]) == [["11", "11"], ["10", "01"]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"layout": "pack", "isolate": False}, "always keeps examples apart"),
        ({"layout": "concat"}, "must share a row with its prompt"),
        ({"overlong": "split"}, "would break the examples"),
        ({"tokenizer": BERT}, "eos token"),
    ],
)
def test_what_cannot_be_honoured_is_refused(prefix_lm, keywords, message):
    with pytest.raises(SpecError, match=message):
        prefix_lm(pairs(("a", "b")), **keywords)
