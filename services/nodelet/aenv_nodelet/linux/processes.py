"""What the kernel tells of processes and threads."""

import contextlib
import mmap
import os
from pathlib import Path

from aenv_nodelet.linux.libc import checked, syscall

SYS_PIDFD_GETFD = 438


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


def private_bytes(pid: int) -> int:
    """From the shortest file that tells, as idle guests are checked often."""
    with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        resident, shared = file.read(4096).split()[1:3]
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def take_descriptor(pid: int, descriptor: int) -> int:
    """Our own copy of another process's descriptor."""
    process = os.pidfd_open(pid)
    try:
        return checked(syscall(SYS_PIDFD_GETFD, process, descriptor, 0), "copy a descriptor")
    finally:
        os.close(process)
