"""Who gets a node's room, as pure functions of what it has measured. `turns` decides about busy guests."""

from collections.abc import Sequence
from typing import NamedTuple

from aenv_core.v1.nodelet_pb2 import Capacity
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.guests.room import Claim, Purpose
from aenv_nodelet.pressure.measurement import STALLING_PERCENT, Measurement

# A node starts nothing while less than this share of `node.memory_limit` is free.
EXHAUSTED_SHARE = 0.03
# With more than this share of memory free, some may go to starts that nobody has asked for yet.
AMPLE_SHARE = 0.4
# With less than this share free, paused sandboxes give up their frozen guests.
FROZEN_SHARE = 0.25
# In one decision, so that a lowered limit does not hold up other work.
MAX_FORGOTTEN = 256


class Policy(NamedTuple):
    # The share of memory to keep free by hibernating. 0 turns that off.
    reserve_percent: float
    # With no room made for this long, the guests that run are taken to be busy for good.
    stalled_seconds: float
    max_stored: int


class Waiting(NamedTuple):
    claim: Claim
    # In seconds: since it came, and since it came or a claim last found room, whichever is later.
    age: float = 0
    stalled: float = 0


class Candidate(NamedTuple):
    """A running sandbox that may be looked at, to hibernate it if it is idle."""

    id: str
    held_mib: int
    # It would be looked at even with no pressure, as `node.hibernate_after_seconds` asks.
    due: bool


class Load(NamedTuple):
    # By purpose, and then oldest first.
    line: Sequence[Waiting] = ()
    # Given to claims under way, which the measurement does not show yet.
    granted_mib: int = 0
    granted_disk_mib: int = 0
    # How many more captures may run. Each also takes some of the services' memory.
    captures_left: int = 1 << 30
    # What the first of the guests that are throttled for memory wants. It comes before wakes and starts.
    wanted_mib: int = 0
    # What the looks and captures under way would free.
    freeing_mib: int = 0
    # Longest idle first.
    candidates: Sequence[Candidate] = ()
    # Paused sandboxes that the store has too.
    stored: int = 0


class Decision(NamedTuple):
    # The places in the line of the claims that go ahead.
    grants: list[int]
    # The candidates to look at, and whether each is wanted for its memory.
    looks: dict[str, bool]
    # How many stored sandboxes to drop from the node.
    forget: int
    may_prewarm: bool


def decide(node: Measurement, load: Load, policy: Policy) -> Decision:
    lacking = lacking_mib(node, load, policy)
    looks, left = {}, lacking - load.freeing_mib
    for candidate in load.candidates:
        if left > 0 or candidate.due:
            looks[candidate.id] = left > 0
            left -= candidate.held_mib

    forget = min(max(load.stored - policy.max_stored, 0), MAX_FORGOTTEN)
    ample = node.memory.free_mib > node.memory.total_mib * AMPLE_SHARE and lacking <= 0
    return Decision(grants(node, load, policy), looks, forget, ample and node.disk_budget.spare_mib > 0)


def grants(node: Measurement, load: Load, policy: Policy) -> list[int]:
    """Wakes and starts keep their order, or a large one would never come. Any capture that fits may pass."""
    granted, blocked = [], load.wanted_mib > 0
    for place, waiting in enumerate(load.line):
        claim = waiting.claim
        if claim.purpose is not Purpose.CAPTURE and blocked:
            break
        if shortfall(node, load, claim, past_configured=waiting.stalled > policy.stalled_seconds):
            # A capture that waits for the disk would gain nothing from the memory that it kept from others.
            blocked = blocked or claim.purpose is not Purpose.CAPTURE
            continue
        granted.append(place)
        load = load._replace(
            granted_mib=load.granted_mib + claim.memory_mib,
            granted_disk_mib=load.granted_disk_mib + claim.disk_mib,
            captures_left=load.captures_left - (claim.purpose is Purpose.CAPTURE),
        )
    return granted


def shortfall(node: Measurement, load: Load, claim: Claim, *, past_configured: bool = False) -> str:
    """What the claim lacks, or "" if it fits."""
    memory, disk = node.memory_budget, node.disk_budget
    if claim.purpose is Purpose.CAPTURE:
        if load.captures_left <= 0:
            return "its node is busy with other captures"
        memory_mib = memory.last_mib
    else:
        limits = [] if past_configured else [limit.free_mib for limit in node.configured]
        memory_mib = min([memory.spare_mib, *limits])
    if claim.memory_mib > (memory_mib := max(memory_mib - load.granted_mib, 0)):
        return f"it needs {claim.memory_mib} MiB of memory, and its node can spare {memory_mib}"
    if claim.disk_mib > (disk_mib := max(disk.last_mib - load.granted_disk_mib, 0)):
        return f"it needs {claim.disk_mib} MiB of disk, and its node can spare {disk_mib}"
    return ""


def lacking_mib(node: Measurement, load: Load, policy: Policy) -> int:
    """How much should be freed, to have the reserve and serve all that wait."""
    if not policy.reserve_percent:
        return 0
    # The page cache counts as free, unless tasks are waiting for what was dropped from it.
    share = policy.reserve_percent / 100 * (1.5 if node.stalled_percent > STALLING_PERCENT else 1)
    short = max(int(it.total_mib * share) - it.free_mib for it in (*node.enforced, *node.configured))
    asked = sum(waiting.claim.memory_mib for waiting in load.line)
    return max(short, -node.memory_budget.spare_mib) + load.granted_mib + load.wanted_mib + asked


def unwanted_frozen_mib(node: Measurement, load: Load, policy: Policy) -> int:
    """How much paused sandboxes should give up. They keep their guests only while memory is plentiful."""
    plenty = int(node.memory.total_mib * FROZEN_SHARE)
    lacking = lacking_mib(node, load, policy._replace(reserve_percent=policy.reserve_percent or 1))
    return max(plenty - node.memory.free_mib, lacking)


def overpromised(capacity: Capacity, *amounts: Capacity) -> bool:
    fields = ("sandboxes", "cpu_count", "memory_mib")
    return any(sum(getattr(it, name) for it in amounts) > getattr(capacity, name) for name in fields)


def refusal(node: Measurement, capacity: Capacity, reserved: Capacity, wanted: Resources) -> str:
    """The limit that one more sandbox would pass, or "" if it may get in line."""
    if reserved.sandboxes >= capacity.sandboxes:
        return f"it runs {reserved.sandboxes} sandboxes (node.max_sandboxes)"
    if reserved.cpu_count + wanted.cpu_count > capacity.cpu_count:
        return f"{reserved.cpu_count} of its {capacity.cpu_count} CPUs are promised (node.cpu_overcommit)"
    if reserved.memory_mib + wanted.memory_mib > capacity.memory_mib:
        return f"{reserved.memory_mib} of its {capacity.memory_mib} MiB are promised (node.memory_overcommit)"
    if wanted.memory_mib > (host_mib := node.enforced[0].total_mib):
        return f"it has only {host_mib} MiB of memory"
    if any(limit.free_mib < limit.total_mib * EXHAUSTED_SHARE for limit in node.configured):
        return f"only {node.memory.free_mib} MiB of its memory are free (node.memory_limit)"
    return ""


def disk_refusal(node: Measurement, coming_mib: int | None) -> str:
    """Why the disk takes no sandbox, or "". For a new one, `coming_mib` is what others are yet to write."""
    disk = node.disk_budget
    if (disk.last_mib if coming_mib is None else disk.spare_mib) < 0:
        return f"only {disk.free_mib} MiB of its disk are free"
    if disk.spare_mib < (coming_mib or 0) > 0:
        return (
            f"only {disk.free_mib} MiB of its disk are free, and its newest sandboxes may take {coming_mib}"
        )
    return ""
