"""The `transformers` tokenizer, whose ids every engine must give. Only this module imports that library."""

import contextlib
import hashlib
import inspect
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwell.errors import BatchwellError, SpecError, UnavailableError
from batchwell_server.core.digests import digest
from batchwell_server.tokenizer.bundle import Origin
from batchwell_server.tokenizer.confinement import confine

_HUB_SECONDS = 10
# The answers of a hub that works, but has no such model for this server.
_REFUSALS = (400, 401, 403, 404)
_SETTINGS = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


@dataclass(frozen=True)
class Reference:
    tokenizer: Any
    # From its model's config.json, or "" if it comes without one.
    model_type: str
    # Of its files and its code.
    files_digest: str

    def encode(self, text: str, **options: bool) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options)
        return ids


def preload() -> None:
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


def open_reference(origin: Origin) -> Reference:
    """It changes the working folder for a moment, so no other thread should depend on that."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    try:
        place, options = (str(origin.folder.absolute()), {}) if origin.folder else _on_hub(origin.name)

        def find(file: str) -> str | None:
            path: str | None = cached_file(
                place, file, _raise_exceptions_for_missing_entries=False, **options
            )
            return path

        # `transformers` prefers a local path to a hub name. In an empty folder there is none.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
            tokenizer = AutoTokenizer.from_pretrained(
                place, trust_remote_code=origin.trust_remote_code, **options, **confine(origin.name, find)
            )
            config, files_digest = find("config.json"), _digest_files(tokenizer, find)
        tokenizer.add_tokens(list(origin.added_tokens))
        model_type = json.loads(Path(config).read_bytes()).get("model_type", "") if config else ""
        return Reference(tokenizer, model_type, files_digest)
    except BatchwellError:
        raise
    except Exception as error:
        raise _explain(origin, error) from error


def _digest_files(tokenizer: Any, find: Callable[[str], str | None]) -> str:
    import transformers

    names = sorted({*_SETTINGS, *filter(None, tokenizer.vocab_files_names.values())})
    code = sorted(Path(inspect.getfile(type(tokenizer))).parent.glob("*.py"))
    files = [*map(Path, filter(None, map(find, names))), *code]
    contents = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    return digest(transformers.__version__, type(tokenizer).__name__, contents)


def _on_hub(name: str) -> tuple[str, dict[str, Any]]:
    """The repository, and the options that pin it to one commit: from the local cache if the hub is down."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.utils import validate_repo_id

    repository, _, revision = name.partition("@")
    validate_repo_id(repository)
    if ".." in revision or revision.startswith("/"):
        raise SpecError(f'The tokenizer "{name}" has no valid revision. Pass a branch, tag or commit.')
    options: dict[str, Any] = {"cache_dir": os.path.abspath(constants.HF_HUB_CACHE)}
    try:
        # Left to itself, `transformers` would try a dead hub for minutes.
        HfApi().model_info(repository, revision=revision or None, timeout=_HUB_SECONDS)
    except Exception as error:
        if _status(error) in _REFUSALS:
            raise
        options["local_files_only"] = True
    commit = HfApi().resolve_revision(repository, revision=revision or None, **options)
    return repository, options | {"revision": commit}


def _explain(origin: Origin, error: Exception) -> BatchwellError:
    from huggingface_hub import errors

    name = origin.name[:200]
    if "trust_remote_code" in str(error) and not origin.trust_remote_code:
        return SpecError(
            f'The tokenizer "{name}" needs its own code, which this server may not run. If you trust that '
            "code, start the server with `batchwell serve --trust-remote-code`. A client can't allow it."
        )
    for cause in _causes(error) if origin.folder is None else ():
        status = _status(cause)
        if isinstance(cause, errors.HFValidationError) or status in _REFUSALS:
            return SpecError(
                f'Unknown tokenizer "{name}": it is no folder under a data root, and the hub has no such '
                "model or revision for this server. Check the name. For a private or gated model, "
                "set HF_TOKEN where the server runs."
            )
        unreachable = (errors.RevisionResolutionError, errors.LocalEntryNotFoundError, ConnectionError)
        if status or isinstance(cause, unreachable) or type(cause).__module__.startswith("http"):
            return UnavailableError(
                f'The server can\'t reach the hub for the tokenizer "{name}", and has no copy in its hub '
                "cache. Try again, or save the tokenizer in a folder under a data root and pass that."
            )
    fault = f"{type(error).__name__}: {str(error).strip()[:500]}"
    remedy = "Pass a hub name, or a folder that tokenizer.save_pretrained() wrote."
    if any("transformers_modules" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
        remedy = (
            "Its own code failed, perhaps as it was written for an older transformers. Mend a copy in a "
            "folder: docs/tasks.md has the edit for ChatGLM-6B."
        )
    return SpecError(f'The tokenizer "{name}" can\'t be loaded ({fault}). {remedy}')


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
