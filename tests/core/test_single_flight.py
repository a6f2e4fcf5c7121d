import asyncio

import pytest

from aenv_core.tasks import SingleFlight


class Source:
    def __init__(self):
        self.calls = 0
        self.answer = asyncio.Event()

    async def fetch(self):
        self.calls += 1
        await self.answer.wait()
        return self.calls


async def test_waiters_share_a_call_that_outlives_the_one_who_began_it():
    flights, source = SingleFlight(), Source()
    first, second = flights.run("a", source.fetch), flights.run("a", source.fetch)
    first.cancel()
    source.answer.set()
    assert await second == 1
    assert await flights.run("a", source.fetch) == 2


async def test_a_failure_reaches_every_waiter_and_is_not_remembered():
    async def fail():
        raise OSError("no")

    flights = SingleFlight()
    for waiter in [flights.run("a", fail), flights.run("a", fail)]:
        with pytest.raises(OSError, match="no"):
            await waiter
    assert "a" not in flights


async def test_cancelling_ends_calls_that_have_not_begun():
    flights, source = SingleFlight(), Source()
    waiter = flights.run("a", source.fetch)
    await flights.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiter
    assert "a" not in flights
