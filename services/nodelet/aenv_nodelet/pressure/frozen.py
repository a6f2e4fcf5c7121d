"""Taking their frozen guests from paused sandboxes, which is the first way in which a node makes room."""

import contextlib
import time

from aenv_core.v1.nodelet_pb2 import Capacity
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.pressure.decide import overpromised
from aenv_nodelet.sandboxes.index import Sandboxes

# A guest that has not gone by then may be waiting for the store, so the node looks for room elsewhere too.
GOING_SECONDS = 5


def make_room(sandboxes: Sandboxes, admission: Admission, wanted_mib: int) -> int:
    """Takes the oldest, until that much is on its way and the rest fit in what the node has not promised.

    Returns the MiB that are about to be free.
    """
    kept, going_mib = Capacity(), 0
    kept.CopyFrom(sandboxes.frozen_size)
    recently = time.monotonic() - GOING_SECONDS * sandboxes.deps.deadline_scale
    for sandbox in sandboxes.frozen.values():
        if going_mib >= wanted_mib and not overpromised(admission.capacity, admission.reserved, kept):
            break
        sandbox.pausing.give_up_guest()
        size = sandbox.record.sandbox.spec.resources
        kept.sandboxes -= 1
        kept.cpu_count -= size.cpu_count
        kept.memory_mib -= size.memory_mib
        if sandbox.guest and sandbox.pausing.unwanted_at > recently:
            with contextlib.suppress(OSError):  # it is going
                going_mib += sandbox.guest.cell.cgroup.memory_held() >> 20
    return going_mib
