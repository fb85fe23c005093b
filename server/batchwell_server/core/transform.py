"""A source's transform: as a spec names it, and with the code that the server has under that name."""

from dataclasses import dataclass
from typing import NamedTuple


class ModuleText(NamedTuple):
    # Dotted, as it is imported.
    name: str
    path: str
    text: str
    is_package: bool = False


@dataclass(frozen=True, kw_only=True)
class Transform:
    name: str
    # The function's keyword arguments, as a JSON object.
    options: str = "{}"
    # The rest is empty until the server has looked the name up.
    # The function's name in the first of the modules. The others are those of its own that it may import.
    function: str = ""
    # Workers run these texts and never the files, so the tokens are those of the code in their cache key.
    modules: tuple[ModuleText, ...] = ()
    # A digest of only the code that the function reaches, for the fingerprint.
    version: str = ""
