"""Resolve the name of a tokenizer on the Hugging Face hub to a commit, and explain the hub's errors."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchwell.errors import BatchwellError, SpecError, UnavailableError

_HUB_SECONDS = 10
# The HTTP statuses of a hub that works, but has no such model for this server.
_REFUSALS = (400, 401, 403, 404)

SETTINGS_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
EXTRA_TEMPLATES = "additional_chat_templates/"


@dataclass(frozen=True)
class Location:
    """Where `transformers` finds a tokenizer's files."""

    # A folder's path or a repository's name, and the options of `from_pretrained` that pin its commit.
    path: str
    options: dict[str, Any]
    # The folder on this machine that has the files, once they are downloaded.
    folder: Path
    # The files that the hub lists for that commit, if it answered.
    listed_files: tuple[str, ...] = ()

    @property
    def is_offline(self) -> bool:
        return bool(self.options.get("local_files_only"))

    @property
    def extra_templates(self) -> list[str]:
        """The listed files that hold further chat templates."""
        return [name for name in self.listed_files if name == f"{EXTRA_TEMPLATES}{Path(name).stem}.jinja"]


def pin_commit(name: str) -> Location:
    """Resolve the name to its current commit or, if the hub is down, to the commit in the local cache."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.file_download import repo_folder_name
    from huggingface_hub.utils import validate_repo_id

    repository, _, revision = name.partition("@")
    validate_repo_id(repository)
    if ".." in revision or revision.startswith("/"):
        raise SpecError(f'The tokenizer "{name}" has no valid revision. Pass a branch, tag or commit.')
    options: dict[str, Any] = {"cache_dir": os.path.abspath(constants.HF_HUB_CACHE)}
    listed: tuple[str, ...] = ()
    try:
        # Left to itself, `transformers` would try a dead hub for minutes.
        info = HfApi().model_info(repository, revision=revision or None, timeout=_HUB_SECONDS)
        listed = tuple(file.rfilename for file in info.siblings or ())
    except Exception as error:
        if _status(error) in _REFUSALS:
            raise
        options["local_files_only"] = True
    commit = HfApi().resolve_revision(repository, revision=revision or None, **options)
    cache = Path(options["cache_dir"], repo_folder_name(repo_id=repository, repo_type="model"))
    return Location(repository, options | {"revision": commit}, cache / "snapshots" / commit.resolved, listed)


def download_optional_files(location: Location) -> None:
    """Download optional files here, since `transformers` would treat a failed download as a missing file."""
    from huggingface_hub import errors, hf_hub_download

    names = [*SETTINGS_FILES, "config.json", "chat_template.jinja", *location.extra_templates]
    if "tokenizer.json" not in location.listed_files:
        names += ["vocab.json", "vocab.txt", "merges.txt"]
    for name in names:
        if name in location.listed_files and not (location.folder / name).is_file():
            with suppress(errors.RemoteEntryNotFoundError):  # The branch has moved since it was listed.
                hf_hub_download(location.path, name, **location.options)


def hub_error(name: str, error: Exception) -> BatchwellError | None:
    """What to tell the user, if `error` comes from the hub."""
    from huggingface_hub import errors

    for cause in _causes(error):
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
    return None


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
