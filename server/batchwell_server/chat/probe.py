"""Learn which format a template expects and how it prints, from conversations with unique words."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import product

from batchwell_server.chat.checks import Reply
from batchwell_server.chat.dialect import Dialect
from batchwell_server.chat.edges import Edges
from batchwell_server.chat.messages import Message, Rejected, Tools
from batchwell_server.chat.spans import common_start, gaps
from batchwell_server.chat.tracing import Trace

# Takes messages, tools and whether to add the generation prompt.
Render = Callable[[list[Message], Tools, bool], Trace]
RenderIn = Callable[[Dialect, list[Message], Tools, bool], Trace]

# In the test conversations, the assistant's words start with "Qwritten", and all others with "Qread".
_WRITTEN = re.compile(r"Qwritten[a-z]+")
_READ = re.compile(r"Qread[a-z]+")

TALK: list[Message] = [
    {"role": "user", "content": "Qreadfirst"},
    {"role": "assistant", "content": "Qwrittenfirst"},
    {"role": "user", "content": "Qreadsecond"},
    {"role": "assistant", "content": "Qwrittensecond"},
]
THOUGHT = "Qwrittenthought"
REASONED_TALK: list[Message] = [TALK[2], {**TALK[3], "reasoning_content": THOUGHT}]
_ARGUMENTS = {"city": "Qwrittenargument"}
TOOL_NAME = "look_up"
_CALL = {"type": "function", "function": {"name": TOOL_NAME, "arguments": _ARGUMENTS}}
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
        "function": {"name": TOOL_NAME, "description": "Qreadtool", "parameters": _PARAMETERS},
    }
]

# A tag or a word with the white space after it, or else one character.
_UNIT = re.compile(r"(?:<[^<>\s]*>|\[[^\[\]\s]*\]|\w+)\s*|.", re.DOTALL)


def find_dialect(render: RenderIn, tools: Tools) -> Dialect:
    """Return the first dialect in which the template prints every word, and no repr of a Python object."""
    dialect = _find_dialect_of_calls(render, tools)
    for candidate in (dialect, replace(dialect, reasoning_part=True)):
        with suppress(Rejected):
            text = render(candidate, REASONED_TALK, tools, False).text
            if THOUGHT in text and TALK[3]["content"] in text and not re.search(f"['\"]{THOUGHT}", text):
                return candidate
    return dialect


def _find_dialect_of_calls(render: RenderIn, tools: Tools) -> Dialect:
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


def find_ending(render: Render, control_token: re.Pattern[str], eos: str) -> str | None:
    """Return the text that ends the last reply, through its stop token, or None if the reply is not printed.

    This also works for a template whose spans can't be found.
    """
    trace = render(TALK[2:], None, False)
    words, found, after = trace.text.rpartition(TALK[3]["content"])
    in_turn = after[: max(trace.end - len(words + found), 0)]
    if in_turn.strip():
        return _through_stop_token(in_turn, control_token, eos).strip()
    # What follows may be the next turn's header, which doesn't end the reply, or the template's own text.
    prompt = _generation_prompt(render, TALK[2:3], None).strip()
    return ("" if after.strip() == prompt else after.strip()) if found else None


def find_edges(render: Render, control_token: re.Pattern[str], eos: str, tagged: bool) -> Edges:
    trace = render(TALK, None, False)
    if len(trace.turns) != 2 or not all(trace.turns):
        how = "have tags around each reply" if tagged else "print the replies one by one from a loop"
        raise Rejected("untraceable", f"the chat template doesn't {how}")
    turns = [trace.text[reply[0][0] : reply[-1][1]] for reply in trace.turns]
    # The generation prompt may close a reasoning block that a reply would fill. In that case only a reply
    # with reasoning shows the header by itself.
    samples = [trace]
    with suppress(Rejected):
        samples.append(render(REASONED_TALK, None, False))
    prompt = _generation_prompt(render, TALK[:3], None)
    headers = _find_headers(prompt, trace, samples)
    is_corrected = headers != _find_headers(prompt, trace, samples, look_further=False)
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
        is_corrected=is_corrected,
        tagged=tagged,
        closed=bool(closing.strip()),
        stop=stop.strip(),
        last_stop=last_stop.strip(),
        separator=closing.removeprefix(stop),
        last_separator=last_closing.removeprefix(last_stop),
        eos=eos,
        control_token=control_token,
    )


def check_words(text: str, replies: list[Reply]) -> None:
    """Reject a test conversation unless the assistant's words are in the spans, and all others outside."""
    spans = [span for reply in replies for span in reply.spans]
    if any(_READ.search(text, *span) for span in spans):
        raise Rejected("untraceable", "the chat template prints other messages as a part of a reply")
    if any(_WRITTEN.search(text, *gap) for gap in gaps(spans, len(text))):
        raise Rejected("untraceable", "the chat template prints a reply outside its turn or its tags")


def _generation_prompt(render: Render, messages: list[Message], tools: Tools) -> str:
    """Return the text after the last turn. Some templates print it inside their loop, and some always do."""
    plain, prompted = render(messages, tools, False), render(messages, tools, True)
    if prompted.text.startswith(plain.text) and prompted.end > len(plain.text):
        return prompted.text[len(plain.text) :]
    return prompted.text[prompted.end :]


def _find_headers(
    prompt: str, trace: Trace, samples: list[Trace], look_further: bool = True
) -> tuple[str, ...] | None:
    """Return the headers: the starts of the samples' turns that the generation prompt supplies.

    Returns None if the prompt doesn't lead to the last reply of `trace`.
    """
    text, start = trace.text, trace.turns[-1][0][0]
    lead = _WRITTEN.split(text[start:])[0]
    # The turn before may have printed some of the prompt, or all of it.
    printed = max(count for count in range(len(prompt) + 1) if text.endswith(prompt[:count], 0, start))
    if prompt and printed == len(prompt) and not lead.startswith(prompt):
        return ()
    turns = [sample.text[reply[0][0] :] for sample in samples for reply in sample.turns if reply]

    def bare_header(rest: str) -> str:
        return min({_shared_start(rest, turn) for turn in turns} - {""}, key=len, default="")

    rest = prompt if bare_header(prompt) else prompt[printed:]
    # A template may print more after its last message, such as documents or an instruction, and that may
    # start as a header does. The header is then the end of the prompt that fits the turns best.
    for end in (prompt[unit.start() :] for unit in _UNIT.finditer(prompt) if unit.start() and look_further):
        known, header = bare_header(rest), bare_header(end)
        if header.strip() and len(header) > len(known) and (known or header == end):
            rest = end
    if not (header := bare_header(rest)):
        return None if lead.strip() else ()
    # A prompt and a turn may spell empty reasoning differently: "<think></think>" and "</think>".
    filled = _UNIT.findall(rest[len(header) :])
    closes = filled and filled[-1].startswith("</") and lead.startswith(header) and lead.endswith(filled[-1])
    return _longest_first(rest, header, *([lead] if closes and look_further else []))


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
    """Return all text before a reply's content as the header, provided that it names the assistant.

    This is the fallback for a template whose generation prompt doesn't match its replies.
    """
    header = common_start(*(_WRITTEN.split(turn)[0] for turn in turns))
    if "assistant" not in header.lower():
        raise Rejected(
            "untraceable", "the generation prompt of the chat template is not how its replies start"
        )
    return (header,)


def _shared_start(prompt: str, turn: str) -> str:
    """Return the common prefix of both, in whole `_UNIT`s.

    >>> _shared_start("<|bot|>\\n<think>\\n", "<|bot|>\\n<think></think>Hi")
    '<|bot|>\\n'
    """
    stops = [unit.end() for unit in _UNIT.finditer(prompt) if turn.startswith(prompt[: unit.end()])]
    return prompt[: max(stops, default=0)]


def _through_stop_token(closing: str, control_token: re.Pattern[str], eos: str) -> str:
    """Return `closing` up to and including its stop token.

    That is eos if it has one, or else its last control token. With neither, all of `closing` is kept except
    trailing white space.
    """
    if eos and eos in closing:
        return closing[: closing.index(eos) + len(eos)]
    stops = [token.end() for token in control_token.finditer(closing)]
    return closing[: stops[-1]] if stops else closing.rstrip()
