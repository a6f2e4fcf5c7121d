"""Running a command in a guest, through envd's public port."""

import base64
import contextlib
import json
import struct
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pydantic import Base64Bytes, BaseModel, Field, ValidationError

from aenv_core.errors import AenvError
from aenv_core.guest import TOOLS_MOUNT
from aenv_core.v1.guest_pb2 import CommandEvent
from aenv_nodelet.envd.exchange import Reachable, Refusal, exchange

# Takes "stdout" or "stderr", and what was written to it.
Output = Callable[[str, bytes], object]

MAX_FRAME_BYTES = 1 << 20
TOOLS_SHELL = f"{TOOLS_MOUNT}/bin/sh"
# With the name of a module of `aenv_envd.building` after it, runs that.
TOOLS_PYTHON = (f"{TOOLS_MOUNT}/bin/envd", "-ISB", "-m")
# An image's libraries are not for the tools' programs.
TOOLS_ENV = {"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}
FRAME_HEAD = struct.Struct("!BI")
# The Connect protocol allows ten digits.
_MAX_TIMEOUT_MS = 10**10 - 1


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    # Either may be empty, for the guest's default.
    user: str = ""
    cwd: str = ""
    env: dict[str, str] = field(default_factory=dict)
    tag: str = ""


def in_login_shell(script: str, user: str = "", cwd: str = "", tag: str = "") -> Command:
    """As the SDK runs a command."""
    return Command(["/bin/bash", "-l", "-c", script], user, cwd, tag=tag)


class _End(BaseModel):
    exit_code: int = Field(0, alias="exitCode", ge=-(1 << 31), lt=1 << 31)
    error: str = ""


class _Start(BaseModel):
    pid: int = Field(ge=0, lt=1 << 32)


class _Event(BaseModel):
    start: _Start | None = None
    data: dict[str, Base64Bytes] = {}
    end: _End | None = None


class Frame(BaseModel):
    event: _Event = _Event()
    error: Refusal | None = None

    def events(self) -> Iterator[CommandEvent]:
        if start := self.event.start:
            yield CommandEvent(pid=start.pid)
        if stdout := self.event.data.get("stdout"):
            yield CommandEvent(stdout=stdout)
        if stderr := self.event.data.get("stderr"):
            yield CommandEvent(stderr=stderr)
        if end := self.event.end:
            yield CommandEvent(exit=CommandEvent.Exit(code=end.exit_code, error=end.error[:200]))


async def follow(
    guest: Reachable, token: str, command: Command, timeout_seconds: int = 0
) -> AsyncGenerator[CommandEvent, None]:
    """Its pid, its output and then its exit, or an error. Closing this leaves the command running."""
    process = {"cmd": command.argv[0], "args": command.argv[1:], "cwd": command.cwd, "envs": command.env}
    message = json.dumps({"process": process, "stdin": False, "tag": command.tag}).encode()
    headers = {
        "Authorization": f"Basic {base64.b64encode(f'{command.user}:'.encode()).decode()}",
        "Content-Type": "application/connect+json",
    }
    headers |= (
        {"Connect-Timeout-Ms": str(min(timeout_seconds * 1000, _MAX_TIMEOUT_MS))} if timeout_seconds else {}
    )
    body, received = FRAME_HEAD.pack(0, len(message)) + message, bytearray()
    async with contextlib.aclosing(exchange(guest, token, "/process.Process/Start", headers, body)) as reply:
        async for data in reply:
            received += data
            while frame := take_frame(received):
                if frame.error:
                    raise frame.error.error()
                for event in frame.events():
                    yield event
                if frame.event.end:
                    return
    raise AenvError("envd hung up before the command had ended")


async def run(
    guest: Reachable,
    token: str,
    command: Command,
    output: Output = lambda *_: None,
    on_start: Callable[[], object] = lambda: None,
) -> str:
    """Returns how it failed, such as "exit status 1", or "" if it succeeded. Raises if that is not known.

    `on_start` is called when it runs. Cancelling leaves the command running.
    """
    try:
        async with contextlib.aclosing(follow(guest, token, command)) as events:
            async for event in events:
                if event.HasField("pid"):
                    on_start()
                elif not event.HasField("exit"):
                    output("stdout" if event.stdout else "stderr", event.stdout or event.stderr)
    except AenvError as error:
        # Its kind is the guest's word, and would pass for the node's.
        raise AenvError(str(error)) from None
    return (event.exit.error or f"exit status {event.exit.code}") if event.exit.code else ""


def take_frame(received: bytearray) -> Frame | None:
    if len(received) < FRAME_HEAD.size:
        return None
    end = FRAME_HEAD.size + FRAME_HEAD.unpack_from(received)[1]
    if len(received) < end <= MAX_FRAME_BYTES:
        return None
    try:
        frame = Frame.model_validate_json(received[FRAME_HEAD.size : end])
    except ValidationError:
        raise AenvError("envd's reply is malformed") from None
    del received[:end]
    return frame
