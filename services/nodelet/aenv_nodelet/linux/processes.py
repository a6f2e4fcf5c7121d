"""What the kernel tells of processes and threads."""

import contextlib
import os
from pathlib import Path


def cores() -> int:
    """How many CPUs this process may run on."""
    return len(os.sched_getaffinity(0))


def status_of(tid: int) -> dict[str, str]:
    """The fields of a thread's /proc/<id>/status; none if it is gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        lines = Path(f"/proc/{tid}/status").read_text(errors="replace").split("\n")
        return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}


def inner_id(tid: int) -> int:
    """A thread's id in its own PID namespace; 0 if it is gone."""
    return int(status_of(tid).get("NSpid", "0").split()[-1])
