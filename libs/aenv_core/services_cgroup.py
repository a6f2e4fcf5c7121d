"""A memory cgroup for the services, on the one kind of host where block servers can deadlock without it.

Under cgroup v1, a process that needs memory at a cgroup's limit may wait for any page in that cgroup to be
written. If the limit is over both a block server and its guests, the server can wait for a page that only it
can write. PR_SET_IO_FLUSHER prevents that, but takes CAP_SYS_RESOURCE. So there the services get a group
beside the guests', and the nodelet divides the limit between the two, so that it is never reached itself.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

HIERARCHY = Path("/sys/fs/cgroup/memory")
PREFIX = "aenv-services-"
CAP_SYS_RESOURCE = 24


@contextlib.contextmanager
def joined(home: Path) -> Iterator[Path | None]:
    """This process and its new children are in the group. Yields its folder, or None if none is needed."""
    own = _own_folder()
    if own and own.name.startswith(PREFIX):
        yield own
    elif not (own and _is_needed(own)):
        yield None
    else:
        folder = own / (PREFIX + hashlib.sha256(bytes(home)).hexdigest()[:10])
        folder.mkdir(exist_ok=True)
        (folder / "cgroup.procs").write_text("0")
        try:
            yield folder
        finally:
            (own / "cgroup.procs").write_text("0")
            with contextlib.suppress(OSError):  # block servers may stay, for the next nodelet
                folder.rmdir()


def _own_folder() -> Path | None:
    if not (found := re.search(r":memory:/(.*)", Path("/proc/self/cgroup").read_text())):
        return None
    # A container with no cgroup namespace is told its group's whole path, but shown only that group.
    whole = HIERARCHY / found[1]
    folder = next(path for path in (whole, HIERARCHY / whole.name, HIERARCHY, Path("/")) if path.exists())
    return folder if os.access(folder / "cgroup.procs", os.W_OK) else None


def _is_needed(own: Path) -> bool:
    (capabilities,) = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    (limit,) = re.findall(r"hierarchical_memory_limit (\d+)", (own / "memory.stat").read_text())
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(limit) < host and not int(capabilities, 16) >> CAP_SYS_RESOURCE & 1
