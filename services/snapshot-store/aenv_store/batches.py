"""Many small requests to a backend: together, as each may be a round trip, but not all at once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 16


async def map_in_batches(work: Callable[[Item], Awaitable[Result]], items: Sequence[Item]) -> list[Result]:
    results: list[Result] = []
    for start in range(0, len(items), _AT_ONCE):
        for result in await asyncio.gather(
            *map(work, items[start : start + _AT_ONCE]), return_exceptions=True
        ):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results
