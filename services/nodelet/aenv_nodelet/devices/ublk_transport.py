"""Disks as ublk block devices, all served from one io_uring.

A device starts blank and gets its disk afterwards. So the host's kernel never parses a partition table that a
guest wrote, and devices, which take the kernel milliseconds to make, can be made ahead. None is used twice.
"""

import asyncio
import contextlib
import errno
import fcntl
import functools
import mmap
import os
import secrets
from collections.abc import Coroutine
from pathlib import Path

from aenv_core.errors import NoCapacity
from aenv_core.files import write_atomically
from aenv_nodelet.devices.device import Device, NoRoom
from aenv_nodelet.layers.remote import Missing
from aenv_nodelet.linux import ublk
from aenv_nodelet.linux.io_uring import Ring

DEPTH = 16
MAX_REQUEST = 1 << 19
MAX_DISCARD = 1 << 30
MAX_DIRTY_BYTES = 16 << 20
MAX_SPARES = 8
SUBMISSIONS = 256
COMPLETIONS = 16384
BLKFLSBUF = 0x1261
# In a server's home: the random number that its devices carry, by which they are found after a crash.
MARK_FILE = "ublk-mark"


class Queue:
    """The one queue of a ublk device."""

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.size = size
        self.path = Path(f"/dev/ublkb{number}")
        self.device: Device | None = None
        self.blank = True
        self.waiting_tags = DEPTH
        self.drained = asyncio.Event()
        self.fd = os.open(f"/dev/ublkc{number}", os.O_RDWR)
        try:
            self._descriptors = mmap.mmap(self.fd, mmap.PAGESIZE, prot=mmap.PROT_READ)
        except OSError:
            os.close(self.fd)
            raise

    def serve(self, tag: int) -> int:
        """Carries out the tag's request, or raises Missing or NoRoom. Returns the bytes moved, or -errno."""
        fields = ublk.IO_DESCRIPTOR.unpack_from(self._descriptors, tag * ublk.IO_DESCRIPTOR.size)
        operation, length, offset = fields[0], fields[1] * ublk.SECTOR, fields[2] * ublk.SECTOR
        data_at = ublk.DATA_OFFSET + (tag << ublk.TAG_SHIFT)
        if not (device := self.device):
            if self.blank and operation == ublk.OP_READ:
                with contextlib.suppress(OSError):
                    return os.pwrite(self.fd, bytes(length), data_at)
            return -errno.EIO
        device.requests += 1
        try:
            if operation == ublk.OP_READ:
                return os.pwrite(self.fd, device.disk.read(offset, length), data_at)
            if operation == ublk.OP_WRITE:
                data = os.pread(self.fd, length, data_at)
                device.write(offset, memoryview(data))
                return len(data)
            if operation in (ublk.OP_DISCARD, ublk.OP_WRITE_ZEROES):
                device.disk.discard(offset, length)
                return 0
        except (Missing, NoRoom):
            raise
        except Exception as error:
            return -device.failed(error)
        return 0 if operation == ublk.OP_FLUSH else -errno.EOPNOTSUPP

    def close(self) -> None:
        self._descriptors.close()
        os.close(self.fd)


class UblkTransport:
    """Touches the driver only once a device is asked for."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._queues: dict[int, Queue] = {}
        self._spares: list[Queue] = []
        self._coming = 0
        self._chores: set[asyncio.Task[None]] = set()

    async def show(self, device: Device) -> Path:
        size = device.disk.size
        if queue := next((spare for spare in self._spares if spare.size == size), None):
            self._spares.remove(queue)
        else:
            queue = await self._make(size)
        queue.device, queue.blank = device, False
        try:
            await asyncio.to_thread(_drop_cache, queue.path)
        except OSError:
            self.withdraw(queue.path)
            raise
        # One for each that is taken, so the spares follow the sizes in use and grow with bursts.
        if self._coming < MAX_SPARES:
            self._coming += 1
            self._later(self._add_spare(size))
        return queue.path

    def withdraw(self, path: Path) -> None:
        queue = self._queues[int(path.name.removeprefix("ublkb"))]
        queue.device, queue.blank = None, False
        self._later(self._remove(queue))

    @functools.cached_property
    def _ring(self) -> Ring:
        ring = Ring(SUBMISSIONS, COMPLETIONS)
        asyncio.get_running_loop().add_reader(ring.fd, self._serve)
        return ring

    @functools.cached_property
    def _mark(self) -> int:
        mark = secrets.randbits(64)
        write_atomically(self._home / MARK_FILE, b"%d" % mark)
        return mark

    def _serve(self) -> None:
        ring = self._ring
        for key, result in ring.take():
            number, tag = divmod(key, DEPTH)
            queue = self._queues[number]
            if result == 0:
                try:
                    self._commit(queue, tag, queue.serve(tag))
                except (Missing, NoRoom) as cause:
                    assert queue.device
                    answer = functools.partial(self._commit_late, queue, tag)
                    queue.device.put_off(cause, functools.partial(queue.serve, tag), answer)
                continue
            queue.waiting_tags -= 1
            if not queue.waiting_tags:
                queue.drained.set()
        ring.enter()

    def _commit(self, queue: Queue, tag: int, result: int) -> None:
        command = ublk.IO_COMMAND.pack(tag, result)
        self._ring.queue(queue.fd, ublk.COMMIT_AND_FETCH_REQ, command, queue.number * DEPTH + tag)

    def _commit_late(self, queue: Queue, tag: int, result: int | None) -> None:
        self._commit(queue, tag, -errno.EIO if result is None else result)
        self._ring.enter()

    async def _make(self, size: int) -> Queue:
        ring = self._ring
        try:
            number = await asyncio.to_thread(ublk.add, DEPTH, MAX_REQUEST, self._mark)
        except PermissionError:
            raise NoCapacity("ublk allows no more devices: raise ublks_max of the module ublk_drv") from None
        try:
            queue = self._queues[number] = Queue(number, size)
        except OSError:
            await asyncio.to_thread(ublk.delete, number)
            raise
        for tag in range(DEPTH):
            ring.queue(queue.fd, ublk.FETCH_REQ, ublk.IO_COMMAND.pack(tag, 0), number * DEPTH + tag)
        ring.enter()
        try:
            await asyncio.to_thread(ublk.start, number, size, MAX_REQUEST, MAX_DISCARD)
        except OSError:
            self.withdraw(queue.path)
            raise
        _limit_dirty_cache(queue.path)
        return queue

    async def _add_spare(self, size: int) -> None:
        try:
            self._spares.append(await self._make(size))
        except (NoCapacity, OSError):
            return  # the next open meets the same error, and has somebody to tell
        finally:
            self._coming -= 1
        if len(self._spares) > MAX_SPARES:
            self.withdraw(self._spares.pop(0).path)

    async def _remove(self, queue: Queue) -> None:
        await asyncio.to_thread(ublk.stop, queue.number)
        await queue.drained.wait()
        del self._queues[queue.number]
        await asyncio.to_thread(queue.close)
        await asyncio.to_thread(ublk.delete, queue.number)

    def _later(self, chore: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


def remove_leftovers(home: Path) -> None:
    """Deletes the devices of a server that is gone: the kernel keeps them."""
    if (file := home / MARK_FILE).exists():
        for number in ublk.marked(int(mark := file.read_text())):
            ublk.stop(number)
            ublk.delete(number)
        # If the server was slow to go, its successor has made the file anew.
        if file.read_text() == mark:
            file.unlink()


def _drop_cache(path: Path) -> None:
    """Whoever has the device open to probe it, as udev does, may have cached its blank pages."""
    with path.open("rb", buffering=0) as device:
        fcntl.ioctl(device, BLKFLSBUF)


def _limit_dirty_cache(path: Path) -> None:
    """A capture waits until these pages are written. Where /sys is read-only it just waits longer."""
    limits = Path("/sys/block", path.name, "bdi")
    with contextlib.suppress(OSError):
        (limits / "strict_limit").write_text("1")
        (limits / "max_bytes").write_text(str(MAX_DIRTY_BYTES))
