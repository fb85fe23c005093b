"""Trim a printed turn to what the model has to write: from after its header through its stop token."""

import re
from dataclasses import dataclass
from functools import cached_property

from batchwell_server.chat.messages import Rejected
from batchwell_server.chat.placeholders import constants_of
from batchwell_server.chat.spans import Span, without
from batchwell_server.chat.tracing import Trace

_LONGEST_STOP = 256


@dataclass(frozen=True, kw_only=True)
class Edges:
    """How a template starts and ends a reply, as the probe found it."""

    # The starts of a turn that the generation prompt supplies, longest first: with and without any text that
    # it prefills for the model, such as "<think>\n". Empty if the previous turn prints the header.
    headers: tuple[str, ...]
    headers_after_tool: tuple[str, ...]
    # Whether the first release found different headers, and so may have kept different examples after a cut.
    is_corrected: bool
    # Whether `{% generation %}` tags mark the replies. If so, only a header is trimmed from them.
    tagged: bool
    # Whether a turn prints its own stop token. If not, the control token after it ends it.
    closed: bool
    # What a turn prints after its content, up to and including its stop token. `stop` is for the middle of a
    # conversation, and `last_stop` for its last turn.
    stop: str
    last_stop: str
    # What follows the stop token, in the last turn and in others.
    last_separator: str
    separator: str
    eos: str
    # Matches any white space, and then a token that was added to the vocabulary.
    control_token: re.Pattern[str]

    def trim(self, trace: Trace, ranges: list[Span], previous_role: str) -> list[Span]:
        """Return the spans of the turn that printed `ranges`. `previous_role` is "" for the first turn."""
        if not ranges:
            return []
        text = trace.text
        start, stop = ranges[0]
        start = self._skip_header(text, start, stop, previous_role)
        if self.tagged:
            return [(start, stop), *ranges[1:]] if start < stop else ranges[1:]
        spans = []
        for next_start, next_stop in ranges[1:]:
            # The model asks for a tool's result by writing the token that opens it, so include that token.
            spans.append((start, self._through_control_token(text, stop, next_start)))
            start, stop = next_start, next_stop
        stop = self._find_stop(text, start, stop, last=stop >= trace.end)
        return [*spans, (start, stop)] if start < stop else spans

    def split_after_eos(self, text: str, spans: list[Span]) -> list[Span]:
        """Remove from the spans the header of any second turn that follows an eos inside a reply.

        Some templates print a reply's tool calls and its content as two turns, even if the content is empty.
        An empty second turn is removed whole.
        """
        if self.tagged or not (self.eos and self.headers):
            return spans
        if not any(self.eos in text[start : stop - 1] for start, stop in spans):
            return spans
        return without(
            spans, [found.span() for span in spans for found in self._second_turn.finditer(text, *span)]
        )

    @cached_property
    def _second_turn(self) -> re.Pattern[str]:
        eos, headers = re.escape(self.eos), "|".join(map(re.escape, self.headers))
        return re.compile(rf"(?<={eos})\s*(?:{headers})(?:\s*{eos})?")

    def stops(self, trace: Trace, end: int, is_last: bool) -> bool:
        """Whether the reply that ends at `end` has a stop token. `is_last` says if it is the last message."""
        if self.last_stop and trace.text.endswith(self.last_stop, 0, end):
            return True
        words = trace.text[max(end - _LONGEST_STOP, 0) : end].rstrip()
        if self.eos and words.endswith(self.eos):
            return True
        if is_last and not self.last_stop:
            # Only what the template prints after its loop can end it.
            return bool(trace.text[trace.end : end].strip())
        if any(stop and words.endswith(stop) for stop in (self.stop, self.last_stop)):
            return True
        return any(token.end() == len(words) for token in self.control_token.finditer(words))

    def decisive_ends(self, trace: Trace) -> tuple[set[str], set[str]] | None:
        """The first and the last characters with which a real text could change the spans of a plan.

        `trim` matches strings at the edges of a turn, so a match can reach into a text only through the
        text's first or last character. Returns None if `trim` would look further: for a control token, or
        past a text for a header.
        """
        for ranges in () if self.tagged else trace.turns:
            lead = constants_of(trace.text[slice(*ranges[0])])[0]
            if len(ranges) > 1 or not self.closed or (self.headers and self.headers[-1] not in lead):
                return None
        sought = (*self.headers, *self.headers_after_tool, self.separator, self.last_separator, self.eos)
        splits = {(one[:at], one[at], one[at + 1 :]) for one in sought for at in range(len(one))}
        constants = constants_of(trace.text)
        return (
            {char for head, char, _ in splits if any(one.endswith(head) for one in constants[:-1])},
            {char for _, char, tail in splits if any(one.startswith(tail) for one in constants[1:])},
        )

    def _skip_header(self, text: str, start: int, stop: int, previous_role: str) -> int:
        headers = self.headers_after_tool if previous_role == "tool" else self.headers
        for header in headers:
            if text.startswith(header, start, stop):
                return start + len(header)
        # The turn may continue an earlier one, or the previous turn may have printed its header.
        if self.tagged or previous_role in ("assistant", "tool") or (previous_role and not headers):
            return start
        # A first turn may print more, such as a default system prompt.
        found = text.find(headers[-1], start, stop) if headers else -1
        if found < 0:
            which = "a reply" if previous_role else "the reply that it starts with"
            raise Rejected("untraceable", f"the chat template prints {which} without a generation prompt")
        return self._skip_header(text, found, stop, previous_role)

    def _find_stop(self, text: str, start: int, printed: int, last: bool) -> int:
        if self.closed:
            separator = self.last_separator if last else self.separator
            stop = start + len(text[start:printed].removesuffix(separator).rstrip())
            if last and not self.last_stop and text[stop:].lstrip().startswith(self.stop):
                stop = text.index(self.stop, stop) + len(self.stop)  # It is printed after the loop.
        else:
            stop = self._through_control_token(text, printed, len(text))
        if last and self.eos and text[stop:].strip() == self.eos and not text.endswith(self.eos, start, stop):
            # The template ends a finished conversation with eos, and the model may stop on nothing else.
            return len(text.rstrip())
        return stop

    def _through_control_token(self, text: str, start: int, stop: int) -> int:
        token = self.control_token.match(text, start, stop)
        return token.end() if token else start
