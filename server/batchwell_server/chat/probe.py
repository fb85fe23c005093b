"""Try a template on conversations with a unique word in every field: what it wants, and how it prints."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from itertools import product

from batchwell_server.chat.checks import Reply
from batchwell_server.chat.dialect import Dialect
from batchwell_server.chat.edges import Edges
from batchwell_server.chat.messages import Message, Rejected, Tools
from batchwell_server.chat.spans import common_start, gaps
from batchwell_server.chat.tracing import Trace
from batchwell_server.tokenizer.engine import any_of

# Takes messages, tools and whether to add the generation prompt.
Render = Callable[[list[Message], Tools, bool], Trace]

# The words of the assistant, and those of all others.
_WRITTEN = re.compile(r"Qwritten[a-z]+")
_READ = re.compile(r"Qread[a-z]+")

TALK: list[Message] = [
    {"role": "user", "content": "Qreadfirst"},
    {"role": "assistant", "content": "Qwrittenfirst"},
    {"role": "user", "content": "Qreadsecond"},
    {"role": "assistant", "content": "Qwrittensecond"},
]
_ARGUMENTS = {"city": "Qwrittenargument"}
_CALL = {"type": "function", "function": {"name": "look_up", "arguments": _ARGUMENTS}}
TOOL_TALK: list[Message] = [
    TALK[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Qreadresult"},
    TALK[3],
]
_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Qreadparameter"}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look_up", "description": "Qreadtool", "parameters": _PARAMETERS},
    }
]

# A tag or a word with the white space after it, or else one character.
_UNIT = re.compile(r"(?:<[^<>\s]*>|\[[^\[\]\s]*\]|\w+)\s*|.", re.DOTALL)


def find_dialect(render: Callable[[Dialect, list[Message], Tools, bool], Trace], tools: Tools) -> Dialect:
    """The first form in which the template prints every word, and no Python object."""
    faults = []
    for dialect in (Dialect(), Dialect(parts=True)):
        try:
            text = render(dialect, TALK[2:], tools, False).text
        except Rejected as fault:
            faults.append(fault)
            continue
        if all(message["content"] in text for message in TALK[2:]):
            break
    else:
        raise faults[0] if faults else Rejected("vanished", "the chat template leaves out its messages")

    for linked, json_arguments, empty in product((False, True), repeat=3):
        candidate = replace(dialect, linked=linked, json_arguments=json_arguments, empty_content=empty)
        try:
            text = render(candidate, TOOL_TALK[:3], TOOLS, False).text
        except Rejected:
            continue
        if _ARGUMENTS["city"] in text and repr(_ARGUMENTS) not in text:
            return candidate
    return replace(dialect, empty_content=True)


def find_edges(render: Render, added_tokens: Collection[str], eos: str, tagged: bool) -> Edges:
    control_token = re.compile(rf"\s*(?:{any_of(filter(str.strip, added_tokens)).pattern})")
    trace = render(TALK, None, False)
    if len(trace.turns) != 2 or not all(trace.turns):
        how = "have tags around each reply" if tagged else "print the replies one by one from a loop"
        raise Rejected("untraceable", f"the chat template doesn't {how}")
    turns = [trace.text[reply[0][0] : reply[-1][1]] for reply in trace.turns]
    # A prompt may close the reasoning that a reply fills. Only such a reply shows the bare header then.
    samples = [trace]
    with suppress(Rejected):
        samples.append(render([TALK[2], {**TALK[3], "reasoning_content": "Qwrittenthought"}], None, False))
    headers = _find_headers(_generation_prompt(render, TALK[:3], None), trace, samples)
    if headers is None:
        headers = () if tagged else _named_header(turns)

    closing, last_closing = (_WRITTEN.split(turn)[-1] for turn in turns)
    stop = _through_stop_token(closing, control_token, eos)
    last_stop = (
        stop if last_closing.startswith(stop) else _through_stop_token(last_closing, control_token, eos)
    )
    return Edges(
        headers=headers,
        headers_after_tool=_find_headers_after_tool(render, headers),
        tagged=tagged,
        closed=bool(closing.strip()),
        separator=closing.removeprefix(stop),
        last_separator=last_closing.removeprefix(last_stop),
        eos=eos,
        control_token=control_token,
    )


def check_words(text: str, replies: list[Reply]) -> None:
    """Reject a probe's spans unless each of its words is on the right side of their edges."""
    spans = [span for reply in replies for span in reply.spans]
    if any(_READ.search(text, *span) for span in spans):
        raise Rejected("untraceable", "the chat template prints other messages as a part of a reply")
    if any(_WRITTEN.search(text, *gap) for gap in gaps(spans, len(text))):
        raise Rejected("untraceable", "the chat template prints a reply outside its turn or its tags")


def _generation_prompt(render: Render, messages: list[Message], tools: Tools) -> str:
    """What follows the last turn. Some templates print it from within their loop, and some always."""
    plain, prompted = render(messages, tools, False), render(messages, tools, True)
    if prompted.text.startswith(plain.text) and prompted.end > len(plain.text):
        return prompted.text[len(plain.text) :]
    return prompted.text[prompted.end :]


def _find_headers(prompt: str, trace: Trace, samples: list[Trace]) -> tuple[str, ...] | None:
    """What the prompt supplies of the samples' turns. None if it doesn't lead to the trace's last reply."""
    text, start = trace.text, trace.turns[-1][0][0]
    lead = _WRITTEN.split(text[start:])[0]
    # The turn before may have printed some of the prompt, or all of it.
    printed = max(count for count in range(len(prompt) + 1) if text.endswith(prompt[:count], 0, start))
    if prompt and printed == len(prompt) and not lead.startswith(prompt):
        return ()
    turns = [sample.text[reply[0][0] :] for sample in samples for reply in sample.turns if reply]
    for rest in (prompt, prompt[printed:]):
        if shared := {_shared_start(rest, turn) for turn in turns} - {""}:
            return _longest_first(rest, min(shared, key=len))
    return None if lead.strip() else ()


def _find_headers_after_tool(render: Render, headers: tuple[str, ...]) -> tuple[str, ...]:
    try:
        prompt = _generation_prompt(render, TOOL_TALK[:3], TOOLS)
        trace = render(TOOL_TALK, TOOLS, False)
    except Rejected:
        return headers
    if not (trace.turns and trace.turns[-1]):
        return headers
    own = _find_headers(prompt, trace, [replace(trace, turns=trace.turns[-1:])])
    return _longest_first(*own or (), *headers)


def _longest_first(*headers: str) -> tuple[str, ...]:
    return tuple(sorted(dict.fromkeys(headers), key=len, reverse=True))


def _named_header(turns: list[str]) -> tuple[str, ...]:
    """For a template with no fitting generation prompt: all before the words, if it names the role."""
    header = common_start(*(_WRITTEN.split(turn)[0] for turn in turns))
    if "assistant" not in header.lower():
        raise Rejected(
            "untraceable", "the generation prompt of the chat template is not how its replies start"
        )
    return (header,)


def _shared_start(prompt: str, turn: str) -> str:
    """The start of both, in whole units.

    >>> _shared_start("<|bot|>\\n<think>\\n", "<|bot|>\\n<think></think>Hi")
    '<|bot|>\\n'
    """
    stops = [unit.end() for unit in _UNIT.finditer(prompt) if turn.startswith(prompt[: unit.end()])]
    return prompt[: max(stops, default=0)]


def _through_stop_token(closing: str, control_token: re.Pattern[str], eos: str) -> str:
    """The stop token is eos where the turn has one, else its last control token, else all that it prints."""
    if eos and eos in closing:
        return closing[: closing.index(eos) + len(eos)]
    stops = [token.end() for token in control_token.finditer(closing)]
    return closing[: stops[-1]] if stops else closing.rstrip()
