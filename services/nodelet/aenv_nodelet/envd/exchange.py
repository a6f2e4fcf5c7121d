"""One request to envd's public port, streamed both ways."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Protocol

import h11
from pydantic import BaseModel, ValidationError

from aenv_core import errors
from aenv_core.errors import AenvError, WrongState
from aenv_core.guest import ENVD_PORT

DIAL_SECONDS = 20
_READ_BYTES = 1 << 16
_KINDS: dict[str | int, type[AenvError]] = {
    **dict.fromkeys((400, 401, 403, 413, 431), errors.InvalidArgument),
    **dict.fromkeys(("invalid_argument", "unauthenticated", "permission_denied"), errors.InvalidArgument),
    **dict.fromkeys((404, "not_found"), errors.NotFound),
    **dict.fromkeys((429, 507, "resource_exhausted"), errors.NoCapacity),
    "deadline_exceeded": errors.TimedOut,
}


class Reachable(Protocol):
    """A guest, as far as a request needs one."""

    stopped: bool
    # Each of these is called when the guest is stopped.
    connections: set[Callable[[], object]]

    def check(self) -> None:
        """Raises if what the guest sends from now on is no result to go by."""

    async def connect(self, port: int) -> socket.socket: ...

    def deadline(self, seconds: float, problem: str) -> contextlib.AbstractAsyncContextManager[object]: ...


class Refusal(BaseModel):
    # An HTTP status, or a code of the Connect protocol.
    code: str | int = ""
    message: str

    def error(self) -> AenvError:
        return _KINDS.get(self.code, AenvError)(self.message[:2000])


async def exchange(
    guest: Reachable,
    token: str,
    target: str,
    headers: Mapping[str, str],
    body: bytes | AsyncIterator[bytes] | None,
) -> AsyncGenerator[bytes, None]:
    """A POST if there is a body, and otherwise a GET. Yields the body of a reply that is no refusal."""
    http = h11.Connection(h11.CLIENT)
    fields = {"Host": "envd", "Connection": "close", "X-Access-Token": token, **headers}
    if body:
        fields |= (
            {"Content-Length": str(len(body))}
            if isinstance(body, bytes)
            else {"Transfer-Encoding": "chunked"}
        )
    try:
        async with guest.deadline(DIAL_SECONDS, "envd did not answer"):
            reader, writer = await asyncio.open_connection(sock=await guest.connect(ENVD_PORT))
        guest.connections.add(hang_up := writer.transport.abort)
        try:
            if guest.stopped:
                raise ConnectionAbortedError
            writer.write(
                http.send(
                    h11.Request(method="POST" if body else "GET", target=target, headers=[*fields.items()])
                )
            )
            if isinstance(body, bytes):
                writer.write(http.send(h11.Data(body)))
            elif body:
                with contextlib.suppress(ConnectionError):  # it may have refused already
                    await _send(http, writer, body)
            async with contextlib.aclosing(_receive(guest, http, reader)) as reply:
                async for data in reply:
                    yield data
        finally:
            guest.connections.discard(hang_up)
            hang_up()
    except (OSError, h11.RemoteProtocolError, ValidationError) as error:
        if guest.stopped:
            raise WrongState("the sandbox was paused or has ended") from None
        cause = error.strerror if isinstance(error, OSError) else "its reply is malformed or cut short"
        raise AenvError(f"cannot talk to envd: {cause}") from None


async def _send(http: h11.Connection, writer: asyncio.StreamWriter, body: AsyncIterator[bytes]) -> None:
    async for data in body:
        if writer.is_closing():
            return
        if data:
            writer.write(http.send(h11.Data(data)))
            await writer.drain()
    if not writer.is_closing():
        writer.write(http.send(h11.EndOfMessage()))


async def _receive(
    guest: Reachable, http: h11.Connection, reader: asyncio.StreamReader
) -> AsyncGenerator[bytes, None]:
    refused, refusal = False, b""
    while not isinstance(event := http.next_event(), h11.EndOfMessage) and len(refusal) < _READ_BYTES:
        if event is h11.NEED_DATA:
            http.receive_data(await reader.read(_READ_BYTES))
            guest.check()
            # A socket that always has data would never let another task run.
            await asyncio.sleep(0)
        elif isinstance(event, h11.Response):
            refused = event.status_code != 200
        elif isinstance(event, h11.Data) and refused:
            refusal += event.data
        elif isinstance(event, h11.Data):
            yield bytes(event.data)
        elif not isinstance(event, h11.InformationalResponse):
            raise ConnectionResetError(0, "it hung up")
    if refused:
        raise Refusal.model_validate_json(refusal).error()
