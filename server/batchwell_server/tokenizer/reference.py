"""The `transformers` tokenizer, whose ids every engine must give. Only this module imports that library."""

import contextlib
import hashlib
import inspect
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from batchwell.errors import BatchwellError, SpecError, UnavailableError
from batchwell_server.core.digests import digest
from batchwell_server.tokenizer.bundle import Locator
from batchwell_server.tokenizer.confinement import confine
from batchwell_server.tokenizer.hub import (
    SETTINGS_FILES,
    Location,
    download_optional_files,
    hub_error,
    pin_commit,
)


@dataclass(frozen=True)
class Reference:
    tokenizer: Any
    # From its model's config.json, or "" if it comes without one.
    model_type: str
    # A digest of the tokenizer's files and code.
    files_digest: str

    def encode(self, text: str, **options: bool) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)
        return ids


def import_transformers() -> None:
    """Import `transformers` without torch, in a third of the time. Only for a process that runs no model.

    A tokenizer's own code can still import torch afterwards.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from transformers import AutoTokenizer  # noqa: F401
    finally:
        del sys.modules["torch"]


def locate(locator: Locator) -> Location:
    if locator.folder:
        return Location(str(locator.folder.absolute()), {}, locator.folder.absolute())
    try:
        location = pin_commit(locator.name)
        download_optional_files(location)
        return location
    except BatchwellError:
        raise
    except Exception as error:
        raise _explain(locator, error) from error


def open_reference(locator: Locator, location: Location | None = None) -> Reference:
    """Load the tokenizer. This briefly changes the working folder, so no other thread should depend on it."""
    import_transformers()
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    location = location or locate(locator)
    try:
        options = location.options
        find = partial(cached_file, location.path, _raise_exceptions_for_missing_entries=False, **options)
        # `transformers` prefers a local path to a hub name. In an empty folder there is none.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
            tokenizer = AutoTokenizer.from_pretrained(
                location.path,
                trust_remote_code=locator.trust_remote_code,
                **options,
                **confine(locator.name, find),
            )
            # Whatever it has read is on this machine by now.
            find = partial(find, local_files_only=True)
            config, files_digest = find("config.json"), _digest_files(tokenizer, find)
        _check_templates(tokenizer, location)
        tokenizer.add_tokens(list(locator.added_tokens))
        model_type = json.loads(Path(config).read_bytes()).get("model_type", "") if config else ""
        return Reference(tokenizer, model_type, files_digest)
    except BatchwellError:
        raise
    except Exception as error:
        raise _explain(locator, error) from error


def _check_templates(tokenizer: Any, location: Location) -> None:
    """`transformers` may go on without the further chat templates if the hub fails to list them."""
    loaded = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else ["default"]
    for name in location.extra_templates:
        if Path(name).stem not in loaded:
            raise UnavailableError(
                f'The hub didn\'t give {name} of the tokenizer "{location.path}". Try again, or save the '
                "tokenizer in a folder under a data root and pass that."
            )


def _digest_files(tokenizer: Any, find: Callable[[str], str | None]) -> str:
    import transformers

    names = sorted({*SETTINGS_FILES, *filter(None, tokenizer.vocab_files_names.values())})
    code = sorted(Path(inspect.getfile(type(tokenizer))).parent.glob("*.py"))
    files = [*map(Path, filter(None, map(find, names))), *code]
    contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    return digest(transformers.__version__, type(tokenizer).__name__, contents)


def _explain(locator: Locator, error: Exception) -> BatchwellError:
    name = locator.name[:200]
    if "trust_remote_code" in str(error) and not locator.trust_remote_code:
        return SpecError(
            f'The tokenizer "{name}" needs its own code, which this server may not run. If you trust that '
            "code, start the server with `batchwell serve --trust-remote-code`. A client can't allow it."
        )
    if locator.folder is None and (explained := hub_error(name, error)):
        return explained
    fault = f"{type(error).__name__}: {str(error).strip()[:500]}"
    remedy = "Pass a hub name, or a folder that tokenizer.save_pretrained() wrote."
    if any("transformers_modules" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
        remedy = (
            "Its own code failed, perhaps as it was written for an older transformers. Mend a copy in a "
            "folder: docs/tasks.md has the edit for ChatGLM-6B."
        )
    return SpecError(f'The tokenizer "{name}" can\'t be loaded ({fault}). {remedy}')
