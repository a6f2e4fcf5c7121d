"""What a node does about its load, as pure functions of what it has measured."""

from collections.abc import Sequence
from typing import NamedTuple

from aenv_core.v1.nodelet_pb2 import Capacity
from aenv_core.v1.sandbox_pb2 import Resources

# A node starts nothing while less than this is free: the smaller of the two.
FLOOR_MIB = 512
FLOOR_SHARE = 0.03
# With more than this share of memory free, some may go to starts that nobody has asked for yet.
AMPLE_SHARE = 0.4
# In one decision, so that a lowered limit does not hold up other work.
MAX_FORGOTTEN = 256


class Supply(NamedTuple):
    free_mib: int = 0
    total_mib: int = 0

    @property
    def used_percent(self) -> int:
        return (self.total_mib - self.free_mib) * 20 // max(self.total_mib, 1) * 5

    @property
    def exhausted(self) -> bool:
        return self.free_mib < min(FLOOR_MIB, self.total_mib * FLOOR_SHARE)


class Measurement(NamedTuple):
    # The limits on memory that the kernel enforces: the host's first, then those of enclosing cgroups.
    enforced: Sequence[Supply]
    # Of `node.memory_limit`, if that is set.
    configured: Sequence[Supply]
    disk: Supply

    @property
    def memory(self) -> Supply:
        """The limit with the least left."""
        return min([*self.enforced, *self.configured])


class Policy(NamedTuple):
    # The share of memory to keep free by hibernating. 0 turns that off.
    reserve_percent: float
    # With no room made for this long, the guests that run are taken to be busy for good.
    stalled_seconds: float
    max_stored: int


class Wake(NamedTuple):
    """A hibernating sandbox that waits for memory."""

    mib: int
    # Since it came, or since a wake last found room, whichever is later.
    waited: float


class Candidate(NamedTuple):
    """A running sandbox that may be looked at, to hibernate it if it is idle."""

    id: str
    held_mib: int
    # It would be looked at even with no pressure, as `node.hibernate_after_seconds` asks.
    due: bool


class Load(NamedTuple):
    wakes: Sequence[Wake] = ()
    # Given to wakes under way, which the measurement does not show yet.
    granted_mib: int = 0
    # What the looks under way would free.
    freeing_mib: int = 0
    # Longest idle first.
    candidates: Sequence[Candidate] = ()
    # Paused sandboxes that the store has too.
    stored: int = 0


class Decision(NamedTuple):
    # For the first wakes in line: "" to go ahead, or why not. The others wait on.
    wakes: list[str]
    # Whether one of them found room, as opposed to being let through after a stall.
    found_room: bool
    # The candidates to look at, and whether each is wanted for its memory.
    looks: dict[str, bool]
    # How many stored sandboxes to drop from the node.
    forget: int
    may_prewarm: bool


def decide(node: Measurement, load: Load, policy: Policy) -> Decision:
    answers, found_room, granted = [], False, load.granted_mib
    for wake in load.wakes:
        if node.memory.free_mib - granted >= wake.mib:
            found_room = True
        elif found_room or wake.waited <= policy.stalled_seconds:
            break
        # After a stall only the kernel's limits count.
        elif (free := min(node.enforced).free_mib - granted) < wake.mib:
            answers.append(f"it needs {wake.mib} MiB, and {free} MiB are free")
            continue
        answers.append("")
        granted += wake.mib

    lacking = lacking_mib(node, load._replace(wakes=load.wakes[len(answers) :], granted_mib=granted), policy)
    looks, left = {}, lacking - load.freeing_mib
    for candidate in load.candidates:
        if left > 0 or candidate.due:
            looks[candidate.id] = left > 0
            left -= candidate.held_mib

    forget = min(max(load.stored - policy.max_stored, 0), MAX_FORGOTTEN)
    ample = node.memory.free_mib > node.memory.total_mib * AMPLE_SHARE and lacking <= 0
    return Decision(answers, found_room, looks, forget, ample)


def lacking_mib(node: Measurement, load: Load, policy: Policy) -> int:
    """How much should be freed, to have the reserve and let all in line wake."""
    if not policy.reserve_percent:
        return 0
    limits = (*node.enforced, *node.configured)
    short = max(int(it.total_mib * policy.reserve_percent / 100) - it.free_mib for it in limits)
    return short + load.granted_mib + sum(wake.mib for wake in load.wakes)


def refusal(node: Measurement, capacity: Capacity, reserved: Capacity, wanted: Resources) -> str:
    """The limit that one more sandbox would pass, or "" if it fits."""
    if reserved.sandboxes >= capacity.sandboxes:
        return f"it runs {reserved.sandboxes} sandboxes (node.max_sandboxes)"
    if reserved.cpu_count + wanted.cpu_count > capacity.cpu_count:
        return f"{reserved.cpu_count} of its {capacity.cpu_count} CPUs are promised (node.cpu_overcommit)"
    if reserved.memory_mib + wanted.memory_mib > capacity.memory_mib:
        return f"{reserved.memory_mib} of its {capacity.memory_mib} MiB are promised (node.memory_overcommit)"
    if wanted.memory_mib > (host_mib := node.enforced[0].total_mib):
        return f"it has only {host_mib} MiB of memory"
    if node.memory.exhausted:
        return f"only {node.memory.free_mib} MiB of its memory are free"
    if node.disk.exhausted:
        return f"only {node.disk.free_mib} MiB of its disk are free"
    return ""
