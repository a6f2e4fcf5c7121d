"""A sandbox's envd, reached through the gateway. Its replies are checked, since the guest may be hostile."""

import base64
import contextlib
import json
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aenv_cli.client import route
from aenv_cli.client.api import Api
from aenv_core.errors import AenvError, InvalidArgument, NotFound
from aenv_core.guest import ENVD_PORT

FRAME_HEAD = struct.Struct(">BI")
MAX_MESSAGE_BYTES = 1 << 20
# How far ahead a sandbox's deadline is kept while a verb works in it.
HOLD_SECONDS = 60
# envd names a signal as Linux's strsignal does, which this host's may not.
_SIGNALS = {
    "hangup": 1,
    "interrupt": 2,
    "quit": 3,
    "illegal instruction": 4,
    "trace/breakpoint trap": 5,
    "aborted": 6,
    "bus error": 7,
    "floating point exception": 8,
    "killed": 9,
    "user defined signal 1": 10,
    "segmentation fault": 11,
    "user defined signal 2": 12,
    "broken pipe": 13,
    "alarm clock": 14,
    "terminated": 15,
    "cpu time limit exceeded": 24,
    "file size limit exceeded": 25,
}
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@contextlib.contextmanager
def attach(api: Api, sandbox_id: str) -> Iterator["Envd"]:
    """Resumes the sandbox if it is paused, and keeps it from expiring within the block."""
    sandbox = api.call("POST", route("/v2/sandboxes/{}/connect", sandbox_id), {"timeout": HOLD_SECONDS})
    done = threading.Event()

    def hold() -> None:
        while not done.wait(HOLD_SECONDS / 3):
            with contextlib.suppress(AenvError):  # if it has stopped, the work in it says so
                api.call("POST", route("/sandboxes/{}/refreshes", sandbox_id), {"duration": HOLD_SECONDS})

    threading.Thread(target=hold, daemon=True).start()
    try:
        yield Envd(api, sandbox["sandboxID"], sandbox.get("envdAccessToken") or "")
    finally:
        done.set()


@dataclass(frozen=True)
class Envd:
    api: Api
    sandbox_id: str
    token: str

    def call(self, method: str, message: object, user: str = "") -> dict[str, Any]:
        content, headers = json.dumps(message), self._headers("application/json", user)
        with self.api.stream("POST", f"/{method}", headers=headers, content=content) as reply, checking():
            return dict(json.loads(b"".join(_bounded(reply.iter_raw()))))

    def stat(self, path: str, user: str) -> "Entry | None":
        try:
            reply = self.call("filesystem.Filesystem/Stat", {"path": path}, user)
        except NotFound:
            return None
        with checking():
            entry = reply["entry"]
            return Entry(str(entry["path"]), entry.get("type") == "FILE_TYPE_DIRECTORY", int(entry["size"]))

    def start(
        self,
        argv: Sequence[str],
        *,
        user: str = "",
        cwd: str = "",
        env: Mapping[str, str] = {},
        size: tuple[int, int] | None = None,
    ) -> "Process":
        """Runs a program with no shell and no timeout; on a terminal if there is a `size`."""
        config = {"cmd": argv[0], "args": argv[1:], "envs": env, "cwd": cwd}
        request = json.dumps({"process": config, "stdin": True, "pty": _pty(size) if size else None}).encode()
        events = self._events(FRAME_HEAD.pack(0, len(request)) + request, user)
        with checking():
            return Process(self, int(next(events)["start"]["pid"]), bool(size), events)

    def _headers(self, content_type: str, user: str) -> dict[str, str]:
        return headers(self.sandbox_id, self.token, content_type, user)

    def _events(self, request: bytes, user: str) -> Iterator[dict[str, Any]]:
        headers = self._headers("application/connect+json", user) | {"Keepalive-Ping-Interval": "50"}
        with self.api.stream("POST", "/process.Process/Start", headers=headers, content=request) as reply:
            for message in frames(reply.iter_raw()):
                if "error" in message:
                    kind = InvalidArgument if message["error"]["code"] == "invalid_argument" else AenvError
                    raise kind(message["error"]["message"])
                yield message.get("event", {})
        raise AenvError(f"the connection to sandbox {self.sandbox_id} closed before the command ended")


def headers(sandbox_id: str, token: str, content_type: str, user: str) -> dict[str, str]:
    found = {
        "E2b-Sandbox-Id": sandbox_id,
        "E2b-Sandbox-Port": str(ENVD_PORT),
        "X-Access-Token": token,
        "Content-Type": content_type,
        "Accept-Encoding": "identity",
    }
    if user:
        found["Authorization"] = f"Basic {base64.b64encode(f'{user}:'.encode(errors='replace')).decode()}"
    return found


@dataclass(frozen=True)
class Entry:
    path: str
    # Or a link to one.
    is_folder: bool
    size: int


@dataclass
class Process:
    envd: Envd
    pid: int
    has_terminal: bool
    _events: Iterator[dict[str, Any]]
    # These two are set when `output` ends. The code is as a shell gives it.
    exit_code: int = 0
    out_of_memory: bool = False

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Pieces of `stdout`, `stderr` or `pty`, until the process ends."""
        with checking():
            for event in self._events:
                for name, data in event.get("data", {}).items():
                    yield name, base64.b64decode(data)
                if (end := event.get("end")) is not None:
                    self.exit_code = exit_code(end)
                    self.out_of_memory = is_for_memory(end)
                    return

    def write(self, data: bytes) -> bool:
        """Returns once the process's pipe has taken it, or False if the process reads no more."""
        piece = {"pty" if self.has_terminal else "stdin": base64.b64encode(data).decode()}
        try:
            return self._tell("SendInput", input=piece)
        except AenvError as error:
            if str(error).startswith("cannot send input"):
                return False
            raise

    def close_input(self) -> None:
        self._tell("CloseStdin")

    def resize(self, size: tuple[int, int]) -> None:
        self._tell("Update", pty=_pty(size))

    def end(self, *, gently: bool = False) -> None:
        """Signals the process and its descendants, if the sandbox can still be reached."""
        with contextlib.suppress(AenvError):
            self._tell("SendSignal", signal="SIGNAL_SIGTERM" if gently else "SIGNAL_SIGKILL")

    def _tell(self, method: str, **fields: object) -> bool:
        try:
            self.envd.call(f"process.Process/{method}", {"process": {"pid": self.pid}, **fields})
        except NotFound:
            return False
        return True


def exit_code(end: Mapping[str, Any]) -> int:
    """Of an end event, as a shell gives it."""
    code, name = int(end.get("exitCode", 0)), end.get("status", "").removeprefix("signal: ")
    return min(code, 255) if code >= 0 else 128 + _SIGNALS.get(name, 127)


def is_for_memory(end: Mapping[str, Any]) -> bool:
    """Whether an end event is that of a process which the kernel killed for want of memory."""
    return str(end.get("error", "")).endswith("(out of memory)")


def frames(pieces: Iterable[bytes]) -> Iterator[Any]:
    """The messages of a Connect stream, however it is cut up."""
    held = bytearray()
    for piece in pieces:
        held += piece
        yield from take_frames(held)


def take_frames(held: bytearray) -> Iterator[Any]:
    """Removes the messages that have come whole."""
    while len(held) >= FRAME_HEAD.size:
        _, size = FRAME_HEAD.unpack_from(held)
        if size > MAX_MESSAGE_BYTES:
            raise ValueError("a message is over 1 MiB")
        if len(held) < (end := FRAME_HEAD.size + size):
            break
        yield json.loads(held[FRAME_HEAD.size : end])
        del held[:end]


def _bounded(pieces: Iterable[bytes]) -> Iterator[bytes]:
    left = MAX_MESSAGE_BYTES
    for piece in pieces:
        if (left := left - len(piece)) < 0:
            raise ValueError("a message is over 1 MiB")
        yield piece


def _pty(size: tuple[int, int]) -> dict[str, object]:
    return {"size": {"cols": size[0], "rows": size[1]}}


@contextlib.contextmanager
def checking() -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise AenvError(f"the sandbox's envd sent a malformed reply ({error!r:.200})") from None
