"""Keeps a tokenizer's own settings from naming files elsewhere on the server.

`transformers` passes those settings to the tokenizer's class, which opens some of them as paths. A tokenizer
is loaded from an empty working folder, so only a path that is absolute or contains ".." can reach anything.
"""

import json
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import msgspec

from batchwell.errors import SpecError

# Settings that hold text, which may look like a path and is never opened.
_TEXTS = ("_token", "_tokens", "_tokens_decoder", "chat_template", "response_schema", "response_template")


def confine(name: str, find: Callable[[str], str | None]) -> dict[str, None]:
    """Refuse settings that point outside the folder, and return overrides that clear the harmless ones.

    `find` returns the path of one of the tokenizer's files, or None if there is no such file.
    """

    def read(file: str) -> Any:
        path = find(file)
        return json.loads(Path(path).read_bytes()) if path else {}

    def check(file: str, settings: dict[str, Any]) -> None:
        for key, value in settings.items():
            if not key.endswith(_TEXTS) and _leads_outside(value):
                raise SpecError(
                    f'The tokenizer "{name}" names a file outside its folder: "{key[:100]}" in {file}. '
                    "Remove that setting, and keep all of the tokenizer's files in its folder."
                )

    settings = read("tokenizer_config.json")
    settings.pop("name_or_path", None)
    # Many published tokenizers still hold the paths of the machine that saved them.
    stale = {key: None for key, value in settings.items() if key.endswith("_file") and _leads_outside(value)}
    check("tokenizer_config.json", settings | stale)
    check("special_tokens_map.json", read("special_tokens_map.json"))
    check("config.json", {"configuration_files": read("config.json").get("configuration_files")})
    for file in ("tokenizer.json", *settings.get("fast_tokenizer_files", ())):
        if path := find(file):
            check(file, _paths_in_model(Path(path).read_bytes()))
    return stale


def _paths_in_model(definition: bytes) -> dict[str, str]:
    """The vocabulary and merges of a `tokenizer.json`, if they are strings. Decoding lists would be slow."""
    parts = msgspec.json.decode(definition, type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(parts.get("model", b"{}"), type=dict[str, msgspec.Raw])
    values = {key: bytes(model.get(key, b"")) for key in ("vocab", "merges")}
    return {key: json.loads(value) for key, value in values.items() if value.startswith(b'"')}


def _leads_outside(value: object) -> bool:
    if isinstance(value, str):
        return value.startswith(("/", "~")) or "://" in value or ".." in PurePath(value).parts
    if isinstance(value, dict):
        return any(map(_leads_outside, value.values()))
    return isinstance(value, list) and any(map(_leads_outside, value))
