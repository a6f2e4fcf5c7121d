"""A command's processes: its session, and all that descend from a member.

A daemon that has left both its session and its parent is no longer part of the command.
"""

import contextlib
import os
import signal
from collections.abc import Iterator

from aenv_envd.system import small_files

# A stopped process cannot fork, so a search soon finds nothing new, unless something keeps waking them.
_SEARCHES = 20
_YOUNG_FAMILY = 64


def descendants(pid: int) -> Iterator[int]:
    """A process that has just started and its descendants. Each is yielded before its children are read."""
    family = [pid]
    for member in family:
        yield member
        if len(family) < _YOUNG_FAMILY:
            with contextlib.suppress(OSError):
                family += map(int, small_files.read(f"/proc/{member}/task/{member}/children").split())


def members(leader: int) -> set[int]:
    found = {leader}
    children: dict[int, list[int]] = {}
    # With no descriptor or memory to spare, the caller still reaches the process group.
    with contextlib.suppress(OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            if fields := small_files.read(f"/proc/{pid}/stat").rpartition(")")[2].split(None, 4):
                children.setdefault(int(fields[1]), []).append(pid)
                if int(fields[3]) == leader:
                    found.add(pid)
    unvisited = list(found)
    while unvisited:
        more = children.pop(unvisited.pop(), [])
        found.update(more)
        unvisited += more
    return found


def has_survivors(leader: int) -> bool:
    """Whether a leader that has been reaped left processes behind. While they live, its pid is not reused."""
    return not os.path.exists(f"/proc/{leader}") and len(members(leader)) > 1


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def terminate(leader: int) -> None:
    for pid in members(leader):
        _send(pid, signal.SIGTERM)


def kill(leader: int) -> None:
    """Stops them all first: killing a parent would cut the link to children that left the session."""
    _send(-leader, signal.SIGSTOP)
    stopped: set[int] = set()
    for _ in range(_SEARCHES):
        if not (found := members(leader) - stopped):
            break
        for pid in found:
            _send(pid, signal.SIGSTOP)
        stopped |= found
    _send(-leader, signal.SIGKILL)
    for pid in stopped:
        _send(pid, signal.SIGKILL)
