"""Running a command in a guest, through envd's public port. The guest is hostile: all it sends is bounded."""

import asyncio
import base64
import contextlib
import json
import struct
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httptools
from pydantic import Base64Bytes, BaseModel, Field, ValidationError

from aenv_core.errors import AenvError
from aenv_core.guest import ENVD_PORT, TOOLS_MOUNT
from aenv_nodelet.guests.guest import Guest

T = TypeVar("T")
# Takes "stdout" or "stderr", and what was written to it.
Output = Callable[[str, bytes], object]

MAX_FRAME_BYTES = 1 << 20
TOOLS_SHELL = f"{TOOLS_MOUNT}/bin/sh"
# With the name of a module of `aenv_envd.building` after it, runs that.
TOOLS_PYTHON = (f"{TOOLS_MOUNT}/bin/envd", "-ISB", "-m")
# An image's libraries are not for the tools' programs.
TOOLS_ENV = {"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}
_FRAME_HEAD = struct.Struct("!BI")


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    # Either may be empty, for the guest's default.
    user: str = ""
    cwd: str = ""
    env: dict[str, str] = field(default_factory=dict)


def in_login_shell(script: str, user: str = "", cwd: str = "") -> Command:
    """As the SDK runs a command."""
    return Command(["/bin/bash", "-l", "-c", script], user, cwd)


class _End(BaseModel):
    exit_code: int = Field(0, alias="exitCode")
    error: str = ""


class _Event(BaseModel):
    data: dict[str, Base64Bytes] = {}
    end: _End | None = None


class _Refusal(BaseModel):
    message: str


class _Frame(BaseModel):
    event: _Event = _Event()
    error: _Refusal | None = None


class _Reply:
    """Takes the parser's callbacks."""

    def __init__(self) -> None:
        self._body = bytearray()

    def on_body(self, data: bytes) -> None:
        self._body += data

    def next_frame(self) -> _Frame | None:
        if len(self._body) < _FRAME_HEAD.size:
            return None
        end = _FRAME_HEAD.size + _FRAME_HEAD.unpack_from(self._body)[1]
        if end > MAX_FRAME_BYTES:
            raise AenvError("envd's reply is malformed")
        if len(self._body) < end:
            return None
        frame = _Frame.model_validate_json(self._body[_FRAME_HEAD.size : end])
        del self._body[:end]
        return frame


async def run(
    guest: Guest,
    token: str,
    command: Command,
    output: Output = lambda *_: None,
    on_start: Callable[[], object] = lambda: None,
) -> str:
    """Returns how it failed, such as "exit status 1", or "" if it succeeded. Raises if that is not known.

    `on_start` is called, maybe more than once, when it runs. Cancelling leaves the command running.
    """
    process = {"cmd": command.argv[0], "args": command.argv[1:], "cwd": command.cwd, "envs": command.env}
    message = json.dumps({"process": process, "stdin": False}).encode()
    body = _FRAME_HEAD.pack(0, len(message)) + message
    head = (
        f"POST /process.Process/Start HTTP/1.1\r\nHost: envd\r\nX-Access-Token: {token}\r\n"
        f"Authorization: Basic {base64.b64encode(f'{command.user}:'.encode()).decode()}\r\n"
        f"Content-Type: application/connect+json\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    loop, reply = asyncio.get_running_loop(), _Reply()
    parser = httptools.HttpResponseParser(reply)
    try:
        with contextlib.closing(await guest.connect(ENVD_PORT)) as connection:
            await loop.sock_sendall(connection, head.encode() + body)
            while data := await loop.sock_recv(connection, 1 << 16):
                parser.feed_data(data)
                while frame := reply.next_frame():
                    if frame.error:
                        raise AenvError(frame.error.message[:2000])
                    on_start()
                    if end := frame.event.end:
                        return (end.error[:200] or f"exit status {end.exit_code}") if end.exit_code else ""
                    for stream in frame.event.data.keys() & {"stdout", "stderr"}:
                        output(stream, frame.event.data[stream])
                # A socket that always has data would never let another task run.
                await asyncio.sleep(0)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade, ValidationError):
        raise AenvError("envd's reply is malformed") from None
    except OSError as error:
        raise AenvError(f"the connection to envd broke: {error.strerror}") from None
    raise AenvError("envd hung up before the command had ended")


async def unless_it_ends(guest: Guest, work: Coroutine[Any, Any, T]) -> T:
    """A guest that dies may leave its connections silent and open."""
    working, ending = asyncio.create_task(work), asyncio.create_task(guest.machine.wait())
    try:
        await asyncio.wait([working, ending], return_when=asyncio.FIRST_COMPLETED)
        if ending.done():
            raise AenvError(f"its sandbox ended: {ending.result().detail}")
        return working.result()
    finally:
        working.cancel()
        ending.cancel()
        await asyncio.gather(working, ending, return_exceptions=True)
