"""What all sandboxes of a node share."""

from collections.abc import Callable
from dataclasses import dataclass

from aenv_core.tasks import Tasks
from aenv_nodelet.guests.host import Host
from aenv_nodelet.sandboxes.headroom import Headroom
from aenv_nodelet.sandboxes.records import Records
from aenv_nodelet.storage.cache import Cache
from aenv_nodelet.storage.repository import Repository


@dataclass(frozen=True)
class Services:
    host: Host
    cache: Cache
    repository: Repository
    records: Records
    headroom: Headroom
    # Turns, which are waited for when the nodelet exits; and what waits on something, which is cancelled.
    turns: Tasks
    watchers: Tasks
    # Told of each change of status.
    changed: Callable[[str], None]
