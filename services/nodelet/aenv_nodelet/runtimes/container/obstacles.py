"""Saying what keeps a guest from being captured, in the guest's own terms."""

from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import inner_id, status_of
from aenv_nodelet.runtimes.container.criu import CriuFailed, printable


def explain(error: CriuFailed, guest: Cgroup) -> str:
    threads = guest.threads()
    for tid in threads:
        if (tracer := int(status_of(tid).get("TracerPid", 0))) in threads:
            return f"{_name(tid)} is being traced by {_name(tracer)}"
    return f"{_name(error.culprit)} cannot be saved: {error}" if error.culprit in threads else str(error)


def _name(tid: int) -> str:
    status = status_of(tid)
    return f"process {inner_id(int(status.get('Tgid', tid)))} ({printable(status.get('Name', '?'))})"
