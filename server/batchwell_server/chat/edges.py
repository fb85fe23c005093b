"""From what a turn printed to what the model would have to write: less its header, up to its stop token."""

import re
from dataclasses import dataclass
from itertools import pairwise

from batchwell_server.chat.messages import Rejected, Span
from batchwell_server.chat.tracing import Trace


@dataclass(frozen=True, kw_only=True)
class Edges:
    """How a template starts and ends a reply, as the probe found it."""

    # What the generation prompt supplies of a turn, longest first: with and without what it fills in for
    # the model, such as "<think>\n". Empty where the header is printed by the turn before.
    headers: tuple[str, ...]
    headers_after_tool: tuple[str, ...]
    # Whether a turn prints its own stop token. If not, the control token after it ends it.
    closed: bool
    # What follows the stop token.
    separator: str
    eos: str
    # Matches any white space, and then a token that was added to the vocabulary.
    control_token: re.Pattern[str]

    def trim(self, trace: Trace, ranges: list[Span], previous_role: str) -> list[Span]:
        """The spans of the turn that printed these ranges."""
        text = trace.text
        start = self._skip_header(text, *ranges[0], previous_role)
        spans = []
        for (_, stop), (next_start, _) in pairwise(ranges):
            # The token that opens a tool's result is how the model asks for it.
            spans.append((start, self._through_control_token(text, stop, next_start)))
            start = next_start
        last_stop = ranges[-1][1]
        if not self.closed:
            stop = self._through_control_token(text, last_stop, len(text))
        else:
            stop = start + len(text[start:last_stop].removesuffix(self.separator).rstrip())
        if last_stop >= trace.end and self.eos and text[last_stop:].strip() == self.eos:
            # The template ends a finished conversation with eos, and the model may stop on nothing else.
            stop = stop if text.endswith(self.eos, start, stop) else len(text.rstrip())
        if start < stop:
            spans.append((start, stop))
        return spans

    def _skip_header(self, text: str, start: int, stop: int, previous_role: str) -> int:
        headers = self.headers_after_tool if previous_role == "tool" else self.headers
        for header in headers:
            if text.startswith(header, start, stop):
                return start + len(header)
        if not headers or previous_role in ("assistant", "tool"):
            return start  # The assistant goes on with the turn that it has.
        # A first turn may print more, such as a default system prompt.
        found = text.find(headers[-1], start, stop)
        if found < 0:
            raise Rejected("untraceable", f"the chat template starts a reply without {headers[-1]!r}")
        return self._skip_header(text, found, stop, previous_role)

    def _through_control_token(self, text: str, start: int, stop: int) -> int:
        token = self.control_token.match(text, start, stop)
        return token.end() if token else start
