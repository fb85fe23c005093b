"""Which unused fields deserve a warning. A warning on every dataset would teach users to ignore it."""

import difflib
import re
from functools import lru_cache
from typing import Any, NamedTuple

from batchwell_server.sources.roles import COMMON_ROLES, NUMBER_ROLES


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A name that ends in one of these tells about a thing, and doesn't hold it.
_ABOUT = _words(
    "id ids uid uuid idx index key name type count num len length size tokens hash source lang language "
    "score scores date time timestamp version model width height license category split format rating "
    "title"
)
# So does one that begins with one of these.
_ABOUT_STARTS = _words("has n num number total")
_WEIGHTS = _words("weight weights loss mask masks masked train trainable training ignore skip")
_LABELS = _words("label labels kto_tag desirable is_desirable preferred is_preferred correct is_correct")
_REASONING = _words("reasoning thinking thought thoughts think rationale cot scratchpad")
# By the word with which a text marks their place, as in "<image>".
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
# Inside a message, these hold words too.
_MESSAGE_CONTENT = _words("text value parts refusal arguments parameters tool_use tool_result role from")
# They follow from the ids.
_HARMLESS = _words("attention_mask special_tokens_mask parallel_tool_calls tool_call_id")
_SPELLINGS = (
    *(name for role in COMMON_ROLES.values() for name in role.names if name != "labels"),
    *("instruction", "question", "conversations", "content", "tool_calls", "function_call", "arguments"),
    *("reasoning_content", "weight", "chat_template_kwargs", "documents"),
)
# Such a field loses nothing if it only repeats words that are read, or is a flag.
WORDY_KINDS = ("content", "reasoning", "misspelt")
_FLAGS = _words("true false yes no on off none 0 1")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


class Setting(NamedTuple):
    """What is made of a file's records, which decides what would be missed."""

    # Whether they ask something, and are not plain texts or ids.
    asks: bool = True
    # Whether there is a loss.
    trained: bool = True
    # Whether they are token ids.
    ids: bool = False
    # Whether the user picked the one column of a plain text.
    picked: bool = False
    # Whether they are a chosen and a rejected answer.
    pairs: bool = False


@lru_cache(maxsize=4096)
def suspicion(path: str, setting: Setting) -> str:
    """What a field looks like, by its name: one of the kinds that the client has a remedy for, or "".

    >>> [suspicion(path, Setting()) for path in ("sampleWeight", "img_path", "mesages", "image_id", "url")]
    ['weight', 'media', 'misspelt', '', '']
    """
    words = _words_of(path)
    name = "_".join(words)
    if setting.ids and name in ("labels", "attention_mask", "position_ids", "seq_lengths"):
        return "weight"
    if setting.pairs and path in NUMBER_ROLES:
        return "number"
    if not words or name in _HARMLESS or words[-1] in _ABOUT or words[0] in _ABOUT_STARTS:
        return ""
    if _MEDIA.intersection(words):
        return "media"
    if _WEIGHTS.intersection(words):
        return "weight" if setting.trained else ""
    if name in _LABELS:
        return "label" if setting.asks else ""
    if _REASONING.intersection(words):
        return "reasoning" if setting.trained and not setting.picked else ""
    if _CONTENT.intersection(words) or name in _CONTENT_NAMES or ("." in path and name in _MESSAGE_CONTENT):
        return "" if setting.picked or setting.ids else "content"
    if name not in (*_SPELLINGS, "label") and difflib.get_close_matches(name, _SPELLINGS, 1, 0.85):
        return "misspelt"
    return ""


def is_flag(value: Any, kind: str) -> bool:
    """Whether a value only says if there is such a thing, as `"reasoning": "off"` does."""
    if kind not in ("reasoning", "media"):
        return type(value) is bool and kind in WORDY_KINDS
    return value in (0, 1) or (type(value) is str and len(value) < 6 and value.lower() in _FLAGS)


def marks_place_of(path: str, text: str) -> bool:
    """Whether the text has a mark for the media in this field, and not only HTML's element of that name.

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
