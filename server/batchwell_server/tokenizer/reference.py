"""The `transformers` tokenizer, whose ids every engine must give. Only this module imports that library."""

import contextlib
import hashlib
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchwell.errors import BatchwellError, SpecError, UnavailableError
from batchwell_server.core.digests import digest
from batchwell_server.tokenizer.bundle import Origin
from batchwell_server.tokenizer.confinement import confine

# Settings that say where a tokenizer came from, not what it does.
_WHEREABOUTS = ("name_or_path", "is_local", "local_files_only", "cache_dir", "token")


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


def open_reference(origin: Origin) -> tuple[Any, str]:
    """The tokenizer, and the `model_type` of its model ("" if it comes without one).

    It changes the working folder for a moment, so no other thread should depend on that.
    """
    from huggingface_hub import constants
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    cache = os.path.abspath(constants.HF_HUB_CACHE)
    try:
        place, revision = (str(origin.folder.absolute()), None) if origin.folder else _on_hub(origin.name)

        def find(file: str) -> str | None:
            return cached_file(
                place, file, revision=revision, cache_dir=cache, _raise_exceptions_for_missing_entries=False
            )

        # `transformers` prefers a local path to a hub name. In an empty folder there is none.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
            reference = AutoTokenizer.from_pretrained(
                place,
                revision=revision,
                cache_dir=cache,
                trust_remote_code=origin.trust_remote_code,
                **confine(origin.name, find),
            )
            config = find("config.json")
        _check_vocabulary(reference, origin.name)
        reference.add_tokens(list(origin.added_tokens))
        return reference, json.loads(Path(config).read_bytes()).get("model_type", "") if config else ""
    except BatchwellError:
        raise
    except Exception as error:
        raise _explain(origin, error) from error


def encode(reference: Any, texts: Sequence[str], **options: bool) -> list[list[int]]:
    return [reference.encode(text, add_special_tokens=False, verbose=False, **options) for text in texts]


def code_digest(reference: Any) -> str:
    """Names all that decides the ids of a tokenizer that runs in Python: its code, files and settings."""
    import transformers

    def content(value: object) -> str:
        if isinstance(value, str) and os.path.isabs(value) and os.path.isfile(value):
            return hashlib.sha256(Path(value).read_bytes()).hexdigest()
        return repr(value)

    module = Path(inspect.getfile(type(reference)))
    code = [content(str(file)) for file in sorted(module.parent.glob("*.py"))]
    settings = {
        key: content(value) for key, value in reference.init_kwargs.items() if key not in _WHEREABOUTS
    }
    added = {str(index): repr(token) for index, token in reference.added_tokens_decoder.items()}
    return digest(transformers.__version__, type(reference).__name__, code, settings, added)


def _on_hub(name: str) -> tuple[str, str | None]:
    """The repository, and its revision pinned to one commit. Without a hub, the local cache pins it."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import validate_repo_id

    repository, _, revision = name.partition("@")
    validate_repo_id(repository)
    if ".." in revision or revision.startswith("/"):
        raise SpecError(f'The tokenizer "{name}" has no valid revision. Pass a branch, tag or commit.')
    return repository, HfApi().resolve_revision(repository, revision=revision or None)


def _check_vocabulary(reference: Any, name: str) -> None:
    """Given a model's settings and no tokenizer files, `transformers` makes up an empty tokenizer."""
    if len(set(reference.get_vocab()) - set(reference.get_added_vocab())) <= 1:
        raise SpecError(
            f'The tokenizer "{name}" has no vocabulary, only special tokens. '
            "Save the tokenizer's files there too, with tokenizer.save_pretrained()."
        )


def _explain(origin: Origin, error: Exception) -> BatchwellError:
    from huggingface_hub import errors

    name = origin.name[:200]
    if "trust_remote_code" in str(error) and not origin.trust_remote_code:
        return SpecError(
            f'The tokenizer "{name}" needs its own code, which this server may not run. If you trust that '
            "code, start the server with `batchwell serve --trust-remote-code`. A client can't allow it."
        )
    for cause in _causes(error) if origin.folder is None else ():
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.HFValidationError) or status in (400, 401, 403, 404):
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
    return SpecError(
        f'The tokenizer "{name}" can\'t be loaded ({type(error).__name__}: {str(error).strip()[:500]}). '
        "Pass a hub name, or a folder that tokenizer.save_pretrained() wrote."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
