"""Child processes. Each is held by pidfd, so it may outlive the nodelet and be re-adopted by the next."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Generic, Protocol, TypeVar

import structlog

from aenv_core.errors import AenvError, TimedOut
from aenv_core.tasks import Tasks, set_or_timeout
from aenv_nodelet.children import exits
from aenv_nodelet.children.effort import Patience

log = structlog.get_logger()

# How often a process that somebody waits for is looked at.
LOOK_SECONDS = 0.5
# A whole command gets this many times the patience that one answer does.
COMMAND_PATIENCE = 10
# Nothing of the nodelet's environment, which may hold credentials, reaches a child.
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


class Process:
    def __init__(self, pid: int) -> None:
        """Raises ProcessLookupError if there is no such process."""
        self.pid = pid
        self._fd = os.pidfd_open(pid)
        try:
            # Held open, so that `is_dying` works on a node that is out of descriptors.
            self._stat = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        except OSError as error:
            os.close(self._fd)
            raise (ProcessLookupError() if isinstance(error, FileNotFoundError) else error) from None
        self._ended = asyncio.Event()
        # As subprocess gives it. On older kernels it may stay None for a process that is not our child.
        self.returncode: int | None = None
        # For one that died of SIGKILL: see `exits.is_own_doing`.
        self.killed_itself = False
        self._reaped = False
        asyncio.get_running_loop().add_reader(self._fd, self._note_end)

    @classmethod
    def spawn(
        cls,
        command: Sequence[str],
        *,
        output: int,
        stdin: int = subprocess.DEVNULL,
        pass_fds: Sequence[int] = (),
    ) -> "Process":
        """Starts `command` in a session of its own, with stdout and stderr on `output`."""
        child = subprocess.Popen(
            command,
            stdin=stdin,
            stdout=output,
            stderr=output,
            pass_fds=pass_fds,
            env=ENVIRONMENT,
            cwd="/",
            start_new_session=True,
        )
        child.returncode = 0  # keeps subprocess from reaping it
        return cls(child.pid)

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def is_dying(self) -> bool:
        """True from before any effect of its death shows. `returncode` is set by then."""
        if self.ended or self.returncode is not None:
            return True
        try:
            self.returncode = exits.code_if_dying(self._stat)
        except ProcessLookupError:
            self.returncode = exits.code_if_reaped(self._fd)
            return True
        self.killed_itself = self.returncode == -signal.SIGKILL and exits.is_own_doing(self.pid)
        return self.returncode is not None

    @property
    def state(self) -> str:
        """The kernel's letter for it, such as "D" for a wait on a disk. Empty if it cannot be read."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2][:1].decode()
        return ""

    @property
    def usable(self) -> bool:
        """Neither ended nor stopped by a signal."""
        return not self.ended and self.state not in ("T", "Z")

    async def wait(self) -> None:
        await self._ended.wait()

    def continue_if_stopped(self) -> None:
        if not self.ended and self.state == "T":
            log.warning("a process was stopped, and is continued", pid=self.pid)
            self.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def kept_running(self) -> Iterator[None]:
        """For a block that waits for the process, and would wait in vain if a signal stopped it."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            self.continue_if_stopped()
            timer = loop.call_later(LOOK_SECONDS, look)

        timer = loop.call_later(LOOK_SECONDS, look)
        try:
            yield
        finally:
            timer.cancel()

    def send_signal(self, number: int) -> None:
        if not self.ended:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._fd, number)

    async def kill(self, seconds: float | None = None) -> None:
        """Waits that long at most, as a process that is stuck in the kernel outlives SIGKILL."""
        self.send_signal(signal.SIGKILL)
        await set_or_timeout(self._ended, seconds)

    def reap(self) -> None:
        """For one that has ended. A child that died while it was traced is tried until its tracer lets go."""
        if self._reaped:
            return
        with contextlib.suppress(ChildProcessError):
            if not (status := os.waitid(os.P_PIDFD, self._fd, os.WEXITED | os.WNOHANG)):
                asyncio.get_running_loop().call_later(LOOK_SECONDS, self.reap)
                return
            self.returncode = status.si_status * (1 if status.si_code == os.CLD_EXITED else -1)
        self._reaped = True
        os.close(self._fd)

    def _note_end(self) -> None:
        asyncio.get_running_loop().remove_reader(self._fd)
        self.is_dying()
        self.reap()
        os.close(self._stat)
        self._ended.set()


class Child(Protocol):
    process: Process

    async def close(self) -> None: ...


C = TypeVar("C", bound=Child)


class Spares(Generic[C]):
    """Children that were started ahead, and wait for work."""

    def __init__(self, start: Callable[[], C]) -> None:
        self._start = start
        self._idle: list[C] = []
        self._closing = Tasks()
        self._closed = False

    def take(self) -> C:
        """A spare that is still usable, or else a new child."""
        while self._idle:
            if (child := self._idle.pop()).process.usable:
                return child
            self._closing.spawn(child.close())
        return self._start()

    def give_back(self, child: C) -> None:
        if self._closed:
            self._closing.spawn(child.close())
        else:
            self._idle.append(child)

    def fill(self, count: int) -> None:
        # After a failure `take` starts its own child, and reports the error.
        with contextlib.suppress(OSError):
            while len(self._idle) < count and not self._closed:
                self._idle.append(self._start())

    async def close(self) -> None:
        self._closed = True
        while self._idle:
            self.give_back(self._idle.pop())
        await self._closing.drain()


async def run(*command: str | Path) -> str:
    """Runs a short command, and returns what it printed."""
    return await asyncio.to_thread(run_blocking, command)


def run_blocking(
    command: Sequence[str | Path],
    *,
    stdin: IO[bytes] | int = subprocess.DEVNULL,
    stdout: IO[bytes] | int = subprocess.PIPE,
    cwd: str | None = None,
) -> str:
    """As `run`, for a thread. A command that is stopped is continued, and one that hangs is killed."""
    try:
        child = subprocess.Popen(
            command, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, cwd=cwd, env=ENVIRONMENT
        )
    except OSError as error:
        raise AenvError(f"cannot run {command[0]}: {error.strerror}") from None
    with child:
        patience = Patience(child.pid, COMMAND_PATIENCE)
        while True:
            try:
                output, complaint = child.communicate(timeout=LOOK_SECONDS)
                break
            except subprocess.TimeoutExpired:
                child.send_signal(signal.SIGCONT)
            if patience.has_run_out(LOOK_SECONDS):
                child.kill()
                raise TimedOut(f"{command[0]} hung")
    if child.returncode:
        raise AenvError(f"{command[0]} failed: {complaint[-500:].decode(errors='replace').strip()}")
    return (output or b"").decode(errors="replace")
