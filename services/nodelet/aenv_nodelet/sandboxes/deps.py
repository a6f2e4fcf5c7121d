"""What all sandboxes of a node share, and what they need of the floors above them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from aenv_core.tasks import Tasks
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.changes.worker import Comparers
from aenv_nodelet.guests.lifecycle import Guests
from aenv_nodelet.guests.room import Room
from aenv_nodelet.layers.cache import Cache
from aenv_nodelet.layers.repository import Repository
from aenv_nodelet.sandboxes.checkpoints import Checkpoints
from aenv_nodelet.sandboxes.networks import Networks
from aenv_nodelet.sandboxes.outbox import Outbox
from aenv_nodelet.sandboxes.records import Records
from aenv_nodelet.warm.pool import WarmPool
from aenv_nodelet.warm.snapshots import WarmSnapshots


class Admission(Room, Protocol):
    """The node's capacity, as `pressure` hands it out."""

    def admit(self, holder: str, wanted: Resources, *, is_new: bool = True) -> None:
        """Reserves the resources, or raises NoCapacity."""

    def reserve(self, holder: str, resources: Resources) -> None:
        """Reserves them whether or not they fit, for a guest that runs already."""

    def release(self, holder: str) -> None: ...


class Tunnel(Protocol):
    """A gateway's connection to a sandbox."""

    @property
    def can_park(self) -> bool: ...

    def park(self) -> None:
        """Lets go of the guest, unknown to the gateway, until the gateway sends its next request."""

    def close_if_parked(self) -> None: ...


@dataclass(frozen=True)
class SandboxDeps:
    guests: Guests
    warm_pool: WarmPool
    warm_snapshots: WarmSnapshots
    cache: Cache
    repository: Repository
    records: Records
    checkpoints: Checkpoints
    outbox: Outbox
    comparers: Comparers
    networks: Networks
    room: Admission
    # The folder of the marks that `OpenRequests` makes.
    request_marks: Path
    deadline_scale: float
    keep_frozen_seconds: float
    # An exiting nodelet waits for the operations, and cancels the watchers.
    operations: Tasks = field(default_factory=Tasks)
    watchers: Tasks = field(default_factory=Tasks)
