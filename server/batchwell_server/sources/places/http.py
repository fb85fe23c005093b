"""One HTTP GET, with retries.

fsspec's client can't be used: it follows any redirect, and mistakes a whole file for the requested range.
"""

import threading
from collections.abc import Callable
from urllib.parse import urljoin

import requests
import urllib3

from batchwell.errors import AccessError, DataError
from batchwell_server.sources import urls
from batchwell_server.sources.places.retries import Result, Transient, refusal, with_retries

_TIMEOUT_SECONDS = (5, 20)
_MAX_REDIRECTS = 10

_thread = threading.local()


def get(
    url: str,
    name: str,
    redirects: tuple[str, ...] | None,
    use: Callable[[requests.Response], Result],
    span: tuple[int, int] | None = None,
) -> Result | None:
    """Return `use(response)`, or None if there is no such file. A failure in `use` is retried too."""
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {})

    def attempt() -> Result | None:
        try:
            with _follow(url, name, redirects, headers) as response:
                return use(response) if _is_found(response, name) else None
        except requests.exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise Transient("SSLError") from None
            raise AccessError(
                f"The host of {name} has a certificate that the server doesn't trust. Name its authority in "
                "the server's REQUESTS_CA_BUNDLE."
            ) from None
        except ValueError:
            raise DataError(
                f"The URL of {name}, or its host's answer, is malformed. Check the URL."
            ) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise Transient(type(error).__name__) from None  # Its text would quote the URL.

    return with_retries(name, attempt)


def _follow(
    url: str, name: str, redirects: tuple[str, ...] | None, headers: dict[str, str]
) -> requests.Response:
    if not hasattr(_thread, "session"):
        _thread.session = requests.Session()
    session: requests.Session = _thread.session
    for _ in range(_MAX_REDIRECTS):
        response = session.get(
            url, headers=headers, stream=True, allow_redirects=False, timeout=_TIMEOUT_SECONDS
        )
        if not response.is_redirect:
            return response
        response.close()
        url = urljoin(url, session.get_redirect_target(response))
        if found := urls.is_web(url) and urls.under_roots(url, redirects or ()):
            url = found[0]
        elif redirects is not None or not urls.is_web(url):
            raise AccessError(
                f"{name} redirects to {urls.public(url).partition('?')[0][:200]}, outside the server's data "
                "roots. If that is meant, start the server with a --data-root that holds it."
            )
    raise DataError(f"{name} redirects more than {_MAX_REDIRECTS} times. Check the URL.")


def _is_found(response: requests.Response, name: str) -> bool:
    status = response.status_code
    if status in (401, 403, 407):
        raise refusal(name, f"HTTP {status}")
    if status in (408, 425, 429) or status >= 500:
        raise Transient(f"HTTP {status}")
    if status not in (200, 206, 404, 410, 416):
        raise DataError(f"The host of {name} answered HTTP {status}. Check the URL.")
    return status not in (404, 410)
