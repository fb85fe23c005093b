"""The Hugging Face hub, with the server's own token.

The hub limits the rate of requests to itself, but not those to its download host. So a process asks the hub
once where a file's content lies, and fetches every range from there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_hf_uri

from batchwell.errors import AccessError, DataError
from batchwell_server.sources import urls
from batchwell_server.sources.extents import File
from batchwell_server.sources.faults import changed
from batchwell_server.sources.places import stores
from batchwell_server.sources.places.retries import Transient
from batchwell_server.sources.roots import DataRoots

_TIMEOUT_SECONDS = 20


def find_file(url: str, roots: DataRoots) -> File | None:
    """Takes one request. fsspec would list the whole folder that holds the file."""

    def describe() -> File | None:
        uri = parse_hf_uri(url)
        with _translate_errors(url):
            paths = [uri.path_in_repo or "README.md"]  # The request also tells whether the repository exists.
            found = HfApi().get_paths_info(uri.id, paths, revision=uri.revision, repo_type=uri.type)
        if not (uri.path_in_repo and found and isinstance(file := found[0], RepoFile)):
            return None
        return stores.describe(url, {"size": file.size, "lfs": file.lfs, "blob_id": file.blob_id}, roots)

    return stores.call(url, roots.name_of(url), describe)


def find_files(url: str, roots: DataRoots) -> Iterator[File]:
    return stores.find_files(url, roots)


def fetch(file: File, start: int, stop: int) -> bytes:
    return stores.fetch_with(_read, file, start, stop)


def _read(file: File, start: int, stop: int) -> bytes:
    with _translate_errors(file.url):
        link = _find_link(file)
        headers = build_hf_headers(token=None if _is_on_hub(link) else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        response = get_session().get(link, headers=headers, timeout=_TIMEOUT_SECONDS)
        if response.status_code in (401, 403, 404, 410):
            # A link expires. If access has ended, the hub says so when it is asked for a new one.
            _find_link.cache_clear()
            raise Transient(f"HTTP {response.status_code} from the hub's download link")
        hf_raise_for_status(response)
    return bytes(response.content)


@lru_cache(maxsize=4096)
def _find_link(file: File) -> str:
    """A URL that gives the listed version, whatever is committed later."""
    uri = parse_hf_uri(file.url)

    def url_at(revision: str | None) -> str:
        return str(hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=revision))

    found = get_hf_file_metadata(url_at(uri.revision), timeout=_TIMEOUT_SECONDS)
    if f"{file.size}-{found.etag}" != file.version:
        raise changed(file.name)
    # A mirror may serve a branch's file itself, with no redirect.
    may_move = _is_on_hub(found.location) and found.commit_hash and found.commit_hash not in found.location
    return url_at(found.commit_hash) if may_move else str(found.location)


def _is_on_hub(link: str) -> bool:
    return link.startswith(f"{constants.ENDPOINT}/")


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    repository = parse_hf_uri(url).id[:200]
    try:
        yield
    except errors.GatedRepoError:
        raise AccessError(
            f"{repository} is gated on the hub. Accept its terms there, and set HF_TOKEN to a token of that "
            "account where the server runs."
        ) from None
    except errors.RepositoryNotFoundError:
        raise DataError(
            f'No data file is found at "{urls.public(url)[:500]}": the hub has no such repository for this '
            "server. A dataset's URL begins with hf://datasets/. For a private one, set HF_TOKEN where the "
            "server runs."
        ) from None
    except (errors.RevisionNotFoundError, errors.EntryNotFoundError):
        raise FileNotFoundError from None
    except errors.HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403):
            raise AccessError(
                f"The hub refused the server access to {repository} (HTTP {status}). Check that HF_TOKEN, "
                "where the server runs, is valid and may read it."
            ) from None
        hint = ": the hub's rate limit, which is higher with HF_TOKEN" if status == 429 else ""
        raise Transient(f"HTTP {status}{hint}") from None
