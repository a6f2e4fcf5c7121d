"""The nodelet's side of `worker.py`, which is apart so that a worker starts with few imports."""

import asyncio
from collections.abc import Awaitable, Callable

from aenv_core.errors import AenvError
from aenv_nodelet.children import messages
from aenv_nodelet.children.helpers import Helper

NICENESS = 5
GONE = AenvError("the process that was reading it died")


async def run(
    job: str, scale: float, unblock: Callable[[], Awaitable[None]] | None = None, /, **arguments: object
) -> None:
    """Returns once the worker is gone, and with it its mount: the disk has every write by then.

    A worker cannot be killed while a read of its disk waits. `unblock` fails such reads.
    """
    worker = Helper.spawn(f"{__package__}.worker", gone=GONE, deadline_scale=scale, niceness=NICENESS)
    try:
        messages.result(await worker.ask(job, **arguments))
    except BaseException:
        await asyncio.gather(worker.close(), unblock() if unblock else asyncio.sleep(0))
        raise
    await worker.close(None)
