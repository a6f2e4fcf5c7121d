import asyncio
import random

import pytest

from aenv_core.tasks import Tasks
from aenv_nodelet.sandboxes.owner import Owner


@pytest.mark.parametrize("seed", range(5))
async def test_operations_run_whole_and_in_order_whatever_becomes_of_their_callers(seed):
    chance = random.Random(seed)
    tasks, events = Tasks(), []
    owner = Owner("abc", tasks)

    def operation(number):
        async def run():
            events.append(("begin", number))
            for _ in range(chance.randrange(4)):
                await asyncio.sleep(0)
            events.append(("end", number))
            if number % 7 == 0:
                raise ValueError(number)

        return run

    callers = []
    for number in range(100):
        callers.append(asyncio.ensure_future(owner.run(operation(number))))
        if chance.random() < 0.3:
            chance.choice(callers).cancel()
        for _ in range(chance.randrange(6)):
            await asyncio.sleep(0)
    await asyncio.gather(*callers, return_exceptions=True)
    await tasks.drain()

    assert events == [(edge, number) for number in range(100) for edge in ("begin", "end")]
