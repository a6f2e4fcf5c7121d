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
from pathlib import Path

from aenv_core.errors import AenvError
from aenv_nodelet.children.process import Process
from aenv_nodelet.linux import cgroups
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.namespaces import CLONE_NEWNET
from aenv_nodelet.linux.processes import inner_id, status_of
from aenv_nodelet.runtimes.container import criu_pb2 as pb

MAX_REPLY_BYTES = 1 << 16
MAX_ATTEMPTS = 12
HOST_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ENOMEM, errno.ENFILE)
# Whoever gets one of these crashed on what it was given. Any other signal was sent to it.
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
# Files in the working folder, through which aenv's additions to CRIU are told and tell of time.
LAG_FILE, SIGNAL_TIMER_FILE = "lag", "signal-timer"
LOG_ERRORS = 1
CGROUPS_IGNORE = 0
NETWORK_LOCK_SKIP = 3
# The most that the protocol can say. The disk's size bounds deleted files anyway.
MAX_DELETED_FILE_BYTES = 2**32 - 1


COMMON = pb.Options(
    tcp_established=True,
    file_locks=True,
    notify=True,
    log_level=LOG_ERRORS,
    log_to_stderr=True,
    # Without both, CRIU makes the dumped cgroups again under our own.
    manage_cgroups=False,
    cgroups_mode=CGROUPS_IGNORE,
    # The slot makes the guest's interfaces and holds its packets back, far faster than CRIU would.
    empty_namespaces=CLONE_NEWNET,
    network_lock=NETWORK_LOCK_SKIP,
)


class CriuFailed(AenvError):
    """CRIU gave up, and undid what it had done."""

    # The host's id of the process that it could not save, if it said which.
    culprit = 0

    @property
    def is_the_hosts_fault(self) -> bool:
        return any(os.strerror(number) in str(self) for number in HOST_ERRORS)

    @property
    def lost_a_task(self) -> bool:
        return "killed by signal 9" in str(self)

    def worth_retrying(self, attempts: int) -> bool:
        """A busy guest passes through states that CRIU cannot save, most of them for microseconds."""
        if "doesn't belong to the target user namespace" in str(self):
            # So CRIU puts it while process 1 has changed its user, as envd does to start each command.
            return True
        return attempts < MAX_ATTEMPTS and not self.is_the_hosts_fault

    def explain(self, guest: Cgroup) -> str:
        """What keeps the guest from being captured, in the guest's own terms."""
        blamed = self.culprit in guest.threads()
        return tracing(guest) or (f"{_name(self.culprit)} cannot be saved: {self}" if blamed else str(self))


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
        # The stage has no cgroups, and a dump must get at a freezer even if the nodelet dies.
        self._cgroups = [] if cgroup else [os.open(cgroups.ROOT, os.O_PATH)]
        self._held += self._cgroups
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
                self.process = Process.spawn(line, output=self._log, pass_fds=[fd, stage, *self._cgroups])
            except BaseException:
                self._release()
                raise

    @property
    def busy(self) -> bool:
        return self._asked and not self.finished

    @property
    def crashed(self) -> bool:
        """Whether it died of the guest: by a crash, or as it does when a task dies under its hands."""
        code = self.process.returncode if self.process.is_dying() else None
        return code is not None and (-code in CRASHES or (code > 0 and "si_code=" in self._read_log()))

    def dump(
        self,
        pid: int,
        images: Path,
        work: Path,
        external: Mapping[str, str],
        seconds: int,
        *,
        keeps_connections: bool = False,
        freezer: Path | None = None,
    ) -> None:
        """`external` names the mounts that a restore will be given; `seconds` is for stopping the tasks.

        A connection from outside that is not accepted yet cannot be saved. It is dropped, unless the guest
        `keeps_connections`: then the dump fails. A guest in a `freezer` is left there without having run.
        """
        options = pb.Options(
            pid=pid,
            leave_running=True,
            link_remap=True,
            max_deleted_file_bytes=MAX_DELETED_FILE_BYTES,
            tcp_skip_in_flight=not keeps_connections,
            seize_seconds=seconds,
            external=[os.fsencode(f"mnt[{point}]:{name}") for name, point in external.items()],
        )
        if freezer:
            options.freeze_cgroup = f"/proc/self/fd/{self._cgroups[0]}/{freezer.relative_to(cgroups.ROOT)}"
        self._request(pb.DUMP, images, work, options)

    def restore(
        self, root: str, images: Path, work: Path, external: Mapping[str, str], lag_ms: int = 0
    ) -> None:
        if lag_ms:
            (work / LAG_FILE).write_text(str(lag_ms * 10**6))
        mounts = [os.fsencode(f"mnt[{name}]:{source}") for name, source in external.items()]
        self._request(pb.RESTORE, images, work, pb.Options(root=root, restore_sibling=True, external=mounts))

    async def run_until(self, stage: str | None) -> None:
        """Lets CRIU work until it stops at `stage`; with None, until it has succeeded."""
        while not self.finished:
            self._answer(proceed=True)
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
            self._answer(proceed=False)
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

    def _request(self, kind: pb.Kind.ValueType, images: Path, work: Path, options: pb.Options) -> None:
        # CRIU opens these through our /proc entry, so its own mount namespace need not show them.
        for folder in (images, work):
            self._held.append(os.open(folder, os.O_PATH | os.O_DIRECTORY))
        options.MergeFrom(COMMON)
        options.images_fd, options.work_fd = self._held[-2:]
        self._asked = True
        self._send(pb.Request(kind=kind, options=options))

    def _answer(self, *, proceed: bool) -> None:
        if self._waiting:
            self._waiting = False
            self._send(pb.Request(kind=pb.NOTIFY, proceed=proceed))

    def _send(self, request: pb.Request) -> None:
        # A CRIU that has died shows at the next read.
        with contextlib.suppress(ConnectionError):
            self._socket.send(request.SerializeToString())

    async def _readable(self) -> None:
        """Waiting is apart from reading so that a cancelled call loses no message."""
        loop = asyncio.get_running_loop()
        ready = asyncio.Event()
        loop.add_reader(self._socket.fileno(), ready.set)
        # CRIU's helpers hold the socket too, so its death need not close it.
        death = asyncio.ensure_future(self.process.wait())
        death.add_done_callback(lambda _: ready.set())
        try:
            with self.process.kept_running():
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
        reply = pb.Reply.FromString(data)
        if (pid := reply.notification.pid or reply.restored.pid) > 0:
            self.pid = pid
        if reply.kind == pb.NOTIFY:
            self._waiting = True
            return reply.notification.stage
        self.finished = True
        if not reply.success:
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


def tracing(guest: Cgroup) -> str:
    """Names a process that another of the guest's traces, and so keeps CRIU from, if there is one."""
    threads = guest.threads()
    for tid in threads:
        if (tracer := int(status_of(tid).get("TracerPid", 0))) in threads:
            return f"{_name(tid)} is being traced by {_name(tracer)}"
    return ""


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


def _name(tid: int) -> str:
    status = status_of(tid)
    return f"process {inner_id(int(status.get('Tgid', tid)))} ({printable(status.get('Name', '?'))})"


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)
