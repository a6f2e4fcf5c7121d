"""One `criu swrk` process, which serves one dump or restore over its RPC socket."""

import asyncio
import contextlib
import errno
import math
import os
import re
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from pathlib import Path

from aenv_core.errors import AenvError
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.namespaces import CLONE_NEWNET
from aenv_nodelet.linux.processes import Process
from aenv_nodelet.runtimes.container import wire

DUMP, RESTORE, NOTIFY = 1, 2, 6
MAX_REPLY_BYTES = 1 << 16
MAX_ATTEMPTS = 12
HOST_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ENOMEM, errno.ENFILE)
# Files in the working folder, through which aenv's additions to CRIU are told and tell of time.
LAG_FILE, SIGNAL_TIMER_FILE = "lag", "signal-timer"
LOG_ERRORS = 1
CGROUPS_IGNORE = 0
NETWORK_LOCK_SKIP = 3
# The most that the protocol can say. The disk's size bounds deleted files anyway.
MAX_DELETED_FILE_BYTES = 2**32 - 1


class Request(IntEnum):
    TYPE = 1
    OPTIONS = 2
    NOTIFY_SUCCESS = 3


class Reply(IntEnum):
    TYPE = 1
    SUCCESS = 2
    RESTORED = 4
    NOTIFICATION = 5


class Option(IntEnum):
    IMAGES_DIR_FD = 1
    PID = 2
    LEAVE_RUNNING = 3
    TCP_ESTABLISHED = 5
    FILE_LOCKS = 8
    LOG_LEVEL = 9
    NOTIFY_SCRIPTS = 12
    ROOT = 13
    WORK_DIR_FD = 17
    LINK_REMAP = 18
    MANAGE_CGROUPS = 24
    RESTORE_SIBLING = 26
    MANAGE_CGROUPS_MODE = 34
    GHOST_LIMIT = 35
    EXTERNAL = 37
    EMPTY_NS = 38
    TIMEOUT = 45
    TCP_SKIP_IN_FLIGHT = 46
    NETWORK_LOCK = 64
    LOG_TO_STDERR = 71


Options = list[tuple[int, int | str | bytes]]
COMMON: Options = [
    (Option.TCP_ESTABLISHED, True),
    (Option.FILE_LOCKS, True),
    (Option.NOTIFY_SCRIPTS, True),
    (Option.LOG_LEVEL, LOG_ERRORS),
    (Option.LOG_TO_STDERR, True),
    # Without both, CRIU makes the dumped cgroups again under our own.
    (Option.MANAGE_CGROUPS, False),
    (Option.MANAGE_CGROUPS_MODE, CGROUPS_IGNORE),
    # The slot makes the guest's interfaces and holds its packets back, far faster than CRIU would.
    (Option.EMPTY_NS, CLONE_NEWNET),
    (Option.NETWORK_LOCK, NETWORK_LOCK_SKIP),
]


class CriuFailed(AenvError):
    """CRIU gave up, and undid what it had done."""

    # The host's id of the process that it could not save, if it said which.
    culprit = 0

    @property
    def is_the_hosts_fault(self) -> bool:
        return any(os.strerror(number) in str(self) for number in HOST_ERRORS)

    def worth_retrying(self, attempts: int) -> bool:
        """A busy guest passes through states that CRIU cannot save, most of them for microseconds."""
        if "doesn't belong to the target user namespace" in str(self):
            # So CRIU puts it while process 1 has changed its user, as envd does to start each command.
            return True
        return attempts < MAX_ATTEMPTS and not self.is_the_hosts_fault


class CriuDied(AenvError):
    """CRIU ended without a reply, so the tasks that it held may be in any state."""


class Criu:
    """CRIU stops at each of its stages until it is told to go on. If the socket closes, it rolls back."""

    def __init__(self, command: Sequence[str], stage: int, cgroup: Cgroup | None = None) -> None:
        """Starts CRIU in the mount namespace `stage`. What it restores inherits `cgroup`, as its root."""
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._log = os.memfd_create("criu-log")
        self._held = [self._log]
        self._asked = self._waiting = False
        # Process 1 of the restored guest, once CRIU has named it.
        self.pid: int | None = None
        self.finished = False
        # Called when `run_until` passes the last stage at which a dumped guest still stands still.
        self.on_unlock: Callable[[], None] = lambda: None
        with theirs:
            fd = theirs.fileno()
            line = ["nsenter", f"--mount=/proc/self/fd/{stage}", *command, "--no-default-config"]
            line += ["swrk", str(fd)]
            if cgroup:
                line = cgroup.wrap(["unshare", "--cgroup", *line])
            try:
                self.process = Process.spawn(line, output=self._log, pass_fds=[fd, stage])
            except BaseException:
                self._release()
                raise

    @property
    def busy(self) -> bool:
        return self._asked and not self.finished

    def dump(self, pid: int, images: Path, work: Path, external: Mapping[str, str], seconds: int) -> None:
        """`external` names the mounts that a restore will be given; `seconds` is for stopping the tasks."""
        options: Options = [
            (Option.PID, pid),
            (Option.LEAVE_RUNNING, True),
            (Option.LINK_REMAP, True),
            (Option.GHOST_LIMIT, MAX_DELETED_FILE_BYTES),
            (Option.TCP_SKIP_IN_FLIGHT, True),
            (Option.TIMEOUT, seconds),
        ]
        options += [(Option.EXTERNAL, f"mnt[{point}]:{name}") for name, point in external.items()]
        self._request(DUMP, images, work, options)

    def restore(
        self, root: str, images: Path, work: Path, external: Mapping[str, str], lag_ms: int = 0
    ) -> None:
        if lag_ms:
            (work / LAG_FILE).write_text(str(lag_ms * 10**6))
        options: Options = [(Option.ROOT, root), (Option.RESTORE_SIBLING, True)]
        options += [(Option.EXTERNAL, f"mnt[{name}]:{source}") for name, source in external.items()]
        self._request(RESTORE, images, work, options)

    async def run_until(self, stage: str | None) -> None:
        """Lets CRIU work until it stops at `stage`; with None, until it has succeeded."""
        while not self.finished:
            if self._waiting:
                self._waiting = False
                self._send([(Request.TYPE, NOTIFY), (Request.NOTIFY_SUCCESS, True)])
            await self._readable()
            if (reached := self._receive()) == stage:
                return
            if reached == "network-unlock":
                self.on_unlock()
        if stage:
            raise CriuFailed(f"CRIU finished without reaching its stage {stage}")

    async def abandon(self) -> None:
        """Has CRIU roll back at its next stage, and waits for that."""
        while self.busy:
            if self._waiting:
                self._waiting = False
                self._send([(Request.TYPE, NOTIFY), (Request.NOTIFY_SUCCESS, False)])
            await self._readable()
            with contextlib.suppress(CriuFailed):
                self._receive()

    async def close(self) -> None:
        """Kills CRIU and its helpers, wherever they are in their work."""
        if not self.process.ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        await self.process.wait()
        self._release()

    def _request(self, kind: int, images: Path, work: Path, options: Options) -> None:
        # CRIU opens these through our /proc entry, so its own mount namespace need not show them.
        for option, folder in ((Option.IMAGES_DIR_FD, images), (Option.WORK_DIR_FD, work)):
            self._held.append(os.open(folder, os.O_PATH | os.O_DIRECTORY))
            options.append((option, self._held[-1]))
        self._asked = True
        self._send([(Request.TYPE, kind), (Request.OPTIONS, wire.encode(COMMON + options))])

    def _send(self, fields: Options) -> None:
        # A CRIU that has died shows at the next read.
        with contextlib.suppress(ConnectionError):
            self._socket.send(wire.encode(fields))

    async def _readable(self) -> None:
        """Waiting is apart from reading so that a cancelled call loses no message."""
        loop = asyncio.get_running_loop()
        ready = asyncio.Event()
        loop.add_reader(self._socket.fileno(), ready.set)
        # CRIU's helpers hold the socket too, so its death need not close it.
        death = asyncio.ensure_future(self.process.wait())
        death.add_done_callback(lambda _: ready.set())
        try:
            await ready.wait()
        finally:
            death.cancel()
            loop.remove_reader(self._socket.fileno())

    def _receive(self) -> str | None:
        """The stage that CRIU has stopped at, or None once it has succeeded."""
        try:
            data = self._socket.recv(MAX_REPLY_BYTES)
        except (BlockingIOError, ConnectionError):
            data = b""
        if not data:
            self.finished = True
            raise CriuDied(f"CRIU ended without a reply: {cause(self._read_log())}")
        reply = wire.Message(data)
        notification = reply.message(Reply.NOTIFICATION)
        pid = notification.number(2) or reply.message(Reply.RESTORED).number(1)
        if 0 < pid < 2**31:
            self.pid = pid
        if reply.number(Reply.TYPE) == NOTIFY:
            self._waiting = True
            return notification.string(1).decode()
        self.finished = True
        if not reply.number(Reply.SUCCESS):
            failure = CriuFailed(f"CRIU failed: {cause(log := self._read_log())}")
            failure.culprit = int(match[1]) if (match := CULPRIT.search(log)) else 0
            raise failure
        return None

    def _read_log(self) -> str:
        return os.pread(self._log, MAX_REPLY_BYTES, 0).decode(errors="replace")

    def _release(self) -> None:
        self._socket.close()
        while self._held:
            os.close(self._held.pop())


def signal_timer(work: Path) -> float:
    """When, by `time.monotonic`, the first timer such as alarm() that a dump has found is due."""
    return float((work / SIGNAL_TIMER_FILE).read_text()) or math.inf


# The first is logged as an error by every run that lacks CAP_SYS_RESOURCE. The others name no cause.
NOISE = re.compile(r"RLIMIT_NOFILE for self|In host process|Dump files \(pid|Dumping FAILED")
CULPRIT = re.compile(r"(?:In host process|SEIZE) (\d+)")


def cause(log: str) -> str:
    """The first errors of a log; the later ones only follow from them."""
    lines = [line for line in log.splitlines() if line.strip() and not NOISE.search(line)]
    errors = [match[1] for line in lines if (match := re.search(r"Error \([^)]*\): (.*)", line))]
    text = "; ".join(line.strip()[:300] for line in list(dict.fromkeys(errors or lines))[:3])
    return printable(text) or "it logged nothing"


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)
