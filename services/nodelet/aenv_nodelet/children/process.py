"""Child processes. Each is held by pidfd, so it may outlive the nodelet and be re-adopted by the next."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from aenv_core.errors import AenvError
from aenv_core.tasks import Tasks

# Nothing of the nodelet's environment, which may hold credentials, reaches a child.
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


class Process:
    def __init__(self, pid: int) -> None:
        """Raises ProcessLookupError if there is no such process."""
        self.pid = pid
        self._fd = os.pidfd_open(pid)
        self._ended = asyncio.Event()
        # As subprocess gives it. Stays None for a process that is not our child.
        self.returncode: int | None = None
        asyncio.get_running_loop().add_reader(self._fd, self._reap)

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

    async def kill(self) -> None:
        if not self.ended:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._fd, signal.SIGKILL)
        await self.wait()

    def _reap(self) -> None:
        asyncio.get_running_loop().remove_reader(self._fd)
        with contextlib.suppress(ChildProcessError):
            if status := os.waitid(os.P_PIDFD, self._fd, os.WEXITED | os.WNOHANG):
                self.returncode = status.si_status * (1 if status.si_code == os.CLD_EXITED else -1)
        os.close(self._fd)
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


async def run(*command: str | Path, stdin: bytes = b"") -> str:
    """Runs a short command, and returns what it printed."""
    try:
        done = await asyncio.to_thread(
            subprocess.run, command, input=stdin, capture_output=True, env=ENVIRONMENT, check=False
        )
    except OSError as error:
        raise AenvError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise AenvError(f"{command[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")
