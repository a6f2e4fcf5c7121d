"""What a private network's members mean for placing and starting one of them. No I/O.

All members that depend on a node depend on the same one, the network's home. The transaction that gives a
member its node checks that under the network's lock. A network whose members are all durable has no home.
"""

from collections.abc import Iterable

from aenv_core import networks
from aenv_core.sandboxes import as_peer
from aenv_core.v1.nodelet_pb2 import Peer
from aenv_core.v1.sandbox_pb2 import Membership
from aenv_scheduler.entry import RUNNING, Entry
from aenv_scheduler.placement import Requirements


def but(sandbox_id: str, members: Iterable[Entry]) -> list[Entry]:
    return [member for member in members if member.id != sandbox_id]


def home_of(members: Iterable[Entry]) -> str:
    return next((member.node_id for member in members if member.bound), "")


def may_go_to(node_id: str, others: Iterable[Entry]) -> bool:
    return home_of(others) in ("", node_id)


def beside(others: Iterable[Entry], need: Requirements) -> Requirements:
    return need._replace(home=home, pinned=True) if (home := home_of(others)) else need


def room_for_all(members: Iterable[Entry], need: Requirements) -> Requirements:
    """For the first of them to be placed, since the rest have to follow it."""
    sizes = [member.sandbox.spec.resources for member in members]
    return need._replace(
        cpu_count=sum(size.cpu_count for size in sizes),
        memory_mib=sum(size.memory_mib for size in sizes),
        largest_mib=max((size.memory_mib for size in sizes), default=0),
    )


def assign(wanted: Membership, others: Iterable[Entry], own: Membership | None = None) -> Membership:
    return networks.assign(wanted, (member.membership for member in others), own)


def absent(others: Iterable[Entry]) -> list[Peer]:
    """Those that the network's node may not know of."""
    return [as_peer(member.sandbox) for member in others if member.status.state != RUNNING]
