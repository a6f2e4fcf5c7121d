"""The gateway's REST API. Every failure becomes one of our errors, with a message fit to print."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import httpx

from aenv_cli.client.login import Login
from aenv_core import errors

CONNECT_SECONDS = 10
# In a refusal that waiting may cure.
FULL = "maximum number of concurrent"
_MAX_ERROR_BYTES = 1 << 16
_ERRORS = {400: errors.InvalidArgument, 404: errors.NotFound, 409: errors.WrongState, 503: errors.Unavailable}


class Api:
    """Safe to use from several threads."""

    def __init__(self, login: Login) -> None:
        self.login = login
        try:
            # The services have deadlines of their own, and a command may be silent for any time.
            self._http = httpx.Client(
                base_url=login.url,
                timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
                verify=login.tls(),
                trust_env=not login.is_local,
            )
        except (httpx.InvalidURL, ValueError, ImportError) as error:
            raise errors.InvalidArgument(
                f"cannot use {login.url}: {error}; check it, and the proxy variables"
            ) from None

    def call(self, method: str, path: str, body: object = None, **query: str | int) -> Any:
        return self.exchange(method, path, body, query)[0]

    def pages(self, path: str, **query: str | int) -> Iterator[dict[str, Any]]:
        while True:
            page, headers = self.exchange("GET", path, None, query)
            yield from page
            if "x-next-token" not in headers:
                return
            query["nextToken"] = headers["x-next-token"]

    def exchange(
        self, method: str, path: str, body: object, query: dict[str, str | int]
    ) -> tuple[Any, httpx.Headers]:
        """The reply's body and headers."""
        key = {"X-API-Key": self.login.key}
        with self.stream(method, path, headers=key, json=body, params=query) as reply:
            with contextlib.suppress(ValueError):
                if "x-request-id" in reply.headers:  # which a gateway always sends
                    return reply.json() if reply.read() else None, reply.headers
            raise _stranger(self.login, reply)

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """A successful reply whose body is yet to be read. It sends no key of itself."""
        try:
            with self._http.stream(method, path, **options) as reply:
                if not reply.is_success:
                    raise refusal(self.login, reply)
                yield reply
        except UnicodeEncodeError:
            raise errors.InvalidArgument("an argument is not valid UTF-8") from None
        except httpx.InvalidURL as error:
            raise errors.InvalidArgument(f"cannot send the request: {error}") from None
        except httpx.HTTPError as error:
            reason, cure = str(error).rstrip(".") or type(error).__name__, self.login.cure
            if "CERTIFICATE_VERIFY_FAILED" in reason:
                cure = "name its authority with `aenv auth --ca FILE`, or in SSL_CERT_FILE"
            raise errors.Unavailable(f"no answer from {self.login.url} ({reason}): {cure}") from None


def refusal(login: Login, reply: httpx.Response) -> errors.AenvError:
    try:
        body = json.loads(next(reply.iter_bytes(_MAX_ERROR_BYTES), b""))
        message = str(body["message"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return _stranger(login, reply)
    if reply.status_code == 401 and "x-api-key" in reply.request.headers:
        return errors.Unauthenticated(f"{login.url} refuses the API key: {login.cure}")
    if reply.status_code == 404 and reply.request.url.path.removeprefix("/v2").startswith("/sandboxes/"):
        message += ": see `aenv list`"
    return error_of(reply.status_code, message)


def error_of(status: int, message: str) -> errors.AenvError:
    return _ERRORS.get(status, errors.AenvError)(message)


def _stranger(login: Login, reply: httpx.Response) -> errors.AenvError:
    return errors.Unavailable(
        f"{login.url} answered {reply.status_code}, and not as an aenv gateway: {login.cure}"
    )
