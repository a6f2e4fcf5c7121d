"""Keeping chains of layers short, in the background.

Each capture adds a layer. Merging a whole chain whenever it gets long would copy a sandbox's oldest data
again and again, so only a run of layers of like size is merged, and each byte is copied a logarithmic
number of times. A merge is found again by the run that it replaces, so every clone of a chain shares it,
and it reaches a sandbox that was paused or resumed in the meantime.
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


def run_to_merge(sizes: Sequence[int]) -> int:
    """How many of the highest layers to merge, given each one's size, lowest first."""
    if len(sizes) <= MERGE_ABOVE:
        return 0
    count = SHORTEST_RUN
    while count < len(sizes) and sizes[-count - 1] <= sum(sizes[-count:]):
        count += 1
    return count


@dataclass(frozen=True)
class Merge:
    old_ids: list[str]
    new_id: str
    task: asyncio.Task[None]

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
        merge = self._find(own) or self._begin(stack, own)
        if merge and len(own) > WAIT_ABOVE:
            await asyncio.wait([merge.task])
            if error := merge.task.exception():
                raise AenvError(f"its chain of layers is too long, and cannot be merged: {error}")
        return merge if merge and merge.task.done() and not merge.task.exception() else None

    async def close(self) -> None:
        await self._tasks.cancel()

    def _find(self, own: list[str]) -> Merge | None:
        for end, layer_id in enumerate(own, 1):
            merge = self._merges.get(layer_id)
            if merge and own[:end][-len(merge.old_ids) :] == merge.old_ids:
                return merge
        return None

    def _begin(self, stack: LayerStack, own: list[str]) -> Merge | None:
        if len(own) <= MERGE_ABOVE:
            return None
        count = run_to_merge([stored_size(self._cache.layer(layer_id)) for layer_id in own])
        old_ids, new_id = own[-count:], new_part_id()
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
            asyncio.get_running_loop().call_later(KEEP_SECONDS, self._forget, merge, result)

        merge = self._merges[old_ids[-1]] = Merge(old_ids, new_id, self._tasks.spawn(run()))
        return merge

    def _forget(self, merge: Merge, result: Lease) -> None:
        if self._merges.get(merge.old_ids[-1]) is merge:
            del self._merges[merge.old_ids[-1]]
        result.release()
