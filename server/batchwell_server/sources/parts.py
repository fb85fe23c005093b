"""A message's content that is given as a list of parts."""

from typing import Any, NamedTuple

from batchwell_server.sources.faults import Fault, kind_of, quoted

IMAGE_KEYS = ("image", "images", "image_url", "image_path")
MEDIA_KEYS = (*IMAGE_KEYS, "audio", "audios", "video", "videos")
# The names that reasoning goes by, the standard one first.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text")
_TEXT_KEYS = ("text", "value", "content")


class Part(NamedTuple):
    text: str
    is_reasoning: bool = False
    # The key that held its text.
    key: str = ""


def is_part(part: Any) -> bool:
    """Whether an item of a tool's result is a part, and not the tool's own data."""
    return isinstance(part, dict) and part.get("type") in (*_TEXT_PARTS, *MEDIA_KEYS)


def read_part(part: Any, role: str) -> Part:
    if isinstance(part, str):
        return Part(part)
    if not isinstance(part, dict):
        raise Fault(f"has content that is {kind_of(part)}, not text")
    kind = part.get("type") or next((key for key in MEDIA_KEYS if part.get(key)), "text")
    is_reasoning = role == "assistant" and kind in _REASONING_PARTS
    if kind not in _TEXT_PARTS and not is_reasoning:
        raise not_text(kind)
    for key in (*REASONING_FIELDS, *_TEXT_KEYS) if is_reasoning else _TEXT_KEYS:
        if isinstance(text := part.get(key), str):
            return Part(text, is_reasoning, key)
        if text is not None:
            break
    raise Fault(f'has a part with no "text" (its keys: {quoted(part)})')


def not_text(kind: Any) -> Fault:
    cause = f"holds a part of type {quoted([str(kind)])}, and only text can be read"
    remedy = " (with processor=True, sft and preference read the images in a message's content)"
    return Fault(cause + remedy * ("image" in str(kind)), "not_text")
