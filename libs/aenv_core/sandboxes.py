"""What the services must say alike of sandboxes."""

import heapq
from collections.abc import Mapping

from aenv_core.v1.sandbox_pb2 import EndReason, Metric

HEAVIEST = 10


def reason_name(reason: EndReason.ValueType) -> str:
    """As users see it, such as "node_lost"."""
    return EndReason.Name(reason).removeprefix("END_REASON_").lower()


def heaviest(metrics: Mapping[str, Metric]) -> list[str]:
    """The ids of those that use most memory and of those that use most CPU, by memory.

    Each node chooses among its own, and the scheduler among their choices.
    """
    by_memory = heapq.nlargest(HEAVIEST, metrics, lambda it: metrics[it].memory_used_bytes)
    by_cpu = heapq.nlargest(
        HEAVIEST, metrics, lambda it: metrics[it].cpu_used_percent * metrics[it].cpu_count
    )
    return sorted(dict.fromkeys(by_memory + by_cpu), key=lambda it: -metrics[it].memory_used_bytes)
