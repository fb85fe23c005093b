"""What runs in the loader process: describe a tokenizer, or find the description that an earlier run made.

Importing `transformers` and loading a tokenizer take most of a server's start. So descriptions are kept on
this machine, beside the hub's downloads. One is used only while all that it was made from is unchanged: the
tokenizer's files, the installed packages, and the code that ran. Any fault with these files is a miss.
"""

import importlib.util
import os
import pickle
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from batchwell_server.core.digests import digest
from batchwell_server.store.folder import FolderBackend
from batchwell_server.store.framing import unwrap, wrap
from batchwell_server.tokenizer.bundle import Locator
from batchwell_server.tokenizer.hub import Location
from batchwell_server.tokenizer.loading import Description, describe
from batchwell_server.tokenizer.reference import import_transformers, locate
from batchwell_server.tokenizer.vocabulary import Vocabulary

_CACHE_BYTES = 256 << 20
# Their code may be edited in place, which changes no version number.
_WATCHED_PACKAGES = ("batchwell_server", "tokenizers", "transformers")
_EXTRA_TEMPLATES = "additional_chat_templates/"
_STARTED_NS = time.time_ns()

# A file's path, size, and times of modification and of change.
FileVersion = tuple[str, int, int, int]


@dataclass(frozen=True)
class _KeptDescription:
    # The modules of the watched packages that had been imported when it was made.
    code: list[FileVersion]
    description: Description


def preload() -> None:
    """Import what the first call is likely to need, while the rest of the server starts."""
    from huggingface_hub import HfApi  # noqa: F401

    if not _open_cache().touch(digest(_installation())):
        import_transformers()


def load_pickled(locator: Locator) -> tuple[Vocabulary, bytes]:
    """The vocabulary, and the pickled `Candidates` for a process that only passes them on."""
    # A tokenizer's own code could depend on anything.
    description = describe(locator) if locator.trust_remote_code else _describe_once(locator)
    return description.vocabulary, pickle.dumps(description.candidates(locator), pickle.HIGHEST_PROTOCOL)


def file_versions(folder: Path) -> list[FileVersion]:
    """Of the files that a tokenizer in this folder may be loaded from."""
    files = [path for pattern in ("*", f"{_EXTRA_TEMPLATES}*") for path in folder.glob(pattern)]
    return _versions(str(path) for path in sorted(files) if path.is_file())


def _describe_once(locator: Locator) -> Description:
    location, cache = locate(locator), _open_cache()
    key = _key(locator, location)
    with suppress(OSError, msgspec.DecodeError):
        entry = msgspec.msgpack.decode(unwrap(key, cache.read(key)) or b"", type=_KeptDescription)
        if entry.code == _versions(path for path, *_ in entry.code):
            return entry.description

    description = describe(locator, location)
    # Loading downloads a hub's files, so they get a new key. A folder's must not have changed meanwhile.
    key_now = _key(locator, location)
    if (key_now == key or not locator.folder) and _has_all_templates(location):
        with suppress(OSError):
            code = _versions(_imported_files())
            # After an upgrade under a running server, the files are not the code that ran.
            if all(changed < _STARTED_NS for *_, changed in code):
                cache.write(
                    key_now, wrap(key_now, msgspec.msgpack.encode(_KeptDescription(code, description)))
                )
                cache.write(digest(_installation()), b"")  # For `preload`.
    return description


def _open_cache() -> FolderBackend:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    # Several users may share one HF_HOME.
    folder = os.path.abspath(os.path.join(HF_ASSETS_CACHE, f"batchwell-{os.getuid()}"))
    return FolderBackend(folder, _CACHE_BYTES, private=True)


def _key(locator: Locator, location: Location) -> str:
    # Without the hub, `transformers` makes do with the files that happen to be downloaded.
    is_offline = location.options.get("local_files_only", False)
    files = (str(location.folder), file_versions(location.folder))
    return digest(locator.name, locator.added_tokens, is_offline, files, _installation())


def _installation() -> list[object]:
    """Every package counts, since optional ones change how `transformers` loads some tokenizers."""
    packages = [str(path) for folder in sys.path for path in Path(folder).glob("*.dist-info")]
    origins = [spec and spec.origin for spec in map(importlib.util.find_spec, _WATCHED_PACKAGES)]
    return [sys.version, origins, sorted(set(packages))]


def _has_all_templates(location: Location) -> bool:
    """`transformers` goes on without the further chat templates if the hub fails to list them."""
    templates = (name for name in location.listed_files if name.startswith(_EXTRA_TEMPLATES))
    return all((location.folder / name).is_file() for name in templates if name.endswith(".jinja"))


def _imported_files() -> list[str]:
    modules = (one for name, one in list(sys.modules.items()) if name.partition(".")[0] in _WATCHED_PACKAGES)
    return sorted({file for module in modules if (file := vars(module).get("__file__"))})


def _versions(paths: Iterable[str]) -> list[FileVersion]:
    statuses = ((path, os.stat(path)) for path in paths)
    return [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]
