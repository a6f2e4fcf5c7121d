"""Keeping chains of layers short, in the background.

Each capture adds a layer. Merging a whole chain whenever it gets long would copy a sandbox's oldest data
again and again, so only a run of layers of like size is merged, and each byte is copied a logarithmic
number of times. A merge is found again by the run that it replaces, so every clone of a chain shares it,
and it reaches a sandbox that was paused or resumed in the meantime.

A run is also merged once most of it is garbage: data that its higher layers have discarded or overwritten.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from aenv_core.errors import AenvError
from aenv_core.tasks import Tasks
from aenv_core.v1.store_pb2 import Layer, LayerStack
from aenv_nodelet.layers.cache import Cache, Lease, new_part_id
from aenv_nodelet.layers.packers import Packers
from aenv_nodelet.layers.remote import stored_size

# Of a sandbox's own layers: above the first a merge begins, and above the second a capture waits for it.
MERGE_ABOVE = 12
WAIT_ABOVE = 96
SHORTEST_RUN = 6
KEEP_SECONDS = 600
# Less garbage is left to the merges of long chains.
LEAST_GARBAGE = 32 << 20
# A capture waits for a merge of garbage that copies no more than this, and for no longer than that.
QUICK_BYTES = 128 << 20
QUICK_SECONDS = 3


def run_to_merge(sizes: Sequence[int]) -> int:
    """How many of the highest layers to merge, given each one's size, lowest first."""
    if len(sizes) <= MERGE_ABOVE:
        return 0
    count = SHORTEST_RUN
    while count < len(sizes) and sizes[-count - 1] <= sum(sizes[-count:]):
        count += 1
    return count


def run_of_garbage(usage: Sequence[tuple[int, int]]) -> int:
    """How many of the highest layers to merge, given `Stack.usage`. A merge drops more than it copies."""
    best = most = garbage = live = 0
    for count, (held, shown) in enumerate(reversed(usage), 1):
        garbage, live = garbage + held - shown, live + shown
        if garbage >= LEAST_GARBAGE and garbage - live > most:
            best, most = count, garbage - live
    return best


@dataclass(frozen=True)
class Merge:
    old_ids: list[str]
    new_id: str
    task: asyncio.Task[None]

    @property
    def ready(self) -> bool:
        return self.task.done() and not self.task.exception()

    def apply(self, stack: LayerStack) -> None:
        start = [layer.id for layer in stack.layers].index(self.old_ids[0])
        del stack.layers[start : start + len(self.old_ids)]
        stack.layers.insert(start, Layer(id=self.new_id))


class Merger:
    def __init__(self, packers: Packers, cache: Cache) -> None:
        self._packers = packers
        self._cache = cache
        self._tasks = Tasks()
        # By the highest layer that each replaces.
        self._merges: dict[str, Merge] = {}

    async def advance(self, stack: LayerStack) -> Merge | None:
        """A finished merge that shortens the stack; the caller leases its layer at once. Or begins one."""
        own = [layer.id for layer in stack.layers[stack.template_layers :]]
        merge = self._find(own)
        if not merge and len(own) > MERGE_ABOVE:
            merge = self._begin(stack, run_to_merge(self._sizes(stack)))
        if merge and len(own) > WAIT_ABOVE:
            await asyncio.wait([merge.task])
            if error := merge.task.exception():
                raise AenvError(f"its chain of layers is too long, and cannot be merged: {error}")
        return merge if merge and merge.ready else None

    def may_have_garbage(self, stack: LayerStack) -> bool:
        """It spares most captures the look at the layers' indexes. A layer hides nothing of its own."""
        return sum(self._sizes(stack)[:-1]) >= LEAST_GARBAGE

    async def drop_garbage(
        self, stack: LayerStack, usage: Sequence[tuple[int, int]], scale: float
    ) -> Merge | None:
        """As `advance`. A merge that is not quick goes on, and `advance` finds it at a later capture."""
        own = [layer.id for layer in stack.layers[stack.template_layers :]]
        if not (count := run_of_garbage(usage)):
            return None
        merge = self._find(own)
        if not merge or merge.task.done():
            merge = merge if merge and merge.old_ids == own[-count:] else self._begin(stack, count)
            if sum(shown for _, shown in usage[-count:]) <= QUICK_BYTES:
                await asyncio.wait([merge.task], timeout=QUICK_SECONDS * scale)
        return merge if merge.ready else None

    async def close(self) -> None:
        await self._tasks.cancel()

    def _find(self, own: list[str]) -> Merge | None:
        for end, layer_id in enumerate(own, 1):
            merge = self._merges.get(layer_id)
            if merge and own[:end][-len(merge.old_ids) :] == merge.old_ids:
                return merge
        return None

    def _sizes(self, stack: LayerStack) -> list[int]:
        return [stored_size(self._cache.layer(layer.id)) for layer in stack.layers[stack.template_layers :]]

    def _begin(self, stack: LayerStack, count: int) -> Merge:
        old_ids, new_id = [layer.id for layer in stack.layers[-count:]], new_part_id()
        sources, result = self._cache.lease(), self._cache.lease()
        sources.update(map(self._cache.layer, old_ids))
        result.add(self._cache.layer(new_id))
        size, bottom = stack.size, count == len(stack.layers)

        async def run() -> None:
            try:
                with sources:
                    await self._packers.merge(old_ids, size, new_id, bottom=bottom)
            except BaseException:
                self._forget(merge, result)
                raise
            asyncio.get_running_loop().call_later(KEEP_SECONDS, self._expire, merge, result)

        merge = self._merges[old_ids[-1]] = Merge(old_ids, new_id, self._tasks.spawn(run()))
        return merge

    def _expire(self, merge: Merge, result: Lease) -> None:
        """Not while a guest still runs on the old layers: its next capture may be hours away."""
        if self._cache.layer(merge.old_ids[-1]) in self._cache.required:
            asyncio.get_running_loop().call_later(KEEP_SECONDS, self._expire, merge, result)
        else:
            self._forget(merge, result)

    def _forget(self, merge: Merge, result: Lease) -> None:
        if self._merges.get(merge.old_ids[-1]) is merge:
            del self._merges[merge.old_ids[-1]]
        result.release()
