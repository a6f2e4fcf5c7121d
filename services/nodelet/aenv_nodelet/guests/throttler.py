"""The throttler: a helper that all but stops the guests that grow while memory or disk is short.

A few guests can take the last free memory in tens of milliseconds, which is less than the nodelet's event
loop may lag. The kernel's own limit would then kill one. So this process does nothing but watch, ever more
often as less is free, and leaves it to the control loop what becomes of the guests that it has caught.

It throttles by CPU quota. Unlike the freezer, that interrupts no system call: the guest only seems slow.
"""

import contextlib
import json
import os
import select
import socket
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from aenv_nodelet.children import messages
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import cores

MEMORY, DISK = "memory", "disk"
# In a cell's folder, once its guest has been throttled: its own CPU quota.
QUOTA_FILE = "cpu-quota"
# What guests can take in a second, for each core.
BYTES_A_SECOND = {MEMORY: 4 << 30, DISK: 1 << 30}
MIN_SECONDS = 0.004
MAX_SECONDS = 1
# A guest may grow by this share of what is free. However many do, they never use it up. Writers divide one
# share among them: no preemption gives disk back, so one of them must be left the room to finish.
ALLOWED_SHARE = 1 / 8
# What a guest may always grow by, and the least change in free room that is worth a scan.
NOISE_BYTES = 1 << 20
NICENESS = -10


@dataclass
class _Watch:
    # By resource: what it may grow by, if more than its share, and the least that it used in the shortage.
    allowance: dict[str, int]
    least: dict[str, int] = field(default_factory=dict)


class Throttler:
    def __init__(self, channel: socket.socket, cgroup: Cgroup, cells: Path, tops: Path, scale: float) -> None:
        self._scale = scale
        self._channel = channel
        self._cgroup = cgroup
        self._cells = cells
        self._tops = tops
        self._watches: dict[str, _Watch] = {}
        self._limit = 0
        self._due = 0.0
        # By resource. The nodelet has yet to say.
        self._headroom: dict[str, int] = {}
        # For each resource that is short: what was free at the last scan.
        self._scanned_at: dict[str, int] = {}
        # The cells whose guests have written since the disk became short.
        self._writers: set[str] = set()

    def run(self) -> None:
        received = b""
        while True:
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + min(map(self._check, self._headroom), default=MAX_SECONDS)
            if select.select([self._channel], [], [], max(self._due - time.monotonic(), 0))[0]:
                if not (data := self._channel.recv(1 << 16)):
                    return
                *lines, received = (received + data).split(b"\n")
                for request in map(json.loads, lines):
                    self._obey(request)
                    self._channel.sendall(messages.encode({"id": request["id"], "result": None}))

    def _obey(self, request: messages.Message) -> None:
        match request["verb"]:
            case "limit":
                self._limit, self._headroom, self._due = request["limit"], request["headroom"], 0
            case "watch":
                self._watches[request["cell"]] = _Watch(request["allowance"])
                for resource in self._scanned_at:
                    self._scanned_at[resource] = -NOISE_BYTES
            case "forget":
                self._watches.pop(request["cell"], None)
                self._writers.discard(request["cell"])

    def _check(self, resource: str) -> float:
        """Returns how long the next check may wait."""
        use = self._cgroup.memory_use()
        if resource == MEMORY:
            free = max(self._limit - use.held, 0)
        else:
            status = os.statvfs(self._tops.parent)
            free = max(status.f_bavail * status.f_frsize - use.dirty, 0)
        if free >= self._headroom[resource]:
            if self._scanned_at.pop(resource, None) is not None:
                for watch in self._watches.values():
                    watch.least.pop(resource, None)
                if resource == DISK:
                    self._writers.clear()
        elif not free or abs(free - self._scanned_at.get(resource, -NOISE_BYTES)) >= NOISE_BYTES:
            self._scanned_at[resource] = free
            self._scan(resource, int(free * ALLOWED_SHARE))
        margin = max(free - self._headroom[resource], free // 4)
        seconds = max(margin / (BYTES_A_SECOND[resource] * cores()), MIN_SECONDS)
        return min(seconds * self._scale, MAX_SECONDS)

    def _scan(self, resource: str, share: int) -> None:
        written = sizes_of_tops(self._tops) if resource == DISK else {}
        for cell_id, watch in list(self._watches.items()):
            with contextlib.suppress(OSError):  # its guest is going
                use = self._cgroup.child(cell_id).memory_use()
                used = use.held if resource == MEMORY else written.get(cell_id, 0) + use.dirty
                least = watch.least[resource] = min(watch.least.get(resource, used), used)
                if resource == DISK and used - least > NOISE_BYTES:
                    self._writers.add(cell_id)
                own = share // max(len(self._writers), 1) if resource == DISK else share
                if used - least > max(own, watch.allowance.get(resource, 0), NOISE_BYTES):
                    self._throttle(cell_id, resource)

    def _throttle(self, cell_id: str, resource: str) -> None:
        cgroup, path = self._cgroup.child(cell_id), self._cells / cell_id / QUOTA_FILE
        if not path.is_symlink():
            # A link is whole at once, and takes no page of a tmpfs.
            path.symlink_to(str(cgroup.cpu_quota()))
        cgroup.throttle()
        del self._watches[cell_id]
        self._channel.sendall(messages.encode({"throttled": cell_id, "resource": resource}))


def sizes_of_tops(folder: Path) -> dict[str, int]:
    """By cell: the bytes that its guest has written to its disks since its last capture."""
    sizes: dict[str, int] = {}
    for top in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            cell_id = top.name.partition(".")[0]
            sizes[cell_id] = sizes.get(cell_id, 0) + top.stat().st_blocks * 512
    return sizes


if __name__ == "__main__":
    with contextlib.suppress(PermissionError):
        os.nice(NICENESS)
    cells, tops, *controllers = map(Path, sys.argv[3:])
    with contextlib.suppress(ConnectionError):
        channel = socket.socket(fileno=int(sys.argv[1]))
        Throttler(channel, Cgroup(*controllers), cells, tops, float(sys.argv[2])).run()
