"""A block service in a folder, and what tests do with its devices."""

import contextlib
import mmap
import os
import subprocess
import uuid
from pathlib import Path

from aenv_core.config import Settings
from aenv_nodelet.devices.service import BlockService, server_count
from aenv_nodelet.devices.ublk_transport import MARK_FILE
from aenv_nodelet.layers.packers import Packers
from aenv_nodelet.linux import mounts
from tests.framework.waiting import SCALE

KIB, MIB = 1 << 10, 1 << 20


class Node:
    def __init__(self, folder, transport, servers=1):
        self.folder = folder
        self.layers = folder / "layers"
        self.settings = Settings(
            deadline_scale=SCALE, node={"disk_transport": transport, "block_servers": servers}
        )

    async def start(self):
        self.service = await BlockService.start(self.settings, layers=self.layers, run=self.folder / "run")
        self.packers = Packers(self.layers, server_count(self.settings), SCALE)
        return self.service

    async def detach(self):
        await self.packers.close()
        await self.service.detach()

    async def shutdown(self):
        await self.packers.close()
        await self.service.shutdown()

    async def seal(self, name):
        layer_id = new_id()
        assert await self.service.seal(name, layer_id)
        return layer_id

    async def layer(self, size, pieces):
        """A sealed layer that holds `pieces`, a dict of offsets and bytes."""
        sparse = self.folder / "sparse"
        with sparse.open("wb") as file:
            file.truncate(size)
            for offset, data in pieces.items():
                os.pwrite(file.fileno(), data, offset)
        layer_id = new_id()
        assert await self.packers.pack(sparse, layer_id)
        return layer_id

    def processes(self, program="devices.server"):
        """The ids of this node's block servers or packers."""
        found = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                words = path.read_bytes().split(b"\0")
                if f"aenv_nodelet.{program}".encode() in words and bytes(self.layers) in words:
                    found.append(int(path.parent.name))
        return found

    def open_files(self):
        """Those under `layers` that block servers hold."""
        found = []
        for pid in self.processes():
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    found.append(link.readlink())
        return [path for path in found if path.is_relative_to(self.layers)]

    def bytes_moved(self):
        """All that the block servers have read and written so far."""
        lines = [Path(f"/proc/{pid}/io").read_text().splitlines()[:2] for pid in self.processes()]
        return sum(int(line.split()[1]) for pair in lines for line in pair)

    def ublk_marks(self):
        return [int(path.read_text()) for path in self.folder.glob(f"run/disks/*/{MARK_FILE}")]

    def mounts(self):
        return [point for point in mounts.mount_points() if point.is_relative_to(self.folder / "run")]


def new_id():
    return str(uuid.uuid4())


def read(path, offset, length):
    """Past any cache, in whole sectors."""
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
        buffer = mmap.mmap(-1, length)
        return buffer[: os.preadv(file.fileno(), [buffer], offset)]


def write(path, offset, data):
    """As Firecracker does: buffered, and then flushed."""
    with open(os.open(path, os.O_RDWR), "r+b", buffering=0) as file:
        while data:
            done = os.pwrite(file.fileno(), data, offset)
            data, offset = data[done:], offset + done
        os.fsync(file.fileno())


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def block_device(path):
    if path.is_block_device():
        yield path
        return
    loop = run("losetup", "--find", "--show", "--direct-io=on", path)
    # Held open, the device is detached by its last close, even if the test is killed.
    with open(loop, "rb"):
        run("losetup", "--detach", loop)
        yield Path(loop)


@contextlib.contextmanager
def mounted(path, target, options="discard"):
    target.mkdir(exist_ok=True)
    with block_device(path) as device:
        mounts.mount(device, target, "ext4", options=options)
        try:
            yield target
        finally:
            run("umount", target)
