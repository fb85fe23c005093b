"""Which unused fields deserve a warning. A warning on every dataset would teach users to ignore it."""

import difflib
import re
from functools import lru_cache
from typing import Any, NamedTuple

from batchwell_server.sources.roles import COMMON_ROLES, NUMBER_ROLES


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A name that ends in one of these words is metadata, such as "image_id".
_METADATA_ENDS = _words(
    "id ids uid uuid idx index key name type count num len length size tokens hash source lang language "
    "score scores date time timestamp version model width height license category split format rating "
    "title"
)
# So is a name that begins with one of these, such as "num_images".
_METADATA_STARTS = _words("has n num number total")
_WEIGHTS = _words("weight weights loss mask masks masked train trainable training ignore skip")
_LABELS = _words("label labels kto_tag desirable is_desirable preferred is_preferred correct is_correct")
_REASONING = _words("reasoning thinking thought thoughts think rationale cot scratchpad")
# Words for media columns, by the placeholder that marks them in a text, as in "<image>".
_MEDIA_BY_MARK = {
    "image": _words("image images img imgs picture pictures photo photos"),
    "audio": _words("audio audios wav"),
    "video": _words("video videos"),
}
_MEDIA = frozenset[str]().union(*_MEDIA_BY_MARK.values())
_CONTENT = _words(
    "context contexts document documents doc docs passage passages input inputs instruction instructions "
    "history system evidence article background choices options attachment attachments"
)
_CONTENT_NAMES = _words(
    "prompt question query messages conversation conversations response completion content body tools "
    "functions tool_calls function_call chat_template_kwargs table schema"
)
# Inside a message, these keys also hold content.
_MESSAGE_CONTENT = _words("text value parts refusal arguments parameters tool_use tool_result role from")
# These can be derived from what is read, or don't affect the tokens.
_HARMLESS = _words("attention_mask special_tokens_mask parallel_tool_calls tool_call_id")
_SPELLINGS = (
    *(name for role in COMMON_ROLES.values() for name in role.names if name != "labels"),
    *("instruction", "question", "conversations", "content", "tool_calls", "function_call", "arguments"),
    *("reasoning_content", "weight", "chat_template_kwargs", "documents"),
)
# A field of these kinds needs no warning if it only repeats text that is read, or is a flag.
TEXT_KINDS = ("content", "reasoning", "misspelt")
_FLAGS = _words("true false yes no on off none 0 1")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


class RecordUse(NamedTuple):
    """How the task uses a file's records. That decides which unused fields matter."""

    # Whether the records are prompts or conversations, and not plain texts or ids.
    asks: bool = True
    # Whether there is a loss.
    trained: bool = True
    # Whether the records are token ids.
    ids: bool = False
    # Whether the user chose the text's column with `columns`.
    picked: bool = False
    # Whether the records have a chosen and a rejected answer.
    pairs: bool = False


@lru_cache(maxsize=4096)
def suspect_kind(path: str, record_use: RecordUse) -> str:
    """Classify an unused field by its name: one of the kinds that the client warns about, or "" for none.

    >>> paths = ("sampleWeight", "img_path", "mesages", "image_id", "url")
    >>> [suspect_kind(path, RecordUse()) for path in paths]
    ['weight', 'media', 'misspelt', '', '']
    """
    words = _words_of(path)
    name = "_".join(words)
    if record_use.ids and name in ("labels", "attention_mask", "position_ids", "seq_lengths"):
        return "weight"
    if record_use.pairs and path in NUMBER_ROLES:
        return "number"
    if not words or name in _HARMLESS or words[-1] in _METADATA_ENDS or words[0] in _METADATA_STARTS:
        return ""
    if _MEDIA.intersection(words):
        return "media"
    if _WEIGHTS.intersection(words):
        return "weight" if record_use.trained else ""
    if name in _LABELS:
        return "label" if record_use.asks else ""
    if _REASONING.intersection(words):
        return "reasoning" if record_use.trained and not record_use.picked else ""
    if _CONTENT.intersection(words) or name in _CONTENT_NAMES or ("." in path and name in _MESSAGE_CONTENT):
        return "" if record_use.picked or record_use.ids else "content"
    if name not in (*_SPELLINGS, "label") and difflib.get_close_matches(name, _SPELLINGS, 1, 0.85):
        return "misspelt"
    return ""


def is_flag(value: Any, kind: str) -> bool:
    """Whether a value only says if there is reasoning or media, as `"reasoning": "off"` does."""
    if kind not in ("reasoning", "media"):
        return type(value) is bool and kind in TEXT_KINDS
    return value in (0, 1) or (type(value) is str and len(value) < 6 and value.lower() in _FLAGS)


def marks_place_of(path: str, text: str) -> bool:
    """Whether the text has a placeholder for this field's media. An HTML element of that name is none.

    >>> [marks_place_of("video_file", text) for text in ("<video 1>", "<image>", "<video></video>")]
    [True, False, False]
    """
    words = _words_of(path)
    return any(
        re.search(rf"<{mark}[ _]?\d*>", text, re.IGNORECASE) and f"</{mark}>" not in text
        for mark, names in _MEDIA_BY_MARK.items()
        if not names.isdisjoint(words)
    )


def _words_of(path: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(path.rpartition(".")[2].replace("CoT", "Cot"))]
