"""Small inputs that are easy to get wrong in silence, each with its right result, through a real server."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from batchwell import BatchDataset, DataError
from tests.support.data import SMOL, reference
from tests.support.templates import TEMPLATES

FILES = Path(__file__).parent / "files"
STOP = "<|im_end|>"


@dataclass
class Outcome:
    texts: list[str]
    trained: list[str]
    references: list[str]
    stats: dict
    warnings: list[str]


@pytest.fixture
def run(server, folder, caplog):
    def run(name, template=None, task="sft", columns=None, **options):
        if template:
            options["chat_template"] = template if "{" in template else FILES / template
        dataset = BatchDataset(
            server.address,
            data=shutil.copy(FILES / name, folder),
            columns=columns,
            tokenizer=SMOL,
            task={task: options},
            max_length=512,
            batch_size=8,
            shuffle=False,
        )
        (batch,) = dataset
        real = len(batch.info.origins)
        ids, decode = batch["input_ids"], reference(SMOL).decode
        if task == "preference":
            rows, trained = [0, len(ids) // 2], batch["completion_mask"] == 1
        else:
            rows, trained = range(real), batch.get("labels", ids) != -100
        return Outcome(
            [decode(ids[row][batch["attention_mask"][row] == 1]) for row in rows],
            [decode(ids[row][trained[row]]) for row in rows],
            batch.info.references,
            dataset.stats(),
            caplog.messages,
        )

    return run


def only_warning(outcome):
    (warning,) = outcome.warnings
    return warning


def test_a_bad_answer_is_left_out_counted_and_warned_of(run):
    outcome = run("kto-label.jsonl")
    assert outcome.trained == [f"Seven.{STOP}"]
    assert outcome.stats["skipped"] == {"undesirable": 1} and outcome.stats["unused"] == {}
    assert "in 1 record the label is false" in only_warning(outcome)


@pytest.mark.parametrize(
    ("name", "template", "trained"),
    [
        ("loss-weight.jsonl", None, [f"Seven.{STOP}"]),
        ("other-mask-keys.jsonl", None, [f"Seven.{STOP}"] * 2),
        ("part-not-trained.jsonl", None, [f" Right.{STOP}"]),
        (
            "call-weight.jsonl",
            "calls.jinja",
            [
                f"One moment.I could not find it.{STOP}",
                f'CALL tide {{"harbour": "RIGHT"}}{STOP}At noon.{STOP}',
            ],
        ),
        ("messages-plus-response.jsonl", None, [f"A wren.{STOP}A rook.{STOP}"]),
        ("reasoning-column.jsonl", TEMPLATES["qwen3"], [f"<think>\nMYREASONING\n</think>\n\nA1{STOP}"]),
        ("chat.jsonl", "trailer.jinja", [f"A wren.{STOP}A rook.{STOP}", f"An elm.{STOP}"]),
        ("chat.jsonl", "closing-eos.jinja", [f"A wren.<|im_start|>A rook.{STOP}", f"An elm.{STOP}"]),
        (
            "reasoning-part.jsonl",
            TEMPLATES["qwen3"],
            [f"<think>\nCount on from three.\n</think>\n\nSeven.{STOP}"],
        ),
        ("thinking-part.jsonl", "think-parts.jinja", [f"(Count on from three.)Seven.{STOP}"] * 2),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_the_right_words_are_trained_with_nothing_to_report(run, name, template, trained):
    outcome = run(name, template)
    assert outcome.trained == trained
    assert (outcome.warnings, outcome.stats["noted"], outcome.stats["unused"]) == ([], {}, {})


def test_a_reply_of_weight_0_is_outside_the_completion(run):
    outcome = run("pair-weight-0.jsonl", task="preference")
    assert "MASKME" in outcome.texts[0] and "MASKME" not in outcome.trained[0]
    assert outcome.trained[0].endswith(f"good{STOP}\n") and outcome.trained[1] == f"bad{STOP}\n"


def test_a_record_sets_the_templates_variables(run):
    outcome = run("template-kwargs.jsonl", "mode.jinja")
    assert outcome.texts[0].startswith("<|im_start|>system\nmode: direct")
    assert (outcome.trained, outcome.warnings) == ([f"A wren.{STOP}"], [])


def test_a_prompt_holds_its_document(run):
    outcome = run("prompt-context.jsonl")
    assert f"user\nSummarise this.\n\nTHE DOCUMENT{STOP}" in outcome.texts[0]
    assert outcome.warnings == []


def test_an_input_beside_a_nested_output_is_named(run):
    outcome = run("instances.jsonl", columns={"response": "instances.0.output"})
    assert outcome.stats["unused"] == {"instances.0.input": 1}
    assert '"instances.0.input" is not used in 1 record' in only_warning(outcome)


def test_an_answer_beside_a_chat_is_its_reference(run):
    outcome = run("chat-and-answer.jsonl", generate=True)
    assert (outcome.references[:1], outcome.warnings) == (["2"], [])


def test_a_misspelt_key_is_named(run):
    outcome = run("misspelt-key.jsonl", "calls.jinja")
    assert outcome.stats["unused"]["messages.tool_call"] == 1
    assert any('"messages.tool_call"' in one and "misspelt" in one for one in outcome.warnings)


def test_a_picture_under_another_name_is_an_attachment(run):
    with pytest.raises(DataError, match='line 1: its "img_path" would be left out'):
        run("image-path.jsonl")


@pytest.mark.parametrize(
    ("name", "template", "noted", "words"),
    [
        ("tools-unprinted.jsonl", "calls.jinja", {"tools_unprinted": 1}, "does not print the tools"),
        ("stray-quotes.tsv", None, {"merged_lines": 1}, "in 1 record one value spans .* \\(4 lines in all"),
        ("blank-reply.csv", None, {"empty_reply": 1}, "in 1 record a reply is empty"),
        ("chat.jsonl", "last-turn-open.jinja", {"no_stop_token": 2}, "has no stop token"),
        ("null-padded.jsonl", "print-tools.jinja", {"null_fields": 2}, "a trip through Arrow"),
        (
            "reasoning-part.jsonl",
            None,
            {"reasoning_unprinted": 1, "reply_shortened": 1},
            "print the reasoning",
        ),
    ],
)
def test_what_deserves_a_look_is_noted_and_warned_of(run, name, template, noted, words):
    outcome = run(name, template)
    assert outcome.stats["noted"] == noted
    assert re.search(words, only_warning(outcome))


@pytest.mark.parametrize("name", ["chosen-messages.jsonl", "whole-chat-and-rejected.jsonl"])
def test_whole_conversations_make_a_pair(run, name):
    outcome = run(name, task="preference")
    assert outcome.trained == [f"Seven.{STOP}\n", f"Nine.{STOP}\n"]
    assert all(text.count("What is 3+4?") == 1 for text in outcome.texts)
    assert outcome.warnings == []


def test_chats_with_no_reply_lead_to_generate(run):
    with pytest.raises(DataError, match=r"no assistant turn.*generate=True"):
        run("no-reply.jsonl")
