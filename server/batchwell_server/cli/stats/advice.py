"""Explain what each counter means, and give advice if much of the data is lost."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from batchwell._deliver.findings import MUCH, NOTES, find_notes, find_suspects
from batchwell._deliver.stats import NO_LOSS
from batchwell_server.cli.terminal import count

_MUCH_PADDING = 0.10
_DRAWBACKS = {"concat": " (but it cuts examples at the ends of rows)"}


class Reason(NamedTuple):
    meaning: str = ""
    # The default suits the many kinds of record that on_error="skip" leaves out.
    remedy: str = 'Run with on_error="raise" to see the first, with its file and cause.'


REASONS = {
    "overlong": Reason("longer than max_length", 'Raise max_length, or pass overlong="truncate".'),
    "no_label": Reason(
        "nothing to train on",
        'If their prompts fill the row, raise max_length or pass overlong="truncate_left". '
        "Otherwise look for empty texts, or chats with no reply.",
    ),
    "empty": Reason("no tokens", "Check that columns names the right ones."),
    "last_step": Reason("in the short last step", 'Pass last_step="fill", or a smaller batch_size.'),
    "other_split": Reason("in the other split"),
    "not_sampled": Reason("left out by a fraction of epochs"),
    "unreadable": Reason("can't be parsed"),
    "wrong_shape": Reason("columns missing or of another type"),
    "not_text": Reason("an image or the like, where text is read"),
    "bad_image": Reason("an image is missing, unreadable or above a limit"),
    "image_markers": Reason("the markers in the text don't match the images"),
    "too_large": Reason("above a limit"),
    "bad_ids": Reason("ids outside the vocabulary, or labels that don't line up"),
    "sentinel": Reason("a sentinel token stands in the text"),
    "template_error": Reason("the chat template raises an error"),
    "vanished": Reason("the chat template leaves out a message"),
    "untraceable": Reason("the replies can't be told apart"),
    "needs_template": Reason("messages, with chat_template=False"),
    "no_messages": Reason("nothing before the reply"),
    "quoted_special": Reason("the chat template acts on a special token that is to be escaped"),
    "unknown_label": Reason("a label that is none of the task's"),
    "unequal_lengths": Reason("not as many tags as words"),
    "missing_negative": Reason("too few negatives", "Pass a smaller number as the option negatives."),
    "missing_text": Reason("an empty anchor or positive"),
    "repeated_text": Reason("a text that another row of the step has", "Pass a smaller batch_size."),
    "split": Reason("cut into several examples"),
    "undesirable": Reason("the label is false"),
    "zero_weight": Reason("the record's weight is 0"),
    "repeated_header": Reason("a row that repeats the header"),
}


def advise(
    report: Mapping[str, Any], counters: Mapping[str, int], firsts: Mapping[str, str]
) -> Iterator[str]:
    wanted = report["read"] - report["skipped"].get("other_split", 0)
    if not wanted:
        yield "No record was found. Check data, and split and validation_share if you pass them."
    lost = {
        (group, name): number
        for group in ("dropped", "skipped")
        for name, number in report[group].items()
        if name not in NO_LOSS
    }
    for (group, name), number in lost.items() if sum(lost.values()) > MUCH * wanted else ():
        meaning, remedy = REASONS.get(name, Reason())
        yield f"{group.title()}: {number:,} of {count(wanted, 'record')} ({meaning or name}). {remedy}"

    cut = report["cut"].get("tokens", 0)
    if cut > MUCH * (report["tokens"] + cut):
        yield f"{cut / (report['tokens'] + cut):.0%} of the tokens are cut off. Raise max_length."

    padding = {name: layout["padding_share"] for name, layout in report["layouts"].items()}
    own = padding[report["layout"]]
    if better := [name for name, share in padding.items() if share < own - _MUCH_PADDING]:
        choices = ", ".join(f"{name} {padding[name]:.1%}{_DRAWBACKS.get(name, '')}" for name in better)
        yield f"{own:.0%} of the slots are padding. Another layout leaves less: {choices}."

    yield from explain(counters, firsts)


def explain(counters: Mapping[str, int], firsts: Mapping[str, str]) -> Iterator[str]:
    """Describe the notes, and the unused fields that deserve a warning, each with its remedy."""
    for key, problem, remedy in (*find_notes(counters), *find_suspects(counters)):
        first = f" (first: {firsts[key]})" if key in firsts else ""
        yield f"{problem[0].upper()}{problem[1:]}{first}. {remedy}"


def meaning_of(group: str, name: str) -> str:
    if note := NOTES.get(f"{group}.{name}") if group == "noted" else None:
        return note.problem
    return "" if group == "unused" else REASONS.get(name, Reason()).meaning
