"""Reserving room on a node, and the queue of requests that wait for room.

Placement scores a bounded number of nodes: the holders of the sandbox's state or template, nodes that have
just made room, and a random few. All nodes are scored only when none of these fits.
"""

import asyncio
import contextlib
import random
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from cachetools import LRUCache

from aenv_core import metrics
from aenv_core.errors import NoCapacity, Unavailable, WrongState
from aenv_core.runtimes import runtime_of
from aenv_scheduler import placement
from aenv_scheduler.fleet import Fleet, Node
from aenv_scheduler.placement import Candidate, Capacity, Requirements, Usage
from aenv_scheduler.timeouts import Timeouts

MAX_WAITING = 10_000
_SAMPLE = 8
_TEMPLATES = 4096
# A node that calls itself full is left alone for a moment, and is then tried with one start at a time.
_REST_SECONDS = 0.5
_WARY_SECONDS = 5


def full(action: str, place: str, cause: object) -> NoCapacity:
    """For a refusal that waiting may cure. Harbor waits only if it reads "maximum number of concurrent"."""
    return NoCapacity(
        f"cannot {action}: {place} has the maximum number of concurrent sandboxes that it has room for, "
        f"so try again later: {cause}"
    )


class QueueTimeout(Exception):
    """A request's wait in the queue has ended with no room for it."""

    def __init__(self, error: NoCapacity | Unavailable) -> None:
        self.error = error


class Reservation:
    """Room on a node, from the choice until the directory has counted the sandbox there."""

    def __init__(self, admission: "Admission", node: Node, need: Requirements) -> None:
        self.node_id = node.row.id
        self._admission = admission
        self._node = node
        self._usage = Usage(need.cpu_count, need.memory_mib, starting=1)
        node.reserved = node.reserved.plus(self._usage)
        node.starts += 1

    def counted(self) -> None:
        self._node.reserved = self._node.reserved.plus(self._usage, -1)
        self._usage = Usage()

    def refused(self, error: NoCapacity, deadline: float) -> None:
        """Raises the node's refusal if it is too late to go on to another."""
        self._node.refused_at, self._node.refusal = time.monotonic(), str(error)
        if time.monotonic() > deadline + _WARY_SECONDS:
            raise full("place a sandbox", f"node {self.node_id}", error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.counted()
        self._node.starts -= 1
        self._admission.wake()


@dataclass(eq=False)
class _Waiter:
    need: Requirements
    hung_up: asyncio.Event
    admitted: asyncio.Future[Reservation | None]


class Admission:
    def __init__(self, fleet: Fleet, timeouts: Timeouts) -> None:
        self._fleet = fleet
        self._timeouts = timeouts
        self._waiting: dict[_Waiter, None] = {}
        self._waking = False
        self._recently_freed: deque[str] = deque(maxlen=_SAMPLE // 2)
        # The nodes that this replica last sent each template to. Only a hint.
        self._holders: LRUCache[str, deque[str]] = LRUCache(_TEMPLATES)
        fleet.on_room = self._note_room

    def deadline(self) -> float:
        return time.monotonic() + self._timeouts.queue

    async def reserve(
        self, need: Requirements, action: str, deadline: float, hung_up: asyncio.Event
    ) -> Reservation:
        """Queues until the deadline. A request that does not fit holds up no smaller request behind it."""
        if self._waking:
            self._admit()
        if reservation := self._place(need):
            return reservation
        self._refuse_unschedulable(need, action)
        if len(self._waiting) >= MAX_WAITING:
            raise full(action, "the cluster", f"{MAX_WAITING} requests, the most, already wait for room")
        waiter = _Waiter(need, hung_up, asyncio.get_running_loop().create_future())
        self._waiting[waiter] = None
        try:
            with metrics.stage("queue"):
                await asyncio.wait([waiter.admitted], timeout=max(0, deadline - time.monotonic()))
        finally:
            self._waiting.pop(waiter, None)
        if waiter.admitted.done() and (reservation := waiter.admitted.result()):
            return reservation
        raise QueueTimeout(self._explain(need, action))

    def has_room(self, need: Requirements) -> bool:
        """At its home."""
        return placement.choose(need, self._candidates(self._open([need.home], need))) is not None

    def count_waiting(self) -> dict[str, int]:
        creates = sum(bool(waiter.need.template) for waiter in self._waiting)
        return {"create": creates, "resume": len(self._waiting) - creates}

    def wake(self) -> None:
        if self._waiting and not self._waking:
            self._waking = True
            asyncio.get_running_loop().call_soon(self._admit)

    def _note_room(self, node: Node) -> None:
        self._recently_freed.append(node.row.id)
        self.wake()

    def _admit(self) -> None:
        self._waking = False
        unplaceable: set[Requirements] = set()
        # Resumes go first: each belongs to work that is under way.
        for waiter in sorted(self._waiting, key=lambda waiter: bool(waiter.need.template)):
            reservation = None
            if not waiter.hung_up.is_set():
                need = waiter.need
                kind = need._replace(template="", home=need.home if need.pinned else "")
                if kind in unplaceable or not (reservation := self._place(need)):
                    unplaceable.add(kind)
                    continue
            del self._waiting[waiter]
            waiter.admitted.set_result(reservation)

    def _place(self, need: Requirements) -> Reservation | None:
        group = [] if need.pinned else self._fleet.able_to_restore(need.runtime)
        holders = self._holders.get(need.template) or deque(maxlen=_SAMPLE)
        few = {need.home, *holders, *self._recently_freed, *random.sample(group, min(len(group), _SAMPLE))}
        choice = placement.choose(need, self._candidates(self._open(few, need), holders))
        if (choice is None or choice.suspect or choice.short) and len(group) > _SAMPLE:
            choice = placement.choose(need, self._candidates(self._open(group, need), holders))
        if choice is None:
            return None
        if need.template:
            with contextlib.suppress(ValueError):
                holders.remove(choice.id)
            holders.append(choice.id)
            self._holders[need.template] = holders
        return Reservation(self, self._fleet.nodes[choice.id], need)

    def _open(self, node_ids: Iterable[str], need: Requirements) -> Iterator[str]:
        for node in filter(None, map(self._fleet.nodes.get, node_ids)):
            rest = _WARY_SECONDS if node.starts else _REST_SECONDS
            if _serves(node, need) and time.monotonic() - node.refused_at > rest:
                yield node.row.id

    def _candidates(self, node_ids: Iterable[str], holders: Iterable[str] = ()) -> list[Candidate]:
        found = []
        for node in map(self._fleet.nodes.__getitem__, node_ids):
            most = node.info.capacity
            found.append(
                Candidate(
                    node.row.id,
                    runtime_of(node.info.runtime),
                    Capacity(most.cpu_count, most.memory_mib, most.sandboxes),
                    node.row.usage.plus(node.reserved) if node.starts else node.row.usage,
                    has_template=node.row.id in holders,
                    suspect=node.unreachable or node.silence > self._timeouts.late,
                    memory_used_percent=node.info.memory_used_percent,
                    disk_used_percent=node.info.disk_used_percent,
                    short=bool(node.info.shortage),
                    host_memory_mib=node.info.host_memory_mib,
                )
            )
        return found

    def _refuse_unschedulable(self, need: Requirements, action: str) -> None:
        """Waiting is of no use if none of the known nodes could take the sandbox even when empty."""
        known = self._fleet.nodes
        pool = [need.home] if need.pinned and need.home in known else list(known)
        suiting = []
        for node_id in pool:
            empty = self._candidates([node_id])[0]._replace(usage=Usage())
            if placement.suits(need, empty):
                if not placement.exceeded(need, empty):
                    return
                suiting.append(empty)
        if suiting:
            raise NoCapacity(f"cannot {action}: even when empty, {placement.name_limits(need, suiting)}")
        offered = {runtime_of(known[node_id].info.runtime) for node_id in pool}
        if need.runtime and offered and not any(each.restores(need.runtime) for each in offered):
            others = " and ".join(sorted(each.versus(need.runtime) for each in offered)[:4])
            raise WrongState(f"cannot {action}: its memory needs {need.runtime}, and the nodes have {others}")
        if need.avoid:
            raise Unavailable(f"cannot {action}: no other node can take it")

    def _explain(self, need: Requirements, action: str) -> NoCapacity | Unavailable:
        nodes = self._fleet.nodes
        serving = self._candidates(key for key, node in nodes.items() if _serves(node, need))
        if not (suiting := [node for node in serving if placement.suits(need, node)]):
            if need.pinned:
                return Unavailable(
                    f"cannot {action}: only node {need.home} can, and it takes no sandboxes now"
                )
            but = " that is not draining" * any(node.row.draining for node in nodes.values())
            return Unavailable(
                f"cannot {action}: no node {f'with {need.runtime} ' * bool(need.runtime)}is up{but}"
            )
        refusals = [nodes[node.id].refusal for node in suiting if not placement.exceeded(need, node)]
        causes = filter(None, [placement.name_limits(need, suiting), *refusals[:3]])
        return full(action, "the cluster", "; ".join(causes))


def _serves(node: Node, need: Requirements) -> bool:
    """A node that is draining still resumes the sandboxes that are pinned to it."""
    return node.alive and not node.info.stopping and (need.pinned or not node.row.draining)
