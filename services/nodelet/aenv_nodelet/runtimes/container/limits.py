"""A guest's share of CPU, memory and processes."""

import errno

from aenv_nodelet.linux.cgroups import Cgroup

# What CRIU itself needs while it restores, beyond the guest's own.
CRIU_BYTES = 64 << 20
CRIU_PROCESSES = 64


def tighten(cgroup: Cgroup, cpu_count: int, memory_bytes: int, processes: int) -> None:
    """Lowers the limits of a restored guest, without killing any of it.

    A restore can need more than the original did, as some pages that processes shared come back as
    copies. Such a guest keeps what it holds, and gets no more.
    """
    usage = cgroup.memory / ("memory.current" if cgroup.unified else "memory.usage_in_bytes")
    if cgroup.unified and int(usage.read_text()) > memory_bytes:
        # Unlike memory.max, this reclaims without killing.
        (cgroup.memory / "memory.high").write_text(str(memory_bytes))
        (cgroup.memory / "memory.high").write_text("max")
        memory_bytes = max(memory_bytes, int(usage.read_text()))
    try:
        cgroup.limit(cpu_count, memory_bytes, processes)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        cgroup.limit(cpu_count, int(usage.read_text()) + (1 << 20), processes)
