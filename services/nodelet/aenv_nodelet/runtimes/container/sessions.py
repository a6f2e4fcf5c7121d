"""Finding the process trees that CRIU would save and then fail to restore.

A process gets its session from its parent, so CRIU needs the session's leader among its ancestors. It makes
a stand-in for a leader that is gone, but only for the orphans of process 1, and not those of a subreaper.
"""

import contextlib
from collections.abc import Iterable
from pathlib import Path


def stray_process(pids: Iterable[int], init: int) -> int:
    """One whose session cannot be restored, or 0. All of them must stand still."""
    parents, sessions = {}, {}
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
            parents[pid], sessions[pid] = int(fields[1]), int(fields[3])
    for pid, session in sessions.items():
        if session == sessions.get(parents[pid]):
            continue
        ancestor = pid
        while ancestor != session and parents.get(ancestor, init) != init:
            ancestor = parents[ancestor]
        if ancestor in sessions and session not in (ancestor, sessions[ancestor], init):
            return pid
    return 0
