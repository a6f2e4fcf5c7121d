"""The ublk driver, as <linux/ublk_cmd.h> has it. The control commands here block, some for a long time."""

import contextlib
import ctypes
import errno
import os
import select
import struct
from pathlib import Path

from aenv_nodelet.linux.io_uring import Ring

CONTROL = "/dev/ublk-control"

# device, queue, buffer's length, buffer's address, data
CONTROL_COMMAND = struct.Struct("IHHQQ8x")
# queues, their depth, longest request, device, flags, 64 bits that are the server's own
DEVICE_INFO = struct.Struct("HH4xII8xQQ24x")
# length, which parts follow; the log2 of the logical, physical, best and least block size, longest request,
# sectors; granularity of discards, longest discard, longest write of zeros, ranges in one discard
PARAMS = struct.Struct("II 4xBBBBI4xQ8x 4xIIIH2x")
# tag, result; the queue is always 0
IO_COMMAND = struct.Struct("2xHi8x")
# operation, sectors, first sector; its flags are skipped, on a little-endian host
IO_DESCRIPTOR = struct.Struct("B3xIQ8x")


def _number(direction: int, number: int, argument: struct.Struct) -> int:
    return direction << 30 | argument.size << 16 | ord("u") << 8 | number


IOR, IOWR = 2, 3
GET_DEV_INFO = _number(IOR, 0x02, CONTROL_COMMAND)
ADD_DEV = _number(IOWR, 0x04, CONTROL_COMMAND)
DEL_DEV = _number(IOWR, 0x05, CONTROL_COMMAND)
START_DEV = _number(IOWR, 0x06, CONTROL_COMMAND)
STOP_DEV = _number(IOWR, 0x07, CONTROL_COMMAND)
SET_PARAMS = _number(IOWR, 0x08, CONTROL_COMMAND)
GET_FEATURES = _number(IOR, 0x13, CONTROL_COMMAND)
DEL_DEV_ASYNC = _number(IOR, 0x14, CONTROL_COMMAND)
FETCH_REQ = _number(IOWR, 0x20, IO_COMMAND)
COMMIT_AND_FETCH_REQ = _number(IOWR, 0x21, IO_COMMAND)

F_CMD_IOCTL_ENCODE = 1 << 6
# A request's data is read and written through the character device, so a device needs no buffers.
F_USER_COPY = 1 << 7
PARAM_BASIC = 1 << 0
PARAM_DISCARD = 1 << 1
OP_READ, OP_WRITE, OP_FLUSH, OP_DISCARD, OP_WRITE_ZEROES = 0, 1, 2, 3, 5
DATA_OFFSET = 0x80000000
TAG_SHIFT = 25
ANY_DEVICE = 0xFFFFFFFF
NO_QUEUE = 0xFFFF
SECTOR = 512
DELETE_SECONDS = 1


def problem() -> str | None:
    """Why this host cannot serve ublk devices, or None if it can."""
    if not os.path.exists(CONTROL):
        return f"there is no {CONTROL}; `modprobe ublk_drv` loads the driver where the kernel has it"
    try:
        features = int.from_bytes(_control(GET_FEATURES, ANY_DEVICE, bytes(8)), "little")
    except OSError as error:
        return f"the driver, which must be of Linux 6.5 or later, does not answer: {error.strerror}"
    return None if features & F_USER_COPY else "the driver is older than Linux 6.5"


def add(depth: int, longest_request: int, mark: int) -> int:
    """A new device with one queue, and its number. `marked` finds it again."""
    info = DEVICE_INFO.pack(1, depth, longest_request, ANY_DEVICE, F_CMD_IOCTL_ENCODE | F_USER_COPY, mark)
    return int(DEVICE_INFO.unpack(_control(ADD_DEV, ANY_DEVICE, info))[3])


def start(number: int, size: int, longest_request: int, longest_discard: int) -> None:
    """Makes the block device, once this process has asked for a request on every tag.

    It claims no volatile cache, so the kernel completes flushes without asking.
    """
    basic = (9, 12, 12, 12, longest_request // SECTOR, size // SECTOR)
    discard = (4096, longest_discard // SECTOR, longest_discard // SECTOR, 1)
    _control(SET_PARAMS, number, PARAMS.pack(PARAMS.size, PARAM_BASIC | PARAM_DISCARD, *basic, *discard))
    _control(START_DEV, number, data=os.getpid())


def stop(number: int) -> None:
    """Removes the block device, and ends every tag's wait for a request."""
    _control(STOP_DEV, number)


def delete(number: int) -> None:
    """The number is free again once the last holder has closed the device, which this does not wait for."""
    try:
        _control(DEL_DEV_ASYNC, number)
    except OSError as error:
        if error.errno == errno.ENODEV:
            raise
        # Older drivers only have a command that deletes and then waits.
        with contextlib.suppress(TimeoutError):
            _control(DEL_DEV, number, seconds=DELETE_SECONDS)


def marked(mark: int) -> list[int]:
    found = []
    for node in Path("/sys/class/ublk-char").glob("ublkc*"):
        number = int(node.name.removeprefix("ublkc"))
        with contextlib.suppress(OSError):  # somebody else's, and gone by now
            if DEVICE_INFO.unpack(_control(GET_DEV_INFO, number, bytes(DEVICE_INFO.size)))[5] == mark:
                found.append(number)
    return found


def _control(command: int, number: int, argument: bytes = b"", data: int = 0, seconds: float = 0) -> bytes:
    """Returns `argument` as the driver left it."""
    buffer = ctypes.create_string_buffer(argument, len(argument))
    payload = CONTROL_COMMAND.pack(number, NO_QUEUE, len(argument), ctypes.addressof(buffer), data)
    with open(CONTROL, "r+b", buffering=0) as control, contextlib.closing(Ring(1, 1)) as ring:
        ring.queue(control.fileno(), command, payload)
        ring.enter()
        if seconds:
            waiting = select.poll()
            waiting.register(ring.fd, select.POLLIN)
            if not waiting.poll(seconds * 1000):
                raise TimeoutError
        ended: list[tuple[int, int]] = []
        while not ended:
            ring.enter(wait_for=1)
            ended = ring.take()
    if (result := ended[0][1]) < 0:
        raise OSError(-result, f"ublk refused the command {command & 0xFF}: {os.strerror(-result)}")
    return buffer.raw
