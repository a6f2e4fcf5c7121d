"""Children that are still passing a command's output on, such as the `tee` of `exec > >(tee log)`."""

import contextlib
import fcntl
import os
import select
import stat
import struct
import termios

from aenv_envd.commands import tree
from aenv_envd.system import activity

# With more than this unread, the pipe is one that a background job keeps full.
_LEFT_OVER_BYTES = 32 << 10
_HAS_RUN_NO_PROGRAM = 0x40


def are_at_work(leader: int, own_input: int) -> bool:
    """Whether a survivor reads a pipe that has ended, or has a little left. `own_input` is an inode."""
    for pid in tree.members(leader):
        fields = activity.status(str(pid))
        # On a busy machine it may not have had the CPU yet to take its pipe.
        if (
            fields
            and fields[0] in "RD"
            and int(fields[6]) & _HAS_RUN_NO_PROGRAM
            and fields[11:13] == ["0", "0"]
        ):
            return True
        with contextlib.suppress(OSError):
            source = os.stat(path := f"/proc/{pid}/fd/0")
            if stat.S_ISFIFO(source.st_mode) and source.st_ino != own_input and _is_running_out(path):
                return True
    return False


def _is_running_out(pipe: str) -> bool:
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        poll = select.poll()
        poll.register(reader, select.POLLHUP)
        (unread,) = struct.unpack("i", fcntl.ioctl(reader, termios.FIONREAD, bytes(4)))
        return bool(poll.poll(0)) or 0 < unread < _LEFT_OVER_BYTES
