"""HTTP to one repository of one registry: logging in, and trying again."""

import asyncio
import contextlib
import email.utils
import json
import random
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import httpx

from aenv_core.errors import AenvError, Corrupt, InvalidArgument, NotFound, Unavailable
from aenv_core.references import DOCKER_HUB, listed
from aenv_core.tables import ImageSettings
from aenv_nodelet.layers.registry import logins
from aenv_nodelet.layers.registry.logins import TOKEN_USER, Login
from aenv_nodelet.layers.registry.scopes import Scope
from aenv_nodelet.layers.registry.transport import SCOPE, Client, Source

ATTEMPTS = 5
FIRST_WAIT_SECONDS = 0.1
MAX_WAIT_SECONDS = 120
MAX_ANSWER_BYTES = 1 << 20
T = TypeVar("T")


class Passing(Unavailable):
    """A failure that the next attempt may not meet."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


async def read_body(response: httpx.Response, limit: int) -> bytes:
    body = bytearray()
    async for piece in response.aiter_raw():
        body += piece
        if len(body) > limit:
            raise InvalidArgument(f"{response.url.host} sent more than {limit / (1 << 20):g} MiB")
    return bytes(body)


class Endpoint:
    def __init__(
        self,
        client: Client,
        settings: ImageSettings,
        registry: str,
        repository: str,
        login: Login | None = None,
        attempts: int = ATTEMPTS,
    ) -> None:
        self._client = client
        self._docker_config = settings.docker_config
        self._registry = registry
        self._repository = repository
        self._given_login = login
        self._login: Login | None = None
        self._attempts = attempts
        self._plain = listed(settings.plain_http, registry, repository)
        host = "registry-1.docker.io" if registry == DOCKER_HUB else registry
        self._url = f"{'http' if self._plain else 'https'}://{host}/v2/{repository}"
        try:
            self._source = Source(httpx.URL(self._url))
        except httpx.InvalidURL as error:
            raise InvalidArgument(f"{registry} is no registry's address: {error}") from None
        self._authorization = ""
        self._challenge = ""
        # Requests that are refused together share one login. The count tells them that it has been made.
        self._logging_in = asyncio.Lock()
        self._logins = 0

    async def persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        failures = 0
        while True:
            try:
                return await attempt()
            except Passing as error:
                failures += 1
                if failures >= self._attempts or error.wait > MAX_WAIT_SECONDS:
                    raise Unavailable(str(error)) from None
                await asyncio.sleep(error.wait + FIRST_WAIT_SECONDS * 2**failures * random.uniform(0.5, 1))

    @contextlib.asynccontextmanager
    async def get(
        self, path: str, headers: dict[str, str], method: str = "GET"
    ) -> AsyncIterator[httpx.Response]:
        """One attempt, which gives a successful response."""
        source, url = self._source, httpx.URL(f"{self._url}/{path}")
        try:
            for may_log_in in (True, False):
                known = {"Authorization": self._authorization} if self._authorization else {}
                logins_before = self._logins
                async with self._client.stream(
                    source, method, url, headers | known, source.limit
                ) as response:
                    # Only the registry itself may ask for the login, not a host that it redirects to.
                    own = response.url.netloc == url.netloc
                    # ECR answers an expired token with 403, and with no challenge.
                    refused = response.status_code == 401 or (response.status_code == 403 and known)
                    if not (refused and may_log_in and own):
                        await self._check(response)
                        yield response
                        return
                self._challenge = response.headers.get("WWW-Authenticate", self._challenge)
                async with self._logging_in:
                    if self._logins == logins_before:
                        await self._log_in(response.extensions[SCOPE])
                        self._logins += 1
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, ssl.SSLError) as error:
            cause = str(error) or type(error).__name__
            if re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|record layer failure", cause):
                raise AenvError(f"{self._registry} speaks plain HTTP: list it in images.plain_http") from None
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                raise AenvError(f"the certificate of {self._registry} is not trusted: {cause}") from None
            raise Passing(f"the connection to {self._registry} failed: {cause}") from None

    async def _log_in(self, limit: Scope) -> None:
        challenge = self._challenge
        login = self._login = self._given_login or await logins.find(self._docker_config, self._registry)
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]*))', challenge)
        facts = {name.lower(): quoted or bare for name, quoted, bare in pairs}
        if not challenge.lower().startswith("bearer"):
            self._authorization = login.basic if login else ""
            return
        realm = httpx.URL(facts.get("realm", ""))
        if realm.scheme != "https" and not (self._plain and realm.scheme == "http"):
            raise AenvError(f"{self._registry} asks for a login at an address that is not HTTPS")
        query = {"service": facts.get("service", ""), "scope": f"repository:{self._repository}:pull"}
        if login and login.username == TOKEN_USER:
            form = {"grant_type": "refresh_token", "refresh_token": login.password, "client_id": "aenv"}
            request = self._client.stream(self._source, "POST", realm, {}, limit, query | form)
        else:
            headers = {"Authorization": login.basic} if login else {}
            realm = realm.copy_merge_params(query)
            request = self._client.stream(self._source, "GET", realm, headers, limit)
        async with request as response:
            await self._check(response)
            body = await read_body(response, MAX_ANSWER_BYTES)
        token = None
        with contextlib.suppress(ValueError, AttributeError):
            answer = json.loads(body)
            token = answer.get("token") or answer.get("access_token")
        if not isinstance(token, str) or not re.fullmatch("[!-~]+", token):
            raise AenvError(f"the token service of {self._registry} gave no token")
        self._authorization = f"Bearer {token}"

    async def _check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        status, said = response.status_code, ""
        # Of any other body nothing is passed on, as the server may be no registry.
        with contextlib.suppress(ValueError, LookupError, TypeError, AenvError, httpx.HTTPError):
            message = json.loads(await read_body(response, MAX_ANSWER_BYTES))["errors"][0]["message"]
            said = f" ({''.join(filter(str.isprintable, str(message)[:200]))})"
        if status in (401, 403) and self._login:
            raise InvalidArgument(f"{self._registry} refused the login of {self._login.username}{said}")
        if status in (401, 403):
            raise NotFound(f"{self._registry} has no such image, or wants a login for it{said}")
        if status == 404:
            raise NotFound(f"{self._registry} does not have it{said}")
        if status == 416:
            raise Corrupt(f"it is cut short in {self._registry}")
        if status == 429:
            wait = _seconds(response.headers.get("Retry-After", "1"))
            raise Passing(f"{self._registry} limits the rate of pulls, and asks for {wait:.0f} s{said}", wait)
        if status == 408 or status >= 500:
            wait = _seconds(response.headers.get("Retry-After", "0"))
            raise Passing(f"{self._registry} answered with HTTP {status}{said}", wait)
        raise AenvError(f"{self._registry} answered with HTTP {status}{said}")


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if re.fullmatch("[0-9]{1,12}", retry_after):
        return int(retry_after)
    try:
        return max(0, email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 1
