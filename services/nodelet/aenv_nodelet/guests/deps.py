"""What all guests of a node share."""

from dataclasses import dataclass
from pathlib import Path

from aenv_nodelet.devices.memory import MemoryFiles
from aenv_nodelet.devices.service import BlockService
from aenv_nodelet.guests.room import Room
from aenv_nodelet.guests.throttling import Throttling
from aenv_nodelet.layers.cache import Cache
from aenv_nodelet.layers.merging import Merger
from aenv_nodelet.layers.packers import Packers


@dataclass(frozen=True)
class GuestDeps:
    blocks: BlockService
    packers: Packers
    cache: Cache
    merger: Merger
    memory: MemoryFiles
    room: Room
    throttling: Throttling
    # Holds a GuestRecord for each cell.
    records: Path
    deadline_scale: float
