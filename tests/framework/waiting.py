"""Waiting for a condition, never for a time."""

import asyncio
import inspect
import os
import time

# Multiplies every deadline, for the emulated host.
SCALE = float(os.environ.get("AENV_TEST_SCALE", "1"))


def until(condition, what, seconds=30):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds * SCALE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02 * SCALE)
    return value


async def eventually(condition, what, seconds=30):
    """`until` for async tests; `condition` may be async too."""
    deadline = time.monotonic() + seconds * SCALE
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        await asyncio.sleep(0.02 * SCALE)
