"""The gateway, for many requests at once. It waits out a service that is away, and a cluster that is full.

Docker's clients repeat nothing, so what can be repeated is repeated here.
"""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextvars import ContextVar
from typing import Any

import aiohttp
from yarl import URL

from aenv_cli.client.api import CONNECT_SECONDS, FULL, Api, error_of
from aenv_cli.client.login import Login
from aenv_core.errors import AenvError, Unauthenticated, Unavailable

PATIENCE_SECONDS = 60
RETRY_SECONDS = 0.5
# Below the gateway's own limit.
_IDLE_SECONDS = 300
_MAY_HAVE_HAPPENED = "may have taken effect"

# Is set once the client has gone for whom this task works.
hung_up: ContextVar[asyncio.Event | None] = ContextVar("hung_up", default=None)


class Patience:
    """For one request, over all its tries."""

    def __init__(self, gateway: "Gateway") -> None:
        self._gateway = gateway
        self._deadline = time.monotonic() + PATIENCE_SECONDS

    async def wait(self, complaint: str) -> None:
        """Raises if it is no use to try again. Only a client that gives up ends a wait for room."""
        if FULL in complaint:
            if (gone := hung_up.get()) and gone.is_set():
                raise Unavailable(complaint)
            self._gateway.on_full()
            self._deadline = time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() > self._deadline:
            self._gateway.fault = complaint
            raise Unavailable(complaint)
        await asyncio.sleep(RETRY_SECONDS)


class Gateway:
    def __init__(self, login: Login) -> None:
        self.login = login
        # Is called as long as anything waits for room.
        self.on_full: Callable[[], object] = lambda: None
        # The latest failure of the platform that no sandbox's events tell of.
        self.fault = ""
        # For builds, which are started and followed in threads.
        self.blocking = Api(login)
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=login.tls(), keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=not login.is_local,
        )

    def url(self, path: str) -> URL:
        return URL(self.login.url + path, encoded=True)

    def silence(self, error: Exception) -> str:
        return f"no answer from {self.login.url} ({error}): {self.login.cure}"

    async def call(self, method: str, path: str, body: object = None, **query: str | int) -> Any:
        return (await self.exchange(method, path, body, query))[0]

    async def pages(self, path: str, **query: str | int) -> AsyncIterator[dict[str, Any]]:
        while True:
            page, headers = await self.exchange("GET", path, None, query)
            for item in page:
                yield item
            if "x-next-token" not in headers:
                return
            query["nextToken"] = headers["x-next-token"]

    async def exchange(
        self, method: str, path: str, body: object, query: Mapping[str, str | int]
    ) -> tuple[Any, Mapping[str, str]]:
        headers = {"X-API-Key": self.login.key, "Idempotency-Key": uuid.uuid4().hex}
        url, patience = self.url(path).with_query(query), Patience(self)
        while True:
            try:
                async with self.http.request(method, url, json=body, headers=headers) as reply:
                    content = await reply.read()
            except (aiohttp.ClientError, OSError) as error:
                await patience.wait(self.silence(error))
                continue
            if reply.ok and "x-request-id" in reply.headers:
                return json.loads(content or "null"), reply.headers
            message = message_in(content) or f"{self.login.url} answered {reply.status}: {self.login.cure}"
            if reply.status in (502, 503, 504) or FULL in message or _MAY_HAVE_HAPPENED in message:
                await patience.wait(message)
            elif reply.status == 401:
                raise Unauthenticated(f"{self.login.url} refuses the API key: {self.login.cure}")
            else:
                raise error_of(reply.status, message) if message_in(content) else AenvError(message)


def message_in(body: bytes) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        return str(json.loads(body)["message"])
    return ""
