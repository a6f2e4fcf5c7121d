"""What becomes of busy guests when they want more than the node has, as a pure function.

Sharing the shortage evenly would leave every guest with half of what it needs, and none able to finish. So
the guest that has run longest gets what it wants first, and the newest make room for it: they are preempted,
which captures them and stops them until their turn comes. A guest that never finishes is preempted too, once
it has had its turn and others have waited. A guest is ended only when all of that has stalled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aenv_nodelet.guests.room import Purpose
from aenv_nodelet.guests.throttler import DISK, MEMORY
from aenv_nodelet.pressure.decide import Load
from aenv_nodelet.pressure.measurement import Budget, Measurement

# The least that is worth giving a guest, and the least that a throttled one is taken to want.
STEP_MIB = 8
MIN_WANT_MIB = 64
# Seconds, before scaling. So long a guest waits for idle ones to hibernate, before a busy one is preempted.
PATIENCE = 1
# A turn lasts at least this long, and so much for each MiB, so that most of it is not spent on copying.
TURN = 5
TURN_PER_MIB = 0.02
# A wake that has waited this long has a guest preempted for it, even though the line moves.
OVERDUE = 20
STALLED = 10
# A throttled guest still writes a MiB or two a second. So once half of the disk's floor is gone, a longer
# stall would only take the rest, and cost more guests in the end.
SINKING = 2
# A guest that is still growing is ended sooner than one that holds this many times as much and is not.
GROWING_WEIGHT = 4
# A released guest that has not grown for this long has taken what it needs.
SATED = 0.25


class Runner(NamedTuple):
    """A guest that runs, or is throttled."""

    id: str
    size_mib: int
    held_mib: int
    # What only the node's disk has of it.
    written_mib: int
    # Seconds since it was started, woken or given its turn.
    turn: float
    preemptible: bool
    # The resource for which it is throttled, if any, and for how many seconds.
    throttled: str = ""
    waited: float = 0

    @property
    def want_mib(self) -> int:
        """A guess at how much more it will take."""
        return max(min(self.size_mib - self.held_mib, max(self.held_mib, MIN_WANT_MIB)), STEP_MIB)

    def use_mib(self, resource: str) -> int:
        return self.held_mib if resource == MEMORY else self.written_mib


class Favour(NamedTuple):
    """The last guest that was let into a resource's headroom, and how many seconds ago."""

    id: str = ""
    age: float = float("inf")


class Reservation(NamedTuple):
    """Memory that is kept from others while a released guest takes it, which is slow if CPUs are scarce.

    Without it a guest that was preempted to make this room would be woken straight back into it.
    """

    held_mib: int
    goal_mib: int
    # Times of one clock, in seconds.
    made_at: float
    grew_at: float

    @property
    def left_mib(self) -> int:
        return self.goal_mib - self.held_mib

    def follow(self, held_mib: int, now: float, scale: float) -> "Reservation | None":
        """None once the guest has taken it all, has stopped growing, or has had a whole turn."""
        new = self._replace(held_mib=held_mib, grew_at=now) if held_mib > self.held_mib else self
        lapsed = now > min(new.grew_at + SATED * scale, new.made_at + TURN * scale)
        return None if lapsed or new.left_mib <= 0 else new


@dataclass
class Turns:
    # The throttled guests that run on, and the MiB that each may take before it is throttled again.
    release: dict[str, int] = field(default_factory=dict)
    # Those among them that take from the headroom, by resource.
    favoured: dict[str, str] = field(default_factory=dict)
    preempt: list[str] = field(default_factory=list)
    # The guests to end, by the resource that has run out.
    evict: dict[str, str] = field(default_factory=dict)
    # What the first guest that stays throttled for memory wants.
    wanted_mib: int = 0
    # The MiB to keep for each guest that is released into spare memory.
    reserve: dict[str, int] = field(default_factory=dict)


def take_turns(
    node: Measurement, load: Load, runners: Sequence[Runner], favours: dict[str, Favour], scale: float
) -> Turns:
    turns = Turns()
    runners = sorted(runners, key=lambda it: -it.turn)
    _share_memory(turns, node, load, runners, favours.get(MEMORY, Favour()), scale)

    disk = node.disk_budget
    disk = disk._replace(free_mib=disk.free_mib - load.granted_disk_mib)
    # The one that has written most is the nearest to finishing, or else the one to be ended.
    writers = sorted((it for it in runners if it.throttled == DISK), key=lambda it: -it.written_mib)
    if disk.spare_mib >= STEP_MIB:
        turns.release |= {it.id: 0 for it in writers}
    elif writers:
        _last_resort(turns, DISK, disk, writers[0], runners, favours.get(DISK, Favour()), scale)
    turns.preempt = [name for name in turns.preempt if name not in turns.release]
    return turns


def _share_memory(
    turns: Turns, node: Measurement, load: Load, runners: list[Runner], favour: Favour, scale: float
) -> None:
    memory = node.memory_budget
    memory = memory._replace(free_mib=memory.free_mib - load.granted_mib)
    spare, throttled = memory.spare_mib, [it for it in runners if it.throttled == MEMORY]
    while throttled and spare >= min(throttled[0].want_mib, MIN_WANT_MIB):
        spare -= throttled[0].want_mib
        turns.reserve[throttled[0].id] = throttled[0].want_mib
        turns.release[throttled.pop(0).id] = 0
    first = throttled[0] if throttled else None
    turns.wanted_mib = first.want_mib if first else 0

    wakes = [it for it in load.line if it.claim.purpose is Purpose.WAKE]
    due = [it for it in wakes if it.age > OVERDUE * scale or (it is wakes[0] and it.stalled > TURN * scale)]
    lacking = turns.wanted_mib - spare - load.freeing_mib
    victims = [it for it in runners if it.preemptible and it.id not in turns.release]
    # The newest of those that cannot run anyway. A container's clocks stand still once it is captured.
    for junior in reversed([it for it in throttled[1:] if it in victims]):
        if junior.waited > TURN * scale or (first and lacking > 0 and first.waited > PATIENCE * scale):
            turns.preempt.append(junior.id)
            lacking -= junior.held_mib
    if due or (first and first.waited > TURN * scale):
        lacking += sum(it.claim.memory_mib for it in due)
        for runner in victims:
            had_turn = runner.turn > max(TURN, runner.held_mib * TURN_PER_MIB) * scale
            if lacking > 0 and had_turn and runner.id not in turns.preempt and (due or runner is not first):
                turns.preempt.append(runner.id)
                lacking -= runner.held_mib

    others = [it for it in victims if it is not first]
    if first and first.waited > PATIENCE * scale and not (others or turns.preempt or load.freeing_mib):
        _last_resort(turns, MEMORY, memory, first, runners, favour, scale)


def _last_resort(
    turns: Turns,
    resource: str,
    budget: Budget,
    first: Runner,
    runners: list[Runner],
    favour: Favour,
    scale: float,
) -> None:
    """Lets one guest at a time have half of what is left above the floor. With nothing left, ends one."""
    sinking = resource == DISK and budget.free_mib < budget.floor_mib // 2
    if budget.last_mib >= 2 * STEP_MIB:
        another_runs = any(it.id == favour.id != first.id for it in runners)
        if not another_runs or favour.age > 2 * PATIENCE * scale:
            turns.release[first.id] = budget.last_mib // 2
            turns.favoured[resource] = first.id
    elif min(first.waited, favour.age) > (SINKING if sinking else STALLED) * scale:

        def blame(runner: Runner) -> int:
            return runner.use_mib(resource) * (GROWING_WEIGHT if runner.throttled == resource else 1)

        turns.evict[resource] = max(reversed(runners), key=blame).id
