"""Which node a sandbox goes to. Pure functions.

The node that would be least loaded wins. A node that has the sandbox's template gets a head start, so
a template's sandboxes gather until that node is a few ahead of another, and then spread.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from aenv_core.runtimes import Runtime

# In sandboxes of the size that is being placed.
TEMPLATE_HEAD_START = 6
# As a share of the node, as moving a paused sandbox costs a download of layers that no other uses.
HOME_HEAD_START = 0.25
# Nodes are overcommitted, so real use counts too: from these percentages on, up to a whole node's load.
MEMORY_STRAIN = 50
DISK_STRAIN = 80


class Usage(NamedTuple):
    cpu_count: int = 0
    memory_mib: int = 0
    starting: int = 0
    running: int = 0
    paused: int = 0

    def plus(self, other: "Usage", times: int = 1) -> "Usage":
        return Usage(*(mine + theirs * times for mine, theirs in zip(self, other, strict=True)))


class Capacity(NamedTuple):
    cpu_count: int
    memory_mib: int
    sandboxes: int


class Requirements(NamedTuple):
    cpu_count: int
    memory_mib: int
    # The runtime that saved the sandbox's memory. None if the sandbox boots.
    runtime: Runtime | None = None
    # The digest of the sandbox's manifest, if other sandboxes start from that too.
    template: str = ""
    # The node that holds its paused state, and whether no other will do.
    home: str = ""
    pinned: bool = False
    avoid: frozenset[str] = frozenset()
    # If this is room for several sandboxes: the memory of the largest.
    largest_mib: int = 0


class Candidate(NamedTuple):
    id: str
    runtime: Runtime
    capacity: Capacity
    usage: Usage
    has_template: bool = False
    # The node is late with its reports or has just failed a call, so any other node is better.
    suspect: bool = False
    memory_used_percent: int = 0
    disk_used_percent: int = 0
    # The node says that it takes no starts now, so any other node that answers is better.
    short: bool = False
    # With no overcommit. 0 if it is not known.
    host_memory_mib: int = 0


def suits(need: Requirements, node: Candidate) -> bool:
    """Whether the node could take the sandbox, if it had the room."""
    allowed = node.id == need.home if need.pinned else node.id not in need.avoid
    return allowed and (need.runtime is None or node.runtime.restores(need.runtime))


def exceeded(need: Requirements, node: Candidate) -> str | None:
    """The first of the node's limits that the sandbox would pass."""
    used, most = node.usage, node.capacity
    if 0 < node.host_memory_mib < (need.largest_mib or need.memory_mib):
        return f"the {node.host_memory_mib} MiB of memory that its host has"
    if used.starting + used.running >= most.sandboxes:
        return f"its limit of {most.sandboxes} sandboxes (node.max_sandboxes)"
    if used.memory_mib + need.memory_mib > most.memory_mib:
        return f"its limit of {most.memory_mib} MiB of memory (node.memory_overcommit)"
    if used.cpu_count + need.cpu_count > most.cpu_count:
        return f"its limit of {most.cpu_count} CPUs (node.cpu_overcommit)"
    return None


def choose(need: Requirements, nodes: Iterable[Candidate]) -> Candidate | None:
    fitting = (node for node in nodes if suits(need, node) and not exceeded(need, node))
    return min(fitting, key=lambda node: (node.suspect, node.short, _cost(need, node), node.id), default=None)


def _cost(need: Requirements, node: Candidate) -> float:
    def share(cpu_count: int, memory_mib: int, sandboxes: int) -> float:
        most = node.capacity
        return max(cpu_count / most.cpu_count, memory_mib / most.memory_mib, sandboxes / most.sandboxes)

    used = node.usage
    load = share(used.cpu_count, used.memory_mib, used.starting + used.running)
    for percent, start in ((node.memory_used_percent, MEMORY_STRAIN), (node.disk_used_percent, DISK_STRAIN)):
        load += max(0, percent - start) / (100 - start)
    step = share(need.cpu_count, need.memory_mib, 1)
    # A start under way counts twice: it is what keeps a node busy.
    steps = 1 + used.starting - TEMPLATE_HEAD_START * node.has_template
    return load + step * steps - HOME_HEAD_START * (node.id == need.home)


def name_limits(need: Requirements, nodes: Sequence[Candidate]) -> str:
    """Why none of these nodes, which all suit the sandbox, has room for it."""
    limits = [f"node {node.id} would pass {limit}" for node in nodes if (limit := exceeded(need, node))]
    return "; ".join(limits[:3]) + (f"; and so would {len(limits) - 3} more" if len(limits) > 3 else "")
