"""Packers: helpers that copy data into new layers, one job at a time, away from the block servers."""

import asyncio
import functools
import os
import secrets
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import overlaybd
from aenv_core.errors import AenvError
from aenv_nodelet.children import messages
from aenv_nodelet.children.helpers import Helper
from aenv_nodelet.children.process import Spares
from aenv_nodelet.layers.remote import WAIT_SECONDS, check_ids, failure, open_layer
from overlaybd.packing import data_runs

MERGE_NICENESS = 10
GONE = AenvError("the process that was writing it died")


class Packers:
    """They are kept between jobs, as starting one takes longer than a whole capture."""

    def __init__(self, layers: Path, count: int, deadline_scale: float) -> None:
        """`count` memory diffs are packed at once."""
        self._layers = layers
        self._drafts = layers / "drafts"
        shutil.rmtree(self._drafts, ignore_errors=True)
        self._drafts.mkdir(parents=True, exist_ok=True)
        spawn = functools.partial(Helper.spawn, __name__, layers, gone=GONE, deadline_scale=deadline_scale)
        # Apart, so that a capture never queues behind a long merge.
        self._spares = {"pack": Spares(spawn), "merge": Spares(lambda: spawn(niceness=MERGE_NICENESS))}
        self._turns = {"pack": asyncio.Semaphore(count), "merge": asyncio.Semaphore(max(count // 4, 1))}
        self._started = False

    def start_ahead(self) -> None:
        """Spares the first capture the wait for a packer to start."""
        if not self._started:
            self._spares["pack"].fill(1)
            self._started = True

    async def pack(self, sparse_file: Path, layer_id: str) -> bool:
        """Makes a layer of the file's data runs. False if it has none."""
        return await self._make(f"pack {sparse_file}", "pack", layer_id, source=str(sparse_file.absolute()))

    async def merge(self, stack: Sequence[str], size: int, layer_id: str, *, bottom: bool) -> None:
        """Makes one layer of a run of them. Only a run at the `bottom` can do without its zero ranges."""
        check_ids(stack)
        action = f"merge {len(stack)} layers"
        await self._make(action, "merge", layer_id, stack=list(stack), size=size, bottom=bottom)

    async def close(self) -> None:
        for spares in self._spares.values():
            await spares.close()
        await asyncio.to_thread(shutil.rmtree, self._drafts, ignore_errors=True)

    async def _make(self, action: str, verb: str, layer_id: str, **arguments: object) -> bool:
        """The layer appears whole and only on success: it gets its name here, in the step that returns."""
        check_ids([layer_id])
        draft, spares = self._drafts / secrets.token_hex(8), self._spares[verb]
        try:
            async with self._turns[verb]:
                packer = spares.take()
                try:
                    reply = await packer.ask(verb, draft=str(draft), layer_id=layer_id, **arguments)
                except asyncio.CancelledError:
                    await packer.close()
                    raise
                if packer.alive:
                    spares.give_back(packer)
                else:
                    await packer.close()
            if reply.get("result"):
                try:
                    os.link(draft, self._layers / layer_id)
                    draft.unlink()
                except OSError as error:
                    reply = messages.failure(error)
            return bool(messages.result(reply, action))
        except BaseException:
            await asyncio.to_thread(draft.unlink, missing_ok=True)
            raise


def _pack(draft: str, layer_id: str, source: str) -> bool:
    with open(source, "rb") as file:
        if not any(data_runs(file.fileno())):
            return False
    overlaybd.pack_sparse(Path(source), Path(draft), layer_id)
    return True


def _merge(layers: Path, draft: str, layer_id: str, stack: list[str], size: int, bottom: bool) -> bool:
    opened = overlaybd.Stack.of(open_layer(layers / name, WAIT_SECONDS) for name in stack)
    overlaybd.merge(opened, size, Path(draft), layer_id, bottom=bottom)
    return True


if __name__ == "__main__":
    messages.serve_jobs(
        int(sys.argv[1]), failure, pack=_pack, merge=functools.partial(_merge, Path(sys.argv[2]))
    )
