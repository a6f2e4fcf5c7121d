"""Harbor waits out a 429 only if it has these words, so they must be there just when waiting may help."""

import pytest

from aenv_core.errors import NoCapacity
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_scheduler import admission

WORDS = "maximum number of concurrent"


async def test_only_a_refusal_that_waiting_may_cure_says_so(plane, monkeypatch):
    scheduler = await plane.scheduler(queue_seconds=0)
    node = await plane.node(sandboxes=2, memory_mib=2048)
    paused = await scheduler.create()
    await scheduler.pause(paused)
    parent = await scheduler.create()

    with pytest.raises(NoCapacity, match="even when empty") as hopeless:
        await scheduler.create(resources=Resources(memory_mib=4096))
    assert WORDS not in str(hopeless.value)

    node.room = 0
    [child] = await scheduler.fork(parent, 1)
    assert WORDS in child.failure.message
    for start in (scheduler.create(), scheduler.resume(paused)):
        with pytest.raises(NoCapacity, match=f"{WORDS}.*is out of room"):
            await start

    monkeypatch.setattr(admission, "MAX_WAITING", 0)
    with pytest.raises(NoCapacity, match=f"{WORDS}.*already wait for room"):
        await scheduler.create(resources=Resources(memory_mib=2048))
