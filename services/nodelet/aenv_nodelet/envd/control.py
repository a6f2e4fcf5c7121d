"""The nodelet's side of envd's control port."""

import asyncio
import contextlib
import json
import re
import secrets
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self, TypeVar

from pydantic import Base64Bytes, BaseModel, Field, TypeAdapter, ValidationError

from aenv_core.errors import AenvError, InvalidArgument
from aenv_core.guest import CONTROL_PORT
from aenv_core.ids import new_token
from aenv_core.v1.sandbox_pb2 import LogEntry, Membership, Metric
from aenv_core.v1.store_pb2 import AttachedDrive, Recipe
from aenv_nodelet.network.node import Slot

MAX_HEAD_BYTES = 8192
MAX_REPLY_BYTES = 2 << 20
Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Identity:
    sandbox_id: str
    template_id: str
    # Empty: envd asks for none.
    access_token: str
    env: dict[str, str] = field(default_factory=dict)
    # envd changes none of the image's files.
    bare: bool = False
    membership: Membership = field(default_factory=Membership)

    @classmethod
    def nobody(cls, *, bare: bool = False) -> Self:
        """For a guest that is no sandbox. Only the node knows its token."""
        return cls(sandbox_id="", template_id="", access_token=new_token(), bare=bare)


class Usage(BaseModel):
    cpu_count: int = Field(ge=0, le=4096)
    cpu_used_pct: float = Field(ge=0, allow_inf_nan=False)
    mem_total: Count
    mem_used: Count
    mem_cache: Count
    disk_total: Count
    disk_used: Count
    # Since its last restore, and in bytes. The envd in an older snapshot gives neither.
    oom_kills: int = Field(0, ge=0, lt=1 << 32)
    refaulted: Count = 0

    def metric(self) -> Metric:
        metric = Metric(
            cpu_count=self.cpu_count,
            cpu_used_percent=self.cpu_used_pct,
            memory_total_bytes=self.mem_total,
            memory_used_bytes=self.mem_used,
            memory_cache_bytes=self.mem_cache,
            disk_total_bytes=self.disk_total,
            disk_used_bytes=self.disk_used,
        )
        metric.time.GetCurrentTime()
        return metric


class Activity(BaseModel):
    # It has a request, a command, a connection out or a process that wants the CPU.
    busy: bool
    cpu_ms: Count
    # Until the first timer that is no server's idle tick; None if there is none. Unless envd says, it is now.
    timer_ms: Count | None = 0
    ticks: bool = False
    # How far the guest's clock was off when it was last restored.
    behind_ms: Count = 0


class Memory(BaseModel):
    """In bytes, and as a microVM's kernel claims."""

    total: Count
    free: Count
    available: Count
    # The page cache, how much it has grown since the guest's restore, and whether its cold pages are being
    # dropped. The envd in an older snapshot gives none of these.
    cache: Count = 0
    new_cache: Count = 0
    reclaiming: bool = False

    @property
    def used(self) -> int:
        return self.total - self.free


class Outcome(BaseModel):
    """How a command is doing."""

    pid: int
    # By stream.
    tails: dict[str, Base64Bytes] = {}
    # 0 while it runs.
    ended_ns: Count = 0
    exit_code: int | None = Field(None, ge=-(1 << 31), lt=1 << 31)
    error: str = ""
    forgotten: bool = False


class Exit(BaseModel):
    """Of the main process."""

    run: Count
    status: str = Field(max_length=100)


class _Timeless(BaseModel):
    timeless: bool


class _FreeSpace(BaseModel):
    extents: list[tuple[Count, Count]]


class _Line(BaseModel):
    time_ns: Count = Field(alias="timeNs")
    level: Literal["debug", "info", "warn", "error"]
    message: str


_LINES = TypeAdapter(list[_Line])
_OUTCOMES = TypeAdapter(list[Outcome])


class Envd:
    """The caller sets the deadlines."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    async def init(
        self,
        identity: Identity,
        recipe: Recipe,
        *,
        restored: bool,
        thawed: bool = False,
        drives: Iterable[tuple[str, AttachedDrive]] = (),
    ) -> None:
        """Waits for envd to listen, which it does at once after a restore. `drives` names their devices."""
        began = time.monotonic()
        while True:
            try:
                connection = await self._slot.connect(CONTROL_PORT)
                break
            except OSError:
                await asyncio.sleep(min(0.002 + (time.monotonic() - began) / 20, 0.5))
        body = {
            "sandboxID": identity.sandbox_id,
            "templateID": identity.template_id,
            "accessToken": identity.access_token,
            "env": {**recipe.env, **identity.env},
            "user": recipe.user,
            "workdir": recipe.workdir,
            "timeNs": time.time_ns(),
            "entropy": secrets.token_hex(64),
            "restored": restored,
            "thawed": thawed,
            "bare": identity.bare,
            "drives": [
                {"device": name, "mountPath": it.mount_path, "subPath": it.sub_path, "writable": it.writable}
                for name, it in drives
            ],
        }
        await _exchange(connection, "POST /init", body)

    async def set_clock(self) -> None:
        await _exchange(await self._connect(), "POST /clock", {"timeNs": time.time_ns()})

    async def set_addresses(self, old: Sequence[str], new: Sequence[str]) -> None:
        await _exchange(await self._connect(), "POST /addresses", {"old": list(old), "new": list(new)})

    async def sync(self) -> None:
        await _exchange(await self._connect(), "POST /sync")

    async def free_space(self, disk: str, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        body = {"disk": disk, "spans": [{"start": start, "end": end} for start, end in spans]}
        reply = await _exchange(await self._connect(), "POST /free-space", body)
        try:
            return _FreeSpace.model_validate_json(reply).extents
        except ValidationError:
            raise AenvError("envd's list of free space is malformed") from None

    async def usage(self) -> Usage:
        return await self._get("/metrics", Usage)

    async def activity(self) -> Activity:
        return await self._get("/activity", Activity)

    async def is_timeless(self) -> bool:
        return (await self._get("/timeless", _Timeless)).timeless

    async def await_exit(self, after_run: int) -> Exit:
        """Waits for any time. envd does not count the request as work."""
        return await self._get(f"/exit?after={after_run}", Exit)

    async def memory(self) -> Memory:
        return await self._get("/memory", Memory)

    async def reclaim(self, seconds: int) -> None:
        """Has the guest drop the page cache that it has not used for that long, until it is told 0."""
        await _exchange(await self._connect(), "POST /reclaim", {"seconds": seconds})

    async def logs(self, since_ns: int) -> list[LogEntry]:
        try:
            lines = _LINES.validate_json(
                await _exchange(await self._connect(), f"GET /logs?since={since_ns}")
            )
        except ValidationError:
            raise AenvError("envd's log is malformed") from None
        entries = [LogEntry(level=line.level, source="envd", message=line.message[:4096]) for line in lines]
        for entry, line in zip(entries, lines, strict=True):
            entry.time.FromNanoseconds(line.time_ns)
        return entries

    async def outcomes(self, pids: Iterable[int], tail_bytes: int) -> list[Outcome]:
        body = {"commands": [{"pid": pid} for pid in pids], "tailBytes": tail_bytes}
        try:
            return _OUTCOMES.validate_json(await _exchange(await self._connect(), "POST /outcomes", body))
        except ValidationError:
            raise AenvError("envd's list of outcomes is malformed") from None

    async def relay(self, port: int) -> socket.socket:
        """A connection to a port on the guest's loopback. Raises OSError if nothing listens there."""
        connection = await self._slot.connect(CONTROL_PORT)
        loop = asyncio.get_running_loop()
        try:
            await loop.sock_sendall(connection, f"CONNECT {port} HTTP/1.1\r\n\r\n".encode())
            head = b""
            # A byte at a time, since what follows the head is the server's.
            while not head.endswith(b"\r\n\r\n") and len(head) < 512:
                if not (byte := await loop.sock_recv(connection, 1)):
                    break
                head += byte
            if not (head.startswith(b"HTTP/1.1 200") and head.endswith(b"\r\n\r\n")):
                raise ConnectionRefusedError
        except BaseException:
            connection.close()
            raise
        return connection

    async def _get(self, path: str, model: type[Model]) -> Model:
        try:
            return model.model_validate_json(await _exchange(await self._connect(), f"GET {path}"))
        except ValidationError:
            raise AenvError(f"envd's reply to GET {path} is malformed") from None

    async def _connect(self) -> socket.socket:
        try:
            return await self._slot.connect(CONTROL_PORT)
        except OSError as error:
            raise AenvError(f"envd does not answer: {error.strerror}") from None


async def _exchange(connection: socket.socket, request: str, body: object = None) -> bytes:
    payload = b"" if body is None else json.dumps(body).encode()
    head = f"{request} HTTP/1.1\r\nHost: envd\r\nContent-Length: {len(payload)}\r\nConnection: close\r\n\r\n"
    with contextlib.ExitStack() as stack:
        stack.callback(connection.close)
        try:
            reader, writer = await asyncio.open_connection(sock=connection, limit=MAX_HEAD_BYTES)
            stack.pop_all()
            stack.callback(writer.transport.abort)
            writer.write(head.encode() + payload)
            reply = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"\r\ncontent-length: *([0-9]{1,12})\r\n", reply, re.IGNORECASE)
            if length and int(length[1]) > MAX_REPLY_BYTES:
                raise AenvError(f"envd's reply to {request} is over {MAX_REPLY_BYTES >> 20} MiB")
            content = await reader.readexactly(int(length[1])) if length else b""
        except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError) as error:
            raise AenvError(f"envd did not answer {request}: {type(error).__name__}") from None
    if not reply.startswith(b"HTTP/1.1 2"):
        kind = InvalidArgument if reply.startswith(b"HTTP/1.1 400") else AenvError
        raise kind(f"envd refused {request}: {content[:500].decode(errors='replace')!r}")
    return content
