"""How a process has ended or is ending, as the kernel tells it even of one that is no child of ours."""

import contextlib
import fcntl
import os
import re
import signal
import struct
from pathlib import Path

PF_EXITING, PF_POSTCOREDUMP = 0x4, 0x8
# Of /proc/<pid>/stat, counted from the field after the name.
FLAGS, EXIT_CODE = 6, 49
PIDFD_GET_INFO, PIDFD_INFO_EXIT = 0xC040FF0B, 0x8
# Of struct pidfd_info: mask and exit_code.
PIDFD_INFO = struct.Struct("Q52xi")


def code_if_dying(stat: int) -> int | None:
    """As subprocess gives it, from an open /proc/<pid>/stat. Raises ProcessLookupError once it is reaped.

    The kernel shows this before it closes any descriptor of the process or cancels any of its I/O. So
    whoever has seen an effect of the death is sure to get a code. A pidfd and a socket both tell too late.
    """
    fields = os.pread(stat, 4096, 0).rpartition(b") ")[2].split()
    status = int(fields[EXIT_CODE])
    dying = status == signal.SIGKILL or int(fields[FLAGS]) & (PF_EXITING | PF_POSTCOREDUMP)
    return _code(status) if dying else None


def code_if_reaped(pidfd: int) -> int | None:
    """Linux keeps it from 6.15 on."""
    with contextlib.suppress(OSError):
        mask, status = PIDFD_INFO.unpack(
            fcntl.ioctl(pidfd, PIDFD_GET_INFO, PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0))
        )
        if mask & PIDFD_INFO_EXIT:
            return _code(status)
    return None


def is_own_doing(pid: int) -> bool:
    """Whether a process's SIGKILL came from its tracer, its seccomp mode or a limit on its CPU time.

    Those are the ways to kill process 1 from within its namespace. kill(2) leaves the signal pending for the
    whole process, as of the three only the limit does. False once the process has been reaped.
    """
    with contextlib.suppress(OSError):
        pending = re.search(rb"\nShdPnd:\t(\w+)", Path(f"/proc/{pid}/status").read_bytes())
        limited = re.search(rb"\nMax cpu time +\w+ +\d", Path(f"/proc/{pid}/limits").read_bytes())
        return bool(limited or (pending and not int(pending[1], 16) >> (signal.SIGKILL - 1) & 1))
    return False


def _code(status: int) -> int:
    return -(status & 0x7F) or status >> 8
