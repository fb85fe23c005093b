"""The code that runs in the loader process. It describes a tokenizer, or finds a saved description of it.

Importing `transformers` and loading a tokenizer take most of a server's start-up time. So descriptions are
kept on this machine, beside the hub's downloads. A description is used only while everything that it was made
from is unchanged: the tokenizer's files, the installed packages, and the code that ran. Any problem with the
saved files counts as a miss.
"""

import glob
import importlib.util
import os
import pickle
import stat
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
from batchwell_server.tokenizer.hub import EXTRA_TEMPLATES, Location
from batchwell_server.tokenizer.loading import Description, describe
from batchwell_server.tokenizer.reference import import_transformers, locate
from batchwell_server.tokenizer.vocabulary import Vocabulary

_CACHE_BYTES = 256 << 20
# Their code may be edited in place, which changes no version number.
_WATCHED_PACKAGES = ("batchwell_server", "tokenizers", "transformers")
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

    with suppress(OSError):
        if _open_cache().touch(digest(_installation())):
            return
    import_transformers()


def load_pickled(locator: Locator) -> tuple[Vocabulary, bytes]:
    """The vocabulary, and the pickled `Candidates` for a process that only passes them on."""
    # A tokenizer's own code could depend on anything.
    description = describe(locator) if locator.trust_remote_code else _describe_once(locator)
    return description.vocabulary, pickle.dumps(description.candidates(locator), pickle.HIGHEST_PROTOCOL)


def file_versions(folder: Path) -> list[FileVersion]:
    """Return the version of each file that a tokenizer in this folder may be loaded from."""
    files = [path for pattern in ("*", f"{EXTRA_TEMPLATES}*") for path in folder.glob(pattern)]
    return _versions(str(path) for path in sorted(files) if path.is_file())


def _describe_once(locator: Locator) -> Description:
    location = locate(locator)
    key = _key(locator, location)
    with suppress(OSError, msgspec.DecodeError):
        entry = msgspec.msgpack.decode(unwrap(key, _open_cache().read(key)) or b"", type=_KeptDescription)
        if entry.code == _versions(path for path, *_ in entry.code):
            return entry.description

    description = describe(locator, location)
    # Loading may download more files, so the key is computed again. If nothing could be downloaded, a
    # different key means that a file changed during loading, and the description is not saved.
    key_now = _key(locator, location)
    if key_now == key or not (locator.folder or location.is_offline):
        with suppress(OSError):
            code = _versions(_imported_files())
            # After an upgrade under a running server, the files are not the code that ran.
            if all(changed < _STARTED_NS for *_, changed in code):
                cache = _open_cache()
                cache.write(
                    key_now, wrap(key_now, msgspec.msgpack.encode(_KeptDescription(code, description)))
                )
                cache.write(digest(_installation()), b"")  # For `preload`.
    return description


def _open_cache() -> FolderBackend:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    # Several users may share one HF_HOME. So this folder is private, and those above it are not.
    folder = Path(HF_ASSETS_CACHE, f"batchwell-{os.getuid()}").absolute()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"Another user may have written to {folder}.")
    return FolderBackend(str(folder), _CACHE_BYTES, private=True)


def _key(locator: Locator, location: Location) -> str:
    # Without the hub, `transformers` makes do with the files that happen to be downloaded.
    files = (str(location.folder), file_versions(location.folder))
    return digest(locator.name, locator.added_tokens, location.is_offline, files, _installation())


def _installation() -> list[object]:
    """Every package counts, since optional ones change how `transformers` loads some tokenizers."""
    # Unlike `Path.glob`, this passes over a folder that the user may not enter, as `import` does.
    patterns = (os.path.join(glob.escape(folder), "*.*-info") for folder in sys.path)
    packages = [path for pattern in patterns for path in glob.glob(pattern)]
    origins = [spec and spec.origin for spec in map(importlib.util.find_spec, _WATCHED_PACKAGES)]
    return [sys.version, origins, sorted(set(packages))]


def _imported_files() -> list[str]:
    modules = (one for name, one in list(sys.modules.items()) if name.partition(".")[0] in _WATCHED_PACKAGES)
    return sorted({file for module in modules if (file := vars(module).get("__file__"))})


def _versions(paths: Iterable[str]) -> list[FileVersion]:
    statuses = ((path, os.stat(path)) for path in paths)
    return [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses]
