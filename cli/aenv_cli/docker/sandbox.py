"""The sandbox under a container: reaching its envd, keeping it paused while it is not needed, and blame.

A guest can cut any connection and forge any reply. So only the sandbox's events say that the platform is at
fault, and from then on every use of it fails.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import aiohttp

from aenv_cli.client import envd, route
from aenv_cli.docker.errors import Broken, Crashed, Cut, Refused
from aenv_cli.docker.gateway import RETRY_SECONDS, Gateway, Patience, message_in
from aenv_core.errors import NotFound, Unavailable, WrongState

# The ends that a guest brings on itself.
_OWN_ENDS = ("out_of_memory", "guest_crashed")
# How often a stream may break with nothing in the events to explain it.
MAX_CUTS = 5


class Sandbox:
    def __init__(self, gateway: Gateway, detail: Mapping[str, Any], lease_seconds: int) -> None:
        self.id: str = detail["sandboxID"]
        self.detail = detail
        self.over: Broken | Crashed | None = None
        # Paused by us, because its container does not run. The next use resumes it.
        self.is_parked = False
        # Clear while its container is paused. Requests wait meanwhile.
        self.thawed, self.unused = asyncio.Event(), asyncio.Event()
        self.thawed.set()
        self.unused.set()
        self.on_over: Callable[[], None] = lambda: None
        self.on_unused: Callable[[], None] = lambda: None
        # Resumes it after somebody else has paused it, as `aenv down` does.
        self.revive: Callable[[], Awaitable[None]] = self.resume
        self._gateway = gateway
        self._lease_seconds = lease_seconds
        self._users = 0
        self._parking = asyncio.Lock()
        # A stream that a restart cuts is picked up at its byte, or fails. Only a tunnel's loss can go unseen.
        self._has_tunnelled = False
        self._harmless: list[dict[str, Any]] = []

    @contextlib.asynccontextmanager
    async def used(self) -> AsyncIterator[None]:
        self._users += 1
        self.unused.clear()
        try:
            if self.is_parked:
                async with self._parking:
                    if self.is_parked:
                        await self.resume()
                        self.is_parked = False
            yield
        finally:
            self._users -= 1
            if not self._users:
                self.unused.set()
                self.on_unused()

    async def park(self, first: Callable[[], Awaitable[None]]) -> None:
        async with self._parking:
            if not self._users and not self.is_parked:
                self.is_parked = True
                await first()
                await self.pause()

    async def pause(self) -> None:
        with contextlib.suppress(WrongState):  # it is paused already
            await self.api("POST", "/pause")

    async def resume(self) -> None:
        await self.api("POST", "/connect", {"timeout": self._lease_seconds})

    async def renew(self) -> None:
        if not self.is_parked and self.thawed.is_set():
            with contextlib.suppress(WrongState):
                await self.api("POST", "/timeout", {"timeout": self._lease_seconds})

    async def kill(self) -> None:
        self.over = self.over or Crashed("its container has been removed", out_of_memory=False)
        self.thawed.set()
        with contextlib.suppress(NotFound):
            await self._gateway.call("DELETE", route("/sandboxes/{}", self.id))

    async def api(self, method: str, verb: str, body: object = None, **query: str) -> Any:
        """A call to one of the sandbox's routes."""
        self.raise_if_over()
        try:
            return await self._gateway.call(method, route("/sandboxes/{}", self.id) + verb, body, **query)
        except NotFound:
            await self.check()
            raise

    async def api_while_running(self, method: str, verb: str, body: object) -> Any:
        try:
            return await self.api(method, verb, body)
        except WrongState:
            if not await self._is_paused():
                raise
        await self.revive()
        return await self.api(method, verb, body)

    def raise_if_over(self) -> None:
        if self.over:
            raise self.over.with_traceback(None)

    async def check(self) -> None:
        """Raises if the platform has broken the sandbox, or if it has ended."""
        self.raise_if_over()
        try:
            events = await self._gateway.call("GET", route("/sandboxes/{}/events", self.id))
        except NotFound as error:
            events = [{"platformFault": True, "type": "lost", "detail": str(error)}]
        ends = [it for it in events if it["type"] == "ended"]
        if not self._has_tunnelled:
            self._harmless = [it for it in events if it["type"] == "interrupted"]
        faults = [it for it in events if it["platformFault"] and it not in self._harmless]
        if not self.over and (event := next(iter(faults + ends), None)):
            cause = f"{event.get('reason') or event['type']}: {event['detail']}"
            if faults or event["reason"] not in _OWN_ENDS:
                self.over = Broken(f"platform fault: aenv broke the container's sandbox {self.id} ({cause})")
            else:
                message = f"the container has ended its own sandbox, and its disk is gone ({cause})"
                self.over = Crashed(message, out_of_memory=event["reason"] == "out_of_memory")
            self.thawed.set()
            self.on_over()
        self.raise_if_over()

    async def recover(self, cut: Cut, count: int, *, revive: bool) -> int:
        """Returns once a request that was cut can be tried again, with the new count of unexplained cuts."""
        await self.check()
        if self.thawed.is_set() and not await self._is_paused():
            if count >= MAX_CUTS:
                raise cut
            await asyncio.sleep(count * RETRY_SECONDS)
            return count + 1
        await self.thawed.wait()
        while await self._is_paused():
            await (self.revive() if revive and self.thawed.is_set() else asyncio.sleep(2 * RETRY_SECONDS))
        return count

    async def call(self, path: str, message: object = None, *, repeatable: bool = True) -> Any:
        """Of envd. With no message it is a GET."""
        cuts = 0
        while True:
            try:
                async with self._request(path, "application/json", message) as reply:
                    with envd.checking():
                        return json.loads(await _start_of(reply, envd.MAX_MESSAGE_BYTES))
            except Cut as cut:
                cuts = await self.recover(cut, cuts if repeatable else MAX_CUTS, revive=True)
                if not repeatable:
                    raise

    async def stream(
        self, path: str, message: object, user: str = ""
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The messages of one Connect stream. If it raises Cut, see `recover`."""
        held, ended = bytearray(), False
        async with self._request(path, "application/connect+json", message, user) as reply:
            async for piece in reply.content.iter_any():
                held += piece
                with envd.checking():
                    frames = [dict(frame) for frame in envd.take_frames(held)]
                    error = frames[-1].get("error") if frames else None
                    problem = error and (str(error["code"]), str(error["message"]))
                for frame in frames:
                    ended = not frame
                    if frame and "error" not in frame:
                        yield frame
                if problem:
                    raise Cut(problem[1]) if problem[0] == "unavailable" else Refused(*problem)
        if not ended:
            raise Cut(f"the connection to sandbox {self.id} closed early")

    async def tunnel(self, address: str, port: int) -> aiohttp.ClientWebSocketResponse:
        await self.thawed.wait()
        self._has_tunnelled = True
        url = self._gateway.url("/tunnel").with_query(address=address, port=port)
        headers = self._headers("application/octet-stream", "")
        try:
            return await self._gateway.http.ws_connect(url, headers=headers)
        except aiohttp.WSServerHandshakeError:
            if not await self._is_paused():
                raise
        await self.revive()
        return await self._gateway.http.ws_connect(url, headers=headers)

    @contextlib.asynccontextmanager
    async def _request(
        self, path: str, content_type: str, message: object, user: str = ""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Tries again only while the request cannot have reached envd."""
        gateway, patience = self._gateway, Patience(self._gateway)
        method, body = ("GET", None) if message is None else ("POST", json.dumps(message).encode())
        if body and "connect" in content_type:
            body = envd.FRAME_HEAD.pack(0, len(body)) + body
        while True:
            await self.thawed.wait()
            self.raise_if_over()
            headers = self._headers(content_type, user) | {"Keepalive-Ping-Interval": "50"}
            try:
                async with gateway.http.request(
                    method, gateway.url(path), data=body, headers=headers, allow_redirects=False
                ) as reply:
                    if reply.status == 200:
                        yield reply
                        return
                    content = await _start_of(reply, 4096)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                await patience.wait(gateway.silence(error))
                continue
            except aiohttp.ClientError as error:
                raise Cut(f"the connection to sandbox {self.id} broke ({error!r})") from None
            complaint = message_in(content) or f"the gateway answered {reply.status}"
            if reply.status not in (429, 502, 503, 504):
                raise Refused({404: "not_found", 409: "failed_precondition"}.get(reply.status, ""), complaint)
            if reply.status in (502, 504):
                raise Cut(complaint)
            try:
                await patience.wait(complaint)
            except Unavailable:
                await self.check()
                raise

    def _headers(self, content_type: str, user: str) -> dict[str, str]:
        return envd.headers(self.id, self.detail["envdAccessToken"], content_type, user)

    async def _is_paused(self) -> bool:
        return bool((await self.api("GET", ""))["state"] == "paused")


async def _start_of(reply: aiohttp.ClientResponse, most: int) -> bytes:
    body = b""
    while len(body) < most and (piece := await reply.content.read(most - len(body))):
        body += piece
    return body
