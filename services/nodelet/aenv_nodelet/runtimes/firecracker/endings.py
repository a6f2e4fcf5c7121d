"""What a VMM logs, and why by that account its microVM has ended."""

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import Callable
from pathlib import Path

from aenv_core.v1 import sandbox_pb2 as pb
from aenv_nodelet.runtimes.interface import Ending

# Firecracker has no power button to offer, so a guest that is shut down stops where it is.
HALTED = re.compile(rb"reboot: (System halted|Power down|Power off not available[^\n]*)\s*$")
SHUT_DOWN = Ending(pb.END_REASON_GUEST_CRASHED, "its guest shut itself down")
# A VMM that ends in one of these ways has tripped over its guest: by an error, a panic, a forbidden system
# call, a bad address or a bad instruction. Its other statuses stand for signals that come from the host.
CRASHES = (1, 2, -signal.SIGABRT, 148, 150, 157)
# Unless it logged one of these: EIO, ENOMEM, EFAULT from its memory file, ENFILE, EMFILE or ENOSPC.
_HOST_ERROR = re.compile(r"(?:os error|code:|Error\() ?(?:5|12|14|23|24|28)\b|memory allocation")
QUOTED_LINES = 12
QUOTED_CHARACTERS = 1500
_STAMP = re.compile(r"^\[ *[0-9.]+\] ")
_PANIC = "Kernel panic - not syncing: "
KEPT_BYTES = 16 << 10
# A console writes byte by byte. Resting between reads keeps a guest that floods it from busying the nodelet.
REST_SECONDS = 0.1
PIPE_BYTES = 64 << 10


class LogTail:
    """The end of what a VMM writes to a pipe, kept in a file beside it.

    The VMM holds both ends of the pipe and never waits for it, so a nodelet may restart.
    """

    def __init__(self, pipe: Path) -> None:
        """Makes the pipe, or takes it over from an earlier nodelet."""
        with contextlib.suppress(FileExistsError):
            os.mkfifo(pipe, 0o600)
        self.pipe = pipe
        self._file = pipe.with_suffix(".log")
        self._tail = self._file.read_bytes() if self._file.exists() else b""
        self.fd = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        # Called with the whole tail after it has grown.
        self.on_output: Callable[[bytes], None] = lambda _: None
        self._loop = asyncio.get_running_loop()
        self._resting: asyncio.TimerHandle | None = None
        self._listen()

    def text(self) -> str:
        """Without control characters, as it is quoted in errors and logs."""
        self._drain()
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "", self._tail.decode(errors="replace"))

    def close(self) -> None:
        if self.fd >= 0:
            self._drain()
            if self._resting:
                self._resting.cancel()
            self._loop.remove_reader(self.fd)
            os.close(self.fd)
            self.fd = -1

    def _listen(self) -> None:
        self._loop.add_reader(self.fd, self._read_and_rest)

    def _read_and_rest(self) -> None:
        self._loop.remove_reader(self.fd)
        self._resting = self._loop.call_later(REST_SECONDS, self._listen)
        self._drain()

    def _drain(self) -> None:
        # Also when the pipe is empty or closed, or the tmpfs is full.
        with contextlib.suppress(OSError):
            self._tail = (self._tail + os.read(self.fd, PIPE_BYTES))[-KEPT_BYTES:]
            self.on_output(self._tail)
            self._file.write_bytes(self._tail)


def explain(returncode: int | None, oom_kills: int, console: str, log: str) -> Ending:
    """`returncode` may be None for a VMM that an earlier nodelet started."""
    # Even at the limit of its own cgroup: the guest's limit is its size, which its own kernel keeps.
    if oom_kills:
        return Ending(pb.END_REASON_NODE_FAULT, "the host killed its Firecracker process for lack of memory")
    if returncode in (0, None):
        if _PANIC in console:
            cause = console.rpartition(_PANIC)[2].partition("\n")[0][:200]
            return Ending(pb.END_REASON_GUEST_CRASHED, f"its guest's kernel panicked: {cause}")
        if returncode == 0 or "reboot: Restarting system" in console:
            return Ending(pb.END_REASON_GUEST_CRASHED, "its guest rebooted")
    if returncode is None:
        how = "ended"
    elif returncode < 0:
        how = f"was killed by signal {-returncode} ({signal.strsignal(-returncode)})"
    else:
        how = f"exited with status {returncode}"
    last_words = "".join(f": {line[:300]}" for line in log.splitlines()[-1:] if (returncode or 1) > 0)
    crashed = returncode in CRASHES and not _HOST_ERROR.search(log)
    reason = pb.END_REASON_GUEST_CRASHED if crashed else pb.END_REASON_NODE_FAULT
    return Ending(reason, f"its Firecracker process {how}{last_words}")


def quote(console: str, log: str) -> str:
    """The lines most likely to say what went wrong. After a panic's own line come only registers."""
    before, panic, after = console.rpartition(_PANIC)
    if panic:
        console = before + panic + after.partition("\n")[0]
    lines = [*console.splitlines()[-QUOTED_LINES:], *log.splitlines()[-3:]]
    return "\n".join(_STAMP.sub("", line) for line in lines if line.strip())[-QUOTED_CHARACTERS:]
