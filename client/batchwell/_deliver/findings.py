"""Describe the counters that deserve a warning, with remedies, for a trainer's log and the command line."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

MUCH = 0.05


class Finding(NamedTuple):
    # The key of its counter.
    key: str
    problem: str
    remedy: str


class _Note(NamedTuple):
    # It is worth a warning if it applies to more than this share of the records.
    share: float
    # The words that follow "in N records".
    problem: str
    remedy: str


NOTES = {
    "noted.quoted_special": _Note(
        0,
        "a special token stands in the text",
        "It is read as that token, unless the task has escape_special_tokens=True.",
    ),
    "noted.reply_shortened": _Note(
        MUCH,
        "the chat template left out part of a reply",
        'Templates drop the reasoning of earlier turns, which the sft option train_on="each" trains, and '
        "words beside a tool call. Check them with batchwell preview.",
    ),
    "noted.undecodable_image": _Note(
        0,
        "an image can't be decoded",
        "Such an example keeps its place in the batch, with a grey image and no loss. Repair the image.",
    ),
    "noted.replies_left_out": _Note(
        0, "there are more replies than max_replies", "The later ones are not trained: raise that option."
    ),
    "noted.reasoning_off": _Note(
        0,
        "the generation prompt closes the reasoning, so that of a reply is left out",
        'To train it, turn it on in template_args, as with {"enable_thinking": True}.',
    ),
    "noted.no_stop_token": _Note(
        MUCH,
        "a trained reply has no stop token",
        "The model won't learn to stop: pass a chat_template that prints one inside its generation tags.",
    ),
    "noted.stop_in_pieces": _Note(
        0,
        "the chat template's stop is not one token of the tokenizer",
        "No id ends a reply: put its control tokens in added_tokens, or use the model's own template.",
    ),
    "noted.stop_cut": _Note(
        0.01,
        "max_length cuts off the end of a reply, with its stop token",
        'They teach the model not to stop: raise max_length, or pass overlong="drop".',
    ),
    "noted.pair_identical": _Note(
        0,
        "the chosen and the rejected answer are the same after the cut",
        'Raise max_length, or pass overlong="drop".',
    ),
    "noted.tools_unprinted": _Note(
        0,
        "the chat template does not print the tools",
        "The model is to call tools that it was never shown: pass a chat_template that prints them.",
    ),
    "noted.system_unprinted": _Note(
        0, "the chat template does not print the system message", "Pass a chat_template that prints it."
    ),
    "noted.reasoning_unprinted": _Note(
        0,
        "the chat template does not print the reasoning",
        'Pass a chat_template that prints it, or name its field in ignore, as stats()["unused"] has it.',
    ),
    "noted.empty_reply": _Note(
        0.01, "a reply is empty", "They teach the model to say nothing: fill them in, or take them out."
    ),
    "noted.no_reply": _Note(
        MUCH,
        "there is no assistant turn to train on",
        'For prompts to generate from, pass task={"sft": {"generate": True}}.',
    ),
    "noted.null_fields": _Note(
        0.01,
        "a tool's parameters or a call's arguments hold nulls",
        "They are trained as they are. Such nulls usually come from a trip through Arrow: remove them, or "
        "read the Parquet or Arrow file itself.",
    ),
    "noted.merged_lines": _Note(
        0,
        "one value spans several lines that each look like a row",
        "A stray double quote joins rows: put that value in quotes, and double the quote inside it.",
    ),
    "noted.empty_text": _Note(
        0,
        "a text to classify is empty",
        "Its label is trained all the same: check columns, or leave such records out with where.",
    ),
    "noted.word_without_token": _Note(
        0.01, "the tokenizer makes no token of a word", "Its tag is not trained: take such words out."
    ),
    "dropped.repeated_text": _Note(
        0.01,
        "a text is so common that it would repeat inside a step",
        "They are left out of this epoch, or they would be false negatives: pass a smaller batch_size.",
    ),
    "skipped.undesirable": _Note(
        0,
        "the label is false",
        "They are left out, as bad answers of a KTO dataset. If the label means something else, name its "
        "column in ignore.",
    ),
}

# For each kind of suspect unused field: what it looks like, and the remedy.
_SUSPECTS = {
    "weight": (
        "as if it says what to train",
        "A weight of 0 is understood, and loss_weight reads any other (docs/data.md).",
    ),
    "label": ("like a verdict on the answer", "Only a label that is true or false leaves bad answers out."),
    "reasoning": (
        "like reasoning",
        'sft reads it with columns={"reasoning": ...} and a template that prints it.',
    ),
    "media": (
        "like a picture, a sound or a video",
        'Only text is read, and with processor=True the images in one column: columns={"images": ...}.',
    ),
    "content": (
        "like a part of the example",
        "Name it in columns, or move its text into a column that is read.",
    ),
    "number": (
        "like a number for the loss",
        "preference reads it where it is a finite number, but not under the legacy order, in which a state "
        "of the first release resumes.",
    ),
    "misspelt": ("like a misspelt name", "docs/data.md lists the names that are read."),
    "argument": ("like a variable that the chat template never reads", "Check its spelling in the template."),
}

# What the first release misread, by the name of its counter.
_CORRECTED = {
    "weights": "weights and labels",
    "graded_weights": "weights other than 0 and 1",
    "context": "a context column",
    "response": "a reply beside the messages",
    "template_args": "chat_template_kwargs",
    "pairs": "a rejected answer beside a whole conversation",
    "turns": "other turns than the assistant's in a preferred or rejected answer",
    "json": "Arrow's JSON type",
    "spans": "the chat template's header",
    "ties": "a stretch that a Unigram tokenizer can split in several equally good ways",
}


def find_restart(counters: Mapping[str, int]) -> Iterator[Finding]:
    names = sorted(key.removeprefix("restarted.") for key in counters if key.startswith("restarted."))
    if names:
        yield Finding(
            "restarted",
            "one window of the data has started again, so some of its examples come twice",
            "The state is from a release that misread some of its records "
            f"({', '.join(_CORRECTED.get(name, name) for name in names)}). They are read correctly now, so "
            "the window has other rows than it had.",
        )


def find_no_images(counters: Mapping[str, int]) -> Iterator[Finding]:
    if counters.get("windows_without_images") and not counters.get("images"):
        yield Finding(
            "windows_without_images",
            "no example has an image, though the spec has processor",
            'If the records name their images in a column such as file_name, pass columns={"images": ...}.',
        )


def find_notes(counters: Mapping[str, int], wanted: int | None = None) -> Iterator[Finding]:
    """Yield the notes that apply. Given `wanted`, the number of records, each must exceed its `share`."""
    for key, note in NOTES.items():
        number = counters.get(key, 0)
        if key == "noted.reply_shortened" and number <= counters.get("noted.reasoning_unprinted", 0):
            continue  # The note on unprinted reasoning is more specific.
        if number > note.share * (wanted or 0):
            lines = f" ({counters.get('merged_lines', 0):,} lines in all)" * (key == "noted.merged_lines")
            yield Finding(key, f"in {count(number, 'record')} {note.problem}{lines}", note.remedy)


def find_suspects(counters: Mapping[str, int]) -> Iterator[Finding]:
    """The unused fields that don't look like plain metadata."""
    for key in sorted(key for key in counters if key.startswith("suspect.") and counters[key]):
        _, kind, field = key.split(".", 2)
        looks, remedy = _SUSPECTS.get(kind, ("as if it matters", ""))
        records = count(counters.get(f"unused.{field}") or counters[key], "record")
        name = json.dumps(field, ensure_ascii=not field.isprintable())
        yield Finding(
            key,
            f"{name} is not used in {records}, and it looks {looks}",
            f"{remedy} To leave it out with no warning, pass ignore=[{name}].".lstrip(),
        )


def count(number: int, noun: str) -> str:
    """
    >>> count(1, "record"), count(1200, "record")
    ('1 record', '1,200 records')
    """
    return f"{number:,} {noun}{'s' * (number != 1)}"
