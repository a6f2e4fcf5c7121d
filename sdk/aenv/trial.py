"""A trial's sandbox: an `AsyncSandbox` that lives as long as its client, with processes as Docker has them.

E2B's commands go through a login shell, decode their output and end with their stream, so these talk to envd
themselves. As in the client, only the events or a gateway that does not answer make a `PlatformFault`.
The Harbor environment is built on this, which itself needs no Harbor.
"""

import asyncio
import base64
import contextlib
import functools
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

import e2b
import httpx

from aenv import AsyncSandbox, ClusterFull, ClusterUnavailable, PlatformFault
from aenv.cluster import prepare_transports
from aenv.guard import PATIENCE_SECONDS, RETRY_SECONDS
from aenv_cli.client import envd
from aenv_cli.client.api import CONNECT_SECONDS, FULL
from aenv_cli.client.login import Login
from aenv_core.errors import AenvError
from aenv_core.guest import TOOLS_MOUNT

T = TypeVar("T")

# How long a sandbox outlives a client that has crashed.
LEASE_SECONDS = 300
_QUOTED_BYTES = 2000
# The ends that a guest brings on itself. It can neither kill its sandbox nor let the lease run out.
_OWN_ENDS = ("out_of_memory", "guest_crashed")
# Loading the authorities takes long enough to hold up other trials.
_tls = functools.cache(Login.tls)


class NotStarted(AenvError):
    """envd refused to start a process, as for a user or a folder that the sandbox lacks."""


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    user: str = ""
    cwd: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    # Those of the sandbox's variables that the process does not get.
    unset: Sequence[str] = ()
    tag: str = ""
    stdin: bool = False

    @classmethod
    def of_tools(cls, script: str, *arguments: str, stdin: bool = False) -> Self:
        """A script for the tools drive's BusyBox, as root, so that it needs nothing of the image."""
        argv = [f"{TOOLS_MOUNT}/bin/sh", "-ec", script, "sh", *arguments]
        env, unset = {"PATH": f"{TOOLS_MOUNT}/bin"}, ["LD_PRELOAD", "LD_LIBRARY_PATH"]
        return cls(argv, "0:0", "/", env, unset, stdin=stdin)


class Running(Protocol):
    @property
    def exit_code(self) -> int: ...
    def output(self) -> AsyncIterator[tuple[str, bytes]]: ...
    async def write(self, data: bytes) -> bool: ...
    async def close_input(self) -> bool: ...
    async def kill(self) -> None: ...


class Runner(Protocol):
    """A `Sandbox`, or one service of several."""

    def start(self, command: Command) -> contextlib.AbstractAsyncContextManager[Running]: ...
    async def check(self) -> str: ...


class Sandbox:
    def __init__(self, login: Login) -> None:
        self.id = ""
        self._login = login
        self._client: AsyncSandbox | None = None
        self._fault = ""
        self._renewing: asyncio.Task[None] | None = None
        # A pool of its own, since httpx scans its whole pool for each request.
        self._http = httpx.AsyncClient(
            base_url=login.url,
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None),
            verify=_tls(login),
            trust_env=not login.is_local,
        )

    async def create(self, spec: Mapping[str, object], on_full: Callable[[], None]) -> None:
        """Waits for room for any time."""
        order = {**spec, "timeout": LEASE_SECONDS, "autoPause": False}
        prepare_transports(self._login.authorities)
        # Only this call may be silent for any time.
        options = e2b.ApiParams(
            api_url=self._login.url, api_key=self._login.key, request_timeout=0, retries=0
        )
        self._client = await _patiently(lambda: AsyncSandbox.create_from(order, **options), on_full)
        self._client.connection_config.request_timeout = PATIENCE_SECONDS
        self.id, self._renewing = self._client.sandbox_id, asyncio.create_task(self._renew())

    async def aclose(self) -> None:
        """Kills the sandbox. If that fails, the end of its lease does."""
        try:
            if self._renewing:
                self._renewing.cancel()
                with contextlib.suppress(AenvError, TimeoutError):
                    async with asyncio.timeout(CONNECT_SECONDS):
                        await _patiently(self._made.kill)
        finally:
            await self._http.aclose()

    async def set_egress(self, policy: Mapping[str, list[str]]) -> None:
        update = e2b.SandboxNetworkUpdate(
            deny_out=policy.get("denyOut", []), allow_out=policy.get("allowOut", [])
        )
        async with self._blaming():
            await _patiently(lambda: self._made.update_network(update))

    async def check(self) -> str:
        """Raises if the platform has broken the sandbox. Returns the reason if the guest has ended it."""
        if not self._fault:
            try:
                events = await self._made.check()
            except PlatformFault as fault:
                self._fault = str(fault)
            else:
                reason = next((event.reason for event in events if event.reason), "")
                if reason in ("", *_OWN_ENDS) and not (events and events[-1].type == "paused"):
                    return reason
                self._fault = f"the platform broke sandbox {self.id}: {events[-1]}"
        raise PlatformFault(self._fault)

    @property
    def _made(self) -> AsyncSandbox:
        assert self._client
        return self._client

    @contextlib.asynccontextmanager
    async def start(self, command: Command) -> AsyncIterator["Process"]:
        """The process runs on after the block, as one of `docker exec` does when its client has gone."""
        program, *arguments = command.argv
        config = {"cmd": program, "args": arguments, "cwd": command.cwd}
        variables = {"envs": dict(command.env), "unsetEnvs": command.unset}
        message = json.dumps({"process": config | variables, "tag": command.tag, "stdin": command.stdin})
        content = envd.FRAME_HEAD.pack(0, len(message)) + message.encode()
        async with self._blaming():
            try:
                reply = await self._to_envd("Start", "application/connect+json", content, command.user)
            except httpx.HTTPError as error:
                # The gateway answers for a guest that does not. A request that it lost leaves no event.
                raise PlatformFault(self._silence(error)) from None
            async with contextlib.aclosing(reply), contextlib.aclosing(_events(reply)) as events:
                with envd.checking():
                    pid = int((await anext(events))["start"]["pid"])
                yield Process(functools.partial(self._tell, pid), events)

    async def _tell(self, pid: int, method: str, fields: Mapping[str, object]) -> bool:
        content = json.dumps({"process": {"pid": pid}, **fields}).encode()
        async with contextlib.aclosing(await self._to_envd(method, "application/json", content)) as reply:
            if reply.is_success:
                await _start_of(reply)
            return reply.is_success

    async def _to_envd(
        self, method: str, content_type: str, content: bytes, user: str = ""
    ) -> httpx.Response:
        """Tries again only while the request cannot have reached envd."""
        token = self._made.connection_config.sandbox_headers["X-Access-Token"]
        headers = envd.headers(self.id, token, content_type, user) | {"Keepalive-Ping-Interval": "50"}
        request = self._http.build_request(
            "POST", f"/process.Process/{method}", headers=headers, content=content
        )
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                reply = await self._http.send(request, stream=True)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                if time.monotonic() > deadline:
                    raise PlatformFault(self._silence(error)) from None
            else:
                if reply.status_code not in (429, 503):
                    return reply
                async with contextlib.aclosing(reply):
                    complaint = await _start_of(reply)
                if FULL not in complaint and time.monotonic() > deadline:
                    raise AenvError(f"cannot reach sandbox {self.id}: {complaint}")
                await self.check()
            await asyncio.sleep(RETRY_SECONDS)

    def _silence(self, error: httpx.HTTPError) -> str:
        return f"no answer from {self._login.url} ({error!r}): {self._login.cure}"

    @contextlib.asynccontextmanager
    async def _blaming(self) -> AsyncIterator[None]:
        if self._fault:
            await self.check()
        try:
            yield
        except (AenvError, httpx.HTTPError) as error:
            if isinstance(error, PlatformFault):
                self._fault = self._fault or str(error)
            if reason := await self.check():
                raise AenvError(f"sandbox {self.id} has ended by its own doing, as {reason}") from None
            if isinstance(error, httpx.HTTPError):
                raise AenvError(f"the connection to sandbox {self.id} broke ({error!r})") from None
            raise

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 10)
            # If the sandbox has ended, the next use of it says so.
            with contextlib.suppress(AenvError):
                await _patiently(lambda: self._made.set_timeout(LEASE_SECONDS))


async def _patiently(call: Callable[[], Awaitable[T]], on_full: Callable[[], None] | None = None) -> T:
    """Harbor retries a trial by its error's name, so what it gets is a plain PlatformFault."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return await call()
        except (ClusterFull, ClusterUnavailable, httpx.TimeoutException) as trouble:
            if on_full and isinstance(trouble, ClusterFull):
                on_full()
                deadline = time.monotonic() + PATIENCE_SECONDS
            if time.monotonic() > deadline:
                raise PlatformFault(str(trouble)) from None
        except (e2b.SandboxException, e2b.AuthenticationException) as error:
            raise AenvError(str(error)) from None
        await asyncio.sleep(RETRY_SECONDS)


@dataclass
class Process:
    _tell: Callable[[str, Mapping[str, object]], Awaitable[bool]]
    _events: AsyncIterator[dict[str, Any]]
    # As a shell gives it. It is set when `output` ends.
    exit_code: int = 0

    async def output(self) -> AsyncIterator[tuple[str, bytes]]:
        """Pieces of `stdout` and `stderr`, until the process ends."""
        ended = False
        async for event in self._events:
            with envd.checking():
                pieces = [(name, base64.b64decode(data)) for name, data in event.get("data", {}).items()]
                if "end" in event:
                    ended, self.exit_code = True, envd.exit_code(event["end"])
            for piece in pieces:
                yield piece
        if not ended:
            raise AenvError("the sandbox closed the connection before the command had ended")

    async def write(self, data: bytes) -> bool:
        """False if the process reads no more."""
        return await self._tell("SendInput", {"input": {"stdin": base64.b64encode(data).decode()}})

    async def close_input(self) -> bool:
        return await self._tell("CloseStdin", {})

    async def kill(self) -> None:
        await self._tell("SendSignal", {"signal": "SIGNAL_SIGKILL"})


async def _events(reply: httpx.Response) -> AsyncGenerator[dict[str, Any], None]:
    if not reply.is_success:
        raise AenvError(f"cannot start the command: {await _start_of(reply)}")
    held, has_started = bytearray(), False
    async for piece in reply.aiter_raw():
        held += piece
        with envd.checking():
            messages = [dict(message) for message in envd.take_frames(held)]
            complaints = [str(message["error"]["message"]) for message in messages if "error" in message]
        for message in messages:
            if "event" in message:
                has_started = True
                yield message["event"]
        if complaints:
            raise (AenvError if has_started else NotStarted)(complaints[0])
    if not has_started:
        raise AenvError("the sandbox closed the connection before the command had started")


async def _start_of(reply: httpx.Response) -> str:
    """No more of a body than an error takes."""
    body = b""
    async for piece in reply.aiter_raw():
        if len(body := body + piece) > _QUOTED_BYTES:
            break
    return body[:_QUOTED_BYTES].decode(errors="replace")
