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
    # The function's name in `modules[0]`. The other modules are the user's own, which it may import.
    function: str = ""
    # Workers run these texts and never read the files, so the code that runs is the code in the cache key.
    modules: tuple[ModuleText, ...] = ()
    # A digest of only the code that the function reaches, for the fingerprint.
    version: str = ""
