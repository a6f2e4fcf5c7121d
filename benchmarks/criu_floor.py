"""The floor of the container runtime: CRIU alone, restoring and dumping the guest that `base` runs.

Untimed are its cell, its mounted disk and CRIU's own start. A restore ends when envd has answered, and a dump
when the guest's processes are gone. The runtime's parts only set that scene, so this reaches into them.
"""

import asyncio
import contextlib
import statistics
import time

from aenv_core.config import load_settings
from aenv_core.guest import ENVD_PORT
from aenv_core.v1.store_pb2 import Recipe
from aenv_nodelet.children.process import Process
from aenv_nodelet.envd.control import Envd, Identity
from aenv_nodelet.runtimes.container import layout
from aenv_nodelet.runtimes.container import state as saved
from tests.container.node import Node

REST_SECONDS = 0.25


async def prepared(node, capture):
    guest = await node.prepare(capture)
    machine = guest.machine
    machine._take_share(guest.hardware)
    await machine._threads.run(machine._furnish, guest.hardware, saved.load(capture.state).boot_id)
    return guest


async def restore(guest, capture):
    machine, criu = guest.machine, guest.machine._restorer
    sources = {name: bind.source for name, bind in machine._binds.items()}
    criu.restore(layout.ROOT, capture.state, guest.cell.folder, sources)
    await criu.run_until("setup-namespaces")
    machine._init = Process(criu.pid)
    await guest.cell.network.attach_container(criu.pid)
    await criu.run_until(None)
    loop = asyncio.get_running_loop()
    with await guest.cell.network.connect(ENVD_PORT) as connection:
        await loop.sock_sendall(connection, b"GET /health HTTP/1.1\r\nHost: envd\r\n\r\n")
        assert (await loop.sock_recv(connection, 4096)).startswith(b"HTTP/1.1 204")


async def dump(guest, state, criu, *, stop):
    machine = guest.machine
    points = {name: bind.point for name, bind in machine._binds.items()}
    criu.dump(machine._init.pid, state, guest.cell.folder, points, 10)
    await criu.run_until("post-dump" if stop else None)
    if stop:
        guest.cell.cgroup.kill()
        await criu.close()
        await machine._init.wait()


async def measure(home, rounds):
    """Medians in milliseconds."""
    samples = {"restore": [], "dump and stop": [], "dump": [], "fork of 16": []}

    @contextlib.asynccontextmanager
    async def timed(name):
        await asyncio.sleep(REST_SECONDS)
        began = time.perf_counter()
        yield
        samples[name].append((time.perf_counter() - began) * 1000)

    settings = load_settings().model_copy(update={"home": home})
    async with Node.running(settings, None) as node:
        node.tools, deps = node.assets.tools.path, node.runtime._deps
        first = await node.boot(memory_mib=512)
        await Envd(first.cell.network).init(Identity("", "", "token"), Recipe(), restored=False)
        capture = await first.pause()
        for _ in range(rounds):
            guest = await prepared(node, capture)
            async with timed("restore"):
                await restore(guest, capture)
            dumpers = [deps.dumper() for _ in range(3)]
            async with timed("dump"):
                await dump(guest, node.new_folder(), dumpers[0], stop=False)
            children = [await prepared(node, capture) for _ in range(16)]
            async with timed("fork of 16"):
                await dump(guest, node.new_folder(), dumpers[1], stop=False)
                await asyncio.gather(*(restore(child, capture) for child in children))
            await asyncio.gather(*(child.remove() for child in children))
            async with timed("dump and stop"):
                await dump(guest, node.new_folder(), dumpers[2], stop=True)
            for criu in dumpers:
                await criu.close()
            await node.clear()
    return {name: statistics.median(times) for name, times in samples.items()}
