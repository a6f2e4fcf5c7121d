"""Processes held by pidfd, which may outlive the nodelet and be found again by the next one."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from aenv_core.errors import AenvError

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


def status_of(tid: int) -> dict[str, str]:
    """The fields of a thread's /proc/<id>/status; none if it is gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        lines = Path(f"/proc/{tid}/status").read_text(errors="replace").split("\n")
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}


def inner_id(tid: int) -> int:
    """A thread's id in its own PID namespace; 0 if it is gone."""
    return int(status_of(tid).get("NSpid", "0").split()[-1])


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
