"""Freezing differs between the two kinds of cgroup, so run these in the emulated host too."""

import asyncio
import time

import pytest

from tests.container.node import Capture
from tests.framework.waiting import SCALE, eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")

HELD_MIB = 32
WORK = f"""
import select, threading, time, zlib
held, beats, waits = bytearray(os.urandom(1 << 20) * {HELD_MIB}), [], []

def beat():
    while True:
        beats.append(time.time())
        time.sleep({0.01 * SCALE})

def wait(seconds):
    began = time.monotonic()
    select.poll().poll(seconds * 1000)
    waits.append(time.monotonic() - began)

threading.Thread(target=beat, daemon=True).start()
"""


async def save_frozen(guest):
    state = guest.node.new_folder()
    await guest.machine.plan_save(state, ahead=False)
    await guest.machine.save(state)
    stack = await guest.node.seal(guest.cell.id)
    await guest.machine.freeze()
    return Capture(stack, state, guest.hardware.resources)


async def test_a_frozen_guest_is_saved_without_running_and_its_timeouts_run_on(node):
    guest, seconds = await node.boot(), 3 * SCALE
    await guest.py(WORK)
    await guest.py(f"threading.Thread(target=wait, args=[{seconds}]).start(); time.sleep({0.1 * SCALE})")

    await guest.machine.freeze()
    frozen_at = time.time()
    await save_frozen(guest)
    assert guest.cell.cgroup.frozen
    await asyncio.sleep(frozen_at + seconds - time.time())  # the time that must count
    thawed_at = time.time()
    await guest.machine.thaw()

    [waited] = await eventually(lambda: guest.value("waits"), "the wait ends")
    assert seconds <= waited < thawed_at - frozen_at + seconds * 0.8
    assert not [at for at in await guest.value("beats") if frozen_at < at < thawed_at]


async def test_a_later_save_holds_only_what_has_changed(node):
    guest = await node.boot()
    await guest.py(WORK)
    for _ in range(2):
        checksum = await guest.py("held[5 << 20 : 6 << 20] = os.urandom(1 << 20); result = zlib.crc32(held)")
        await guest.machine.freeze()
        capture = await save_frozen(guest)
        await guest.machine.thaw()

    assert sum(file.stat().st_size for file in capture.state.glob("pages-*")) < HELD_MIB << 19
    assert await (await node.start(capture)).value("zlib.crc32(held)") == checksum
