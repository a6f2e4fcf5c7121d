"""Whose fault it is when a container dies, or cannot be captured or restored: the node's, or its own."""

import contextlib
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from aenv_core.v1.sandbox_pb2 import END_REASON_GUEST_CRASHED, END_REASON_NODE_FAULT, END_REASON_OUT_OF_MEMORY
from aenv_nodelet.children.process import Process
from aenv_nodelet.linux.oom import OomKills
from aenv_nodelet.runtimes.container.criu import Criu, CriuDied, CriuFailed
from aenv_nodelet.runtimes.container.state import is_undamaged
from aenv_nodelet.runtimes.interface import Ending, GuestFailed

# Process 1 was the victim of an OOM kill that was noticed no longer than this before its death.
OOM_SECONDS = 2


def find_fault(init: Process, oom: OomKills, memory_bytes: int) -> Ending | None:
    # In this order, as the kernel counts a kill before it sends the signal.
    dying = init.is_dying()
    if oom.any_from_above():
        return Ending(END_REASON_NODE_FAULT, "its node ran out of memory, and killed one of its processes")
    if not dying:
        return None
    code = init.returncode
    if code is not None and (code != -signal.SIGKILL or init.killed_itself):
        how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"
        return Ending(END_REASON_GUEST_CRASHED, f"the guest's first process {how}")
    if time.monotonic() - oom.own_at < OOM_SECONDS:
        size = memory_bytes >> 20
        return Ending(END_REASON_OUT_OF_MEMORY, f"the sandbox ran out of its {size} MiB of memory")
    how = "was killed from the host" if code else "ended, and its node cannot tell why"
    return Ending(END_REASON_NODE_FAULT, f"the guest's first process {how}")


def broken_capture(dumper: Criu, error: CriuDied) -> Ending:
    reason = END_REASON_GUEST_CRASHED if dumper.crashed else END_REASON_NODE_FAULT
    return Ending(reason, f"a capture broke off and left the guest unfit to run: {error}")


@contextlib.contextmanager
def restoring(restorer: Criu, state: Path, oom: OomKills) -> Iterator[None]:
    """If whole images do not restore on a host that lacks nothing, the cause is in the guest."""
    try:
        yield
    except (CriuFailed, CriuDied) as error:
        if isinstance(error, CriuFailed):
            ours = error.is_the_hosts_fault or error.lost_a_task
        else:
            ours = not restorer.crashed
        if oom.any_from_above() or (ours and not oom.own) or not is_undamaged(state):
            raise
        raise GuestFailed(f"cannot restore the container: {error}") from None
