"""The least of a nodelet that the runtime needs: real cells, network and block servers."""

import asyncio
import contextlib
import json
import uuid
from dataclasses import dataclass
from pathlib import Path

from aenv_core import guest
from aenv_core.assets import Assets
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.devices.service import BlockService
from aenv_nodelet.folders import Folders
from aenv_nodelet.guests.cells import Cells
from aenv_nodelet.network.node import Network
from aenv_nodelet.runtimes.container.runtime import open_runtime
from aenv_nodelet.runtimes.interface import Hardware
from tests.framework.waiting import eventually

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def status_of(pid):
    return dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())


def tracer_of(pid):
    return int(status_of(pid)["TracerPid"])


@dataclass
class Capture:
    stack: list[str]
    state: Path | None
    resources: Resources


class Guest:
    def __init__(self, node, cell, machine, hardware=None):
        self.node, self.cell, self.machine, self.hardware = node, cell, machine, hardware
        self._streams = None

    @property
    def pid(self):
        """The host's pid of the guest's process 1."""
        return json.loads((self.cell.folder / "container.json").read_text())["pid"]

    @property
    def root(self):
        return Path(f"/proc/{self.pid}/root")

    async def connect(self):
        async def attempt():
            with contextlib.suppress(ConnectionRefusedError):
                return await self.cell.network.connect(guest.ENVD_PORT)

        return await asyncio.open_connection(
            sock=await eventually(attempt, "the guest listens"), limit=1 << 24
        )

    async def py(self, code):
        """Runs `code` in the guest's process 1, and returns what it assigns to `result`."""
        self._streams = reader, writer = self._streams or await self.connect()
        writer.write(json.dumps(code).encode() + b"\n")
        answer = json.loads(await reader.readline())
        assert "error" not in answer, answer["error"]
        return answer["result"]

    async def value(self, expression):
        return await self.py(f"result = {expression}")

    async def attempt(self, command):
        """The status and output of a shell command."""
        return tuple(await self.value(f"sh({command!r})"))

    async def sh(self, command):
        status, output = await self.attempt(command)
        assert status == 0, f"{command}: {output}"
        return output

    async def freeze(self, memory=True):
        state = self.node.new_folder() if memory else None
        await self.machine.flush()
        await self.machine.save(state)
        return Capture(await self.node.seal(self.cell.id), state, self.hardware.resources)

    async def snapshot(self, memory=True):
        capture = await self.freeze(memory)
        await self.machine.thaw()
        return capture

    async def pause(self, memory=True):
        capture = await self.freeze(memory)
        await self.remove()
        return capture

    def disconnect(self):
        if self._streams:
            self._streams[1].close()
            self._streams = None

    async def remove(self):
        self.disconnect()
        await self.machine.stop()
        await self.node.disks.close(self.cell.id)
        await self.node.cells.remove(self.cell.id)
        self.node.guests.remove(self)


class Node:
    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, settings, tools):
        node = cls()
        node.settings, node.tools, node.guests = settings, tools, []
        node.assets = Assets.load(settings.cache)
        node.folders = folders = Folders.of(settings)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(folders.claim())
            stack.callback(folders.remove_run)
            layers = folders.data / "layers"
            if not layers.exists():
                layers.mkdir()
                (layers / node.assets.base.layer_id).symlink_to(node.assets.base.path)
            node.disks = await BlockService.start(settings, layers=layers, run=folders.run)
            stack.push_async_callback(node.disks.shutdown)
            node.network = await Network.start(settings, run=folders.run)
            stack.push_async_callback(node.network.close)
            node.cells = Cells(folders.run, node.network)
            stack.push_async_callback(node.cells.close)
            node.runtime = await open_runtime(settings, node.assets, folders.run)
            stack.push_async_callback(lambda: node.runtime.close())
            stack.push_async_callback(node.clear)
            yield node

    def new_folder(self):
        folder = self.folders.data / uuid.uuid4().hex
        folder.mkdir()
        return folder

    async def seal(self, disk):
        await self.disks.seal(disk, str(uuid.uuid4()))
        return await self.disks.stack(disk)

    def base(self, cpu_count=1, memory_mib=256):
        return Capture(
            [self.assets.base.layer_id], None, Resources(cpu_count=cpu_count, memory_mib=memory_mib)
        )

    async def prepare(self, capture):
        cell = await self.cells.make()
        disk = await self.disks.open_disk(cell.id, capture.stack, self.assets.base.disk_size)
        machine = await self.runtime.prepare(cell)
        self.guests.append(made := Guest(self, cell, machine, Hardware(capture.resources, disk, self.tools)))
        return made

    async def start(self, capture):
        made = await self.prepare(capture)
        if capture.state:
            await made.machine.restore(made.hardware, capture.state, None)
            await made.machine.release()
        else:
            await made.machine.boot(made.hardware)
        return made

    async def boot(self, **size):
        return await self.start(self.base(**size))

    async def clear(self):
        await asyncio.gather(*(made.remove() for made in list(self.guests)))
