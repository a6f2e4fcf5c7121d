"""Showing that memory stays flat."""

import contextlib
import re
from pathlib import Path

from tests.framework.sandboxes import sh


def _mib(status, field):
    return int(re.search(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE)[1]) >> 10


@contextlib.contextmanager
def flat_memory(cluster, sandbox, most_mib=32):
    """No service's peak in the block, nor envd's, is more than `most_mib` above where it began."""
    pids = {name: service["pid"] for name, service in cluster.services().items() if service["pid"]}

    def statuses():
        found = {name: Path(f"/proc/{pid}/status").read_text() for name, pid in pids.items()}
        return found | {"envd": sh(sandbox, "cat /proc/1/status")}

    for pid in pids.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = statuses()
    yield
    growth = {name: _mib(after, "VmHWM") - _mib(before[name], "VmHWM") for name, after in statuses().items()}
    assert max(growth.values()) <= most_mib, growth
