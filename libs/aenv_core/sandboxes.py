"""What the services must say alike of sandboxes."""

import heapq
from collections.abc import Mapping

from aenv_core.v1.nodelet_pb2 import Peer
from aenv_core.v1.sandbox_pb2 import SANDBOX_STATE_RUNNING, EndReason, Metric, Sandbox

HEAVIEST = 10
MIN_WOKEN_SECONDS = 300


def reason_name(reason: EndReason.ValueType) -> str:
    """As users see it, such as "node_lost"."""
    return EndReason.Name(reason).removeprefix("END_REASON_").lower()


def woken_seconds(sandbox: Sandbox) -> int:
    """How long it runs after traffic has resumed it, or 0 if none does. Traffic never causes a reboot."""
    status = sandbox.status
    wakes = sandbox.spec.auto_resume and (status.state == SANDBOX_STATE_RUNNING or not status.disk_only)
    return max(MIN_WOKEN_SECONDS, status.deadline.seconds - status.started_at.seconds) if wakes else 0


def as_peer(member: Sandbox) -> Peer:
    interfaces = member.spec.private_network.interfaces
    return Peer(sandbox_id=member.id, interfaces=interfaces, woken_seconds=woken_seconds(member))


def heaviest(metrics: Mapping[str, Metric]) -> list[str]:
    """The ids of those that use most memory and of those that use most CPU, by memory.

    Each node chooses among its own, and the scheduler among their choices.
    """
    by_memory = heapq.nlargest(HEAVIEST, metrics, lambda it: metrics[it].memory_used_bytes)
    by_cpu = heapq.nlargest(
        HEAVIEST, metrics, lambda it: metrics[it].cpu_used_percent * metrics[it].cpu_count
    )
    return sorted(dict.fromkeys(by_memory + by_cpu), key=lambda it: -metrics[it].memory_used_bytes)
