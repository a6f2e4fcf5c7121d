"""Devices as the files of one FUSE mount.

A disk's file has no page cache: its guest has one already, and so a capture has no dirty pages to wait for.
A memory file keeps its cache, which everyone who maps it shares. A file is named by its node number, which
is never used again, so no cached page can outlive its device under a name that another takes.
"""

import asyncio
import errno
import functools
import itertools
import os
import resource
import stat
from collections.abc import Callable
from pathlib import Path

from aenv_nodelet.devices.device import Device, NoRoom
from aenv_nodelet.layers.remote import Missing
from aenv_nodelet.linux import fuse, mounts

MAX_REQUEST = 1 << 20
BLOCK = 4096
# How many requests are served before the control socket and ublk get their turn.
BATCH = 32
# Reads of memory files that may wait at once, over all of them. Those that wait for the loader count, and
# must not use up the others' room.
MAX_BACKGROUND = 0xFFFF
FOREVER = 1 << 32
BODY = fuse.IN_HEADER.size

# A reply's body, or an errno.
Reply = bytes | int


class FuseTransport:
    def __init__(self, folder: Path, unmounted: Callable[[], object]) -> None:
        self._folder = folder
        self._unmounted = unmounted
        self._devices: dict[int, Device] = {}
        # From a random start, so that a path of a server that died names nothing of its successor's.
        self._nodes = itertools.count(fuse.ROOT_NODE + 1 + (int.from_bytes(os.urandom(4)) << 30))
        self._buffer = memoryview(bytearray(MAX_REQUEST + BLOCK))
        self._handlers: dict[int, Callable[[int, Device, memoryview], Reply]] = {
            fuse.READ: self._read,
            fuse.WRITE: self._write,
            fuse.FALLOCATE: self._fallocate,
            fuse.OPEN: self._open,
            fuse.GETATTR: self._getattr,
            fuse.SETATTR: self._setattr,
        }
        self._fd = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        # Modes are not checked: only root reaches the folder, and gives a file away by binding it elsewhere.
        options = f"fd={self._fd},rootmode={stat.S_IFDIR:o},user_id=0,group_id=0,allow_other"
        mounts.mount("aenv", folder, "fuse.aenv", mounts.MS_NOSUID | mounts.MS_NODEV, options)
        asyncio.get_running_loop().add_reader(self._fd, self._serve)

    async def show(self, device: Device) -> Path:
        node = next(self._nodes)
        self._devices[node] = device
        return self._folder / str(node)

    def withdraw(self, path: Path) -> None:
        del self._devices[int(path.name)]

    def _serve(self) -> None:
        for _ in range(BATCH):
            try:
                os.readv(self._fd, (self._buffer,))
            except OSError as error:
                if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                    self._unmounted()
                return
            length, opcode, request, node = fuse.IN_HEADER.unpack_from(self._buffer)
            if opcode in (fuse.FORGET, fuse.BATCH_FORGET):
                continue
            try:
                self._reply(request, self._answer(opcode, node))
            except (Missing, NoRoom) as cause:
                device, message = self._devices[node], memoryview(bytes(self._buffer[:length]))
                attempt = functools.partial(self._handlers[opcode], node, device, message)
                device.put_off(cause, attempt, functools.partial(self._reply, request))

    def _reply(self, request: int, reply: Reply | None) -> None:
        code, body = (0, reply) if isinstance(reply, bytes) else (-(reply or errno.EIO), b"")
        try:
            os.writev(self._fd, (fuse.OUT_HEADER.pack(fuse.OUT_HEADER.size + len(body), code, request), body))
        except FileNotFoundError:
            return  # whoever asked has been killed

    def _answer(self, opcode: int, node: int) -> Reply:
        if (handler := self._handlers.get(opcode)) and node != fuse.ROOT_NODE:
            if not (device := self._devices.get(node)):
                return errno.EIO
            device.requests += 1
            try:
                return handler(node, device, self._buffer)
            except (Missing, NoRoom):
                raise
            except Exception as error:
                return device.failed(error)
        match opcode:
            case fuse.LOOKUP:
                return self._lookup()
            case fuse.RELEASE:
                return b""
            case fuse.GETATTR:
                root = fuse.ATTR.pack(node, 0, 0, stat.S_IFDIR | 0o111, 2, BLOCK)
                return fuse.ATTR_OUT.pack(FOREVER) + root
            case fuse.STATFS:
                # A loop device takes the block size for its unit of discard.
                return fuse.STATFS_OUT.pack(BLOCK, 255, BLOCK)
            case fuse.INIT:
                return self._init()
        # After one ENOSYS the kernel answers FSYNC and FLUSH itself, with success: a flush costs nothing.
        return errno.ENOSYS

    def _init(self) -> Reply:
        _, _, read_ahead, offered = fuse.INIT_IN.unpack_from(self._buffer, BODY)
        # Without ASYNC_DIO each user of a disk has one request waiting, so a busy one cannot fill the queue.
        flags = offered & (fuse.ASYNC_READ | fuse.BIG_WRITES | fuse.PARALLEL_DIROPS | fuse.MAX_PAGES)
        pages = MAX_REQUEST // resource.getpagesize()
        limits = (MAX_BACKGROUND, MAX_BACKGROUND, MAX_REQUEST, 1, pages)
        return fuse.INIT_OUT.pack(*fuse.VERSION, read_ahead, flags, *limits)

    def _lookup(self) -> Reply:
        length = fuse.IN_HEADER.unpack_from(self._buffer)[0]
        name = bytes(self._buffer[BODY : length - 1])
        if not name.isdigit() or not (device := self._devices.get(int(name))):
            return errno.ENOENT
        # The name holds for no time, so the first look-up after a close drops the file and its pages.
        return fuse.ENTRY_OUT.pack(int(name), 0, 0, FOREVER) + _attributes(int(name), device)

    def _getattr(self, node: int, device: Device, message: memoryview) -> Reply:
        return fuse.ATTR_OUT.pack(FOREVER) + _attributes(node, device)

    def _setattr(self, node: int, device: Device, message: memoryview) -> Reply:
        """Owners and modes mean nothing here, so changing them succeeds and does nothing."""
        given, size = fuse.SETATTR_IN.unpack_from(message, BODY)
        if given & fuse.FATTR_SIZE and size != device.disk.size:
            return errno.EPERM
        return self._getattr(node, device, message)

    def _open(self, _: int, device: Device, message: memoryview) -> Reply:
        if device.writable:
            return fuse.OPEN_OUT.pack(fuse.FOPEN_DIRECT_IO)
        if fuse.OPEN_IN.unpack_from(message, BODY)[0] & os.O_ACCMODE != os.O_RDONLY:
            return errno.EROFS
        return fuse.OPEN_OUT.pack(fuse.FOPEN_KEEP_CACHE)

    def _read(self, _: int, device: Device, message: memoryview) -> Reply:
        offset, length = fuse.IO_IN.unpack_from(message, BODY)
        length = min(length, device.disk.size - offset)
        return device.disk.read(offset, length) if length > 0 else b""

    def _write(self, _: int, device: Device, message: memoryview) -> Reply:
        offset, length = fuse.IO_IN.unpack_from(message, BODY)
        if (length := min(length, device.disk.size - offset)) <= 0:
            return errno.ENOSPC
        start = BODY + fuse.IO_IN.size
        device.write(offset, message[start : start + length])
        return fuse.WRITE_OUT.pack(length)

    def _fallocate(self, _: int, device: Device, message: memoryview) -> Reply:
        offset, length, mode = fuse.FALLOCATE_IN.unpack_from(message, BODY)
        if offset + length > device.disk.size:
            return errno.ENOSPC
        if mode & (fuse.FALLOC_FL_PUNCH_HOLE | fuse.FALLOC_FL_ZERO_RANGE):
            device.disk.discard(offset, length)
        return b""


def _attributes(node: int, device: Device) -> bytes:
    size = device.disk.size
    mode = stat.S_IFREG | (0o666 if device.writable else 0o444)
    return fuse.ATTR.pack(node, size, size // 512, mode, 1, BLOCK)
