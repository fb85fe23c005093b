"""Both GLM tasks through a server that runs a slow tokenizer's own code, as ChatGLM-6B needs.

`glm_vectors.json` holds outputs of the official code: THUDM/chatglm-6b at v1.1.0, the P-tuning script of
THUDM/ChatGLM-6B at 401bf3a, and THUDM/GLM at 4f61ed7. In its masks, 1 means that the query sees the key.
"""

import json
from pathlib import Path

import pytest

from batchwell import BatchwellError, DataError, SpecError
from tests.support.data import GPT2
from tests.support.glm import save_number_tokenizer
from tests.support.servers import Server
from tests.support.tasks import batch_of, dataset_of, pairs, seen

VECTORS = json.loads(Path(__file__).with_name("glm_vectors.json").read_text())
PAD, GMASK, SOP, EOP = 3, 130001, 130004, 130005
X = -100


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """Makes a dataset of records whose words are their ids."""
    root = tmp_path_factory.mktemp("glm")
    save_number_tokenizer(root / "numbers")
    with Server("--trust-remote-code", "--workers", 1, data_root=root) as server:
        yield lambda records, task="glm", **keywords: dataset_of(
            server, root, records, tokenizer="numbers", task=task, **keywords
        )


def spell(ids):
    return " ".join(map(str, ids))


def as_lists(batch):
    return {key: seen(value) if key == "attention_mask" else value.tolist() for key, value in batch.items()}


@pytest.mark.parametrize("name", VECTORS["glm"])
def test_glm_gives_the_four_tensors_of_the_official_code(numbers, name):
    case = VECTORS["glm"][name]
    limits = {key: case[key] for key in ("max_source_length", "max_target_length") if key in case}
    records = pairs(*((spell(one["source_ids"]), spell(one["target_ids"])) for one in case["examples"]))
    (batch,) = numbers(
        records,
        {"glm": limits},
        padding_side=case["padding_side"].replace("none", "right"),
        pad_to_multiple_of=case.get("pad_to_multiple_of", 1),
    )
    assert as_lists(batch) == case["expected"]
    assert [str(value.dtype) for value in batch.values()] == [
        f"torch.{dtype}" for dtype in ("int64", "bool", "int64", "int64")
    ]


@pytest.mark.parametrize("name", VECTORS["glm_infill"])
def test_glm_infill_lays_out_the_same_spans_as_the_official_code(numbers, name):
    """Spans are drawn, so the text comes often enough for the case's own to be among them."""
    case = VECTORS["glm_infill"][name]
    expected = case["expected"]
    objective = {"bert": "span", "gap_sentence": "sentence", "generation": "tail"}[case["task"]]
    tokens = dict(zip(["mask", "smask", "gmask", "sop", "eop"], range(901, 906), strict=True))
    options = {f"{role}_token": str(token) for role, token in tokens.items()}
    options |= {"objectives": objective, "density": 0.45, "mean_span": 1.5}
    (batch,) = numbers([{"text": spell(case["token_ids"])}] * 2000, {"glm_infill": options})

    size = len(expected["input_ids"])
    ids = expected["input_ids"] + [PAD] * (batch["input_ids"].shape[1] - size)
    row = batch["input_ids"].tolist().index(ids)
    targets = zip(expected["targets_already_shifted"], expected["loss_mask"], strict=True)
    assert batch["labels"][row, :size].tolist() == [target if scored else X for target, scored in targets]
    assert batch["position_ids"][row, :, :size].tolist() == expected["position_ids"]
    assert seen(batch["attention_mask"][[row], :, :size, :size]) == [expected["attention_mask"]]


def test_a_tokenizers_own_code_needs_the_operators_flag(server, folder):
    tokenizer = save_number_tokenizer(folder / "numbers")
    with pytest.raises(BatchwellError, match="--trust-remote-code"):
        batch_of(server, folder, pairs(("11", "13")), tokenizer=tokenizer, task="glm")


def test_train_sop_false_drops_that_one_label(numbers):
    (batch,) = numbers(pairs(("11 12", "13 14")), {"glm": {"train_sop": False}})
    assert batch["labels"].tolist() == [[X, X, X, X, 13, 14, EOP]]
    assert batch.info.loss_tokens == 3


def test_quoted_special_tokens_move_no_position_label_or_mask(numbers):
    (batch,) = numbers(pairs(("11 13 14", "21 22"), (f"{GMASK} <sop> <pad>", "<eop> <sop>")))
    assert batch["input_ids"][1].tolist() == [GMASK, SOP, PAD, GMASK, SOP, EOP, SOP, EOP]
    assert batch["labels"][1].tolist() == [X, X, X, X, SOP, EOP, SOP, EOP]
    assert batch["position_ids"][0].equal(batch["position_ids"][1])
    assert batch["attention_mask"][0].equal(batch["attention_mask"][1])


@pytest.mark.parametrize(
    ("overlong", "rows", "lost"),
    [
        ("truncate", [[11, 12, GMASK, SOP, 21, 22], [11, GMASK, SOP, 21, 22, 23]], 4),
        (
            "truncate_left",
            [[12, GMASK, SOP, 21, 22, EOP], [GMASK, SOP, 21, 22, 23, 24], [14, 15, GMASK, SOP, 21, EOP]],
            7,
        ),
        ("drop", [], 0),
    ],
)
def test_a_cut_row_keeps_gmask_and_sop_and_the_cut_is_counted(numbers, overlong, rows, lost):
    records = pairs(("11 12", "21 22"), ("11", "21 22 23 24 25"), ("11 12 13 14 15", "21"), ("11 12", "21"))
    dataset = numbers(records, max_length=6, overlong=overlong)
    (batch,) = dataset
    rows = [*rows, [11, 12, GMASK, SOP, 21, EOP]]
    assert batch["input_ids"].tolist() == rows
    assert batch["position_ids"][:, 0, -1].tolist() == [row.index(GMASK) for row in rows]
    assert dataset.stats()["cut"].get("tokens", 0) == lost
    assert dataset.stats()["dropped"].get("overlong", 0) == len(records) - len(rows)


def test_packed_examples_each_have_their_own_positions_and_mask(numbers):
    (batch,) = numbers(pairs(("11", "21"), ("", "22")), layout="pack", max_length=10)
    assert as_lists(batch) == {
        "input_ids": [[11, GMASK, SOP, 21, EOP, GMASK, SOP, 22, EOP, PAD]],
        "labels": [[X, X, SOP, 21, EOP, X, SOP, 22, EOP, X]],
        "position_ids": [[[0, 1, 1, 1, 1, 0, 0, 0, 0, 0], [0, 0, 1, 2, 3, 0, 1, 2, 3, 4]]],
        "attention_mask": [
            [("1" * keys).ljust(10, "0") for keys in (2, 2, 3, 4, 5)]
            + [("00000" + "1" * keys).ljust(10, "0") for keys in (1, 2, 3, 4, 5)]
        ],
    }


def test_prompts_end_in_gmask_and_sop_and_so_does_filler(numbers):
    records = [{"question": "11 12 13 14", "answer": "a"}, {"question": "21"}, {"question": "31 32"}]
    rows, references = [], []
    for rank in range(2):
        task = {"glm": {"generate": True}}
        (batch,) = numbers(records, task, max_length=5, batch_size=2, rank=rank, world_size=2)
        assert "labels" not in batch
        assert batch["position_ids"][:, 1, -2:].tolist() == [[0, 1]] * 2
        assert (batch["input_ids"][:, -1] == SOP).all()
        rows += [[token for token in row if token != PAD] for row in batch["input_ids"].tolist()]
        references += batch.info.references
    assert sorted(zip(rows, references, strict=True)) == [
        ([12, 13, 14, GMASK, SOP], "a"),
        ([21, GMASK, SOP], ""),
        ([31, 32, GMASK, SOP], ""),
        ([GMASK, SOP], ""),
    ]


@pytest.mark.parametrize("task", ["glm", "glm_infill"])
def test_a_tokenizer_without_glms_tokens_is_refused_with_the_remedies(server, folder, task):
    with pytest.raises(SpecError, match=r'needs the token "\[g?MASK\]".*mask_token.*added_tokens.*"sft"'):
        batch_of(server, folder, [{"text": "a", "prompt": "b", "response": "c"}], tokenizer=GPT2, task=task)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dense_mask": "float32"}, "can't honour dense_mask"),
        ({"position_offset": 2}, "can't honour position_offset"),
        ({"layout": "pack", "isolate": False}, "can't honour isolate"),
        ({"layout": "concat"}, "must share a row"),
        ({"overlong": "split"}, "Choose from: truncate, truncate_left, drop"),
        ({"task": {"glm": {"max_target_length": 2}}}, ">= 3.*max_target_length"),
        ({"task": {"glm": {"sop_token": "<start>"}}}, 'needs the token "<start>"'),
        ({"task": {"glm_infill": {"density": 1.5}}}, "< 1.*density"),
        ({"task": {"glm_infill": {"objectives": "spans"}}}, 'Did you mean "span"'),
        ({"task": {"glm_infill": {"objectives": {"span": 0}}}}, "No objective has a weight"),
        ({"task": {"glm_infill": {"objectives": {"span": -1}}}}, ">= 0.*objectives"),
        ({"task": "glm_infill", "max_length": 2}, "max_length is 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused(numbers, keywords, message):
    with pytest.raises(SpecError, match=message):
        list(numbers(pairs(("11", "21")), **keywords))


def test_a_missing_column_is_named(numbers):
    with pytest.raises(BatchwellError, match=r"(?s)response.*columns"):
        list(numbers([{"prompt": "11", "reply_text": "21"}]))


def test_messages_in_place_of_a_string_are_a_bad_record(numbers):
    records = pairs(("11", "21"), ([{"role": "user", "content": "11"}], "22"), ("13", "23"))
    with pytest.raises(DataError, match=r"line 2: it holds a list of messages"):
        list(numbers(records))
    (batch,) = numbers(records, on_error="skip")
    assert batch["input_ids"].tolist() == [[11, GMASK, SOP, 21, EOP], [13, GMASK, SOP, 23, EOP]]
