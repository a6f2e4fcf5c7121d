"""As much of io_uring as passes commands to a driver.

Python has no memory barriers. None is needed as long as one thread uses a ring: the kernel reads submissions
within `enter`, and writes completions either on that same thread or before `enter` has waited for them.
"""

import ctypes
import errno
import mmap
import os
import struct

from aenv_nodelet.linux.libc import checked, syscall

# Numbered alike on every architecture.
SYS_IO_URING_SETUP = 425
SYS_IO_URING_ENTER = 426
SETUP_CQSIZE = 1 << 3
SETUP_SQE128 = 1 << 10
ENTER_GETEVENTS = 1 << 0
OFF_SQES = 0x10000000
OP_URING_CMD = 46

# Entries of both queues, flags; offsets of the submissions' tail and array; of the completions' head, tail
# and entries.
PARAMS = struct.Struct("III28x 4xI16xI12x II12xI16x")
# opcode, descriptor, command, user data, payload
SQE = struct.Struct("B3xiI20xQ8x80s")
# user data, result
CQE = struct.Struct("Qi4x")
WRAP = 0xFFFFFFFF


class Ring:
    def __init__(self, submissions: int, completions: int) -> None:
        """Both are powers of two."""
        wanted = PARAMS.pack(0, completions, SETUP_CQSIZE | SETUP_SQE128, 0, 0, 0, 0, 0)
        params = ctypes.create_string_buffer(wanted, PARAMS.size)
        self.fd = checked(syscall(SYS_IO_URING_SETUP, submissions, params), "set up an io_uring")
        self._submissions, self._completions, _, tail, array, cq_head, cq_tail, self._cqes = PARAMS.unpack(
            params
        )
        self._rings = mmap.mmap(
            self.fd, max(array + 4 * self._submissions, self._cqes + CQE.size * self._completions)
        )
        self._entries = mmap.mmap(self.fd, SQE.size * self._submissions, offset=OFF_SQES)
        self._words = memoryview(self._rings).cast("I")
        self._tail, self._cq_head, self._cq_tail = tail // 4, cq_head // 4, cq_tail // 4
        for slot in range(self._submissions):
            self._words[array // 4 + slot] = slot
        self._queued = 0

    def queue(self, fd: int, command: int, payload: bytes, user_data: int = 0) -> None:
        if self._queued == self._submissions:
            self.enter()
        tail = self._words[self._tail]
        offset = tail % self._submissions * SQE.size
        SQE.pack_into(self._entries, offset, OP_URING_CMD, fd, command, user_data, payload)
        self._words[self._tail] = (tail + 1) & WRAP
        self._queued += 1

    def enter(self, wait_for: int = 0) -> None:
        """Submits all that is queued. A signal may cut the wait short."""
        while True:
            taken = syscall(SYS_IO_URING_ENTER, self.fd, self._queued, wait_for, ENTER_GETEVENTS, 0, 0)
            if taken >= 0 or ctypes.get_errno() not in (errno.EINTR, errno.EAGAIN):
                self._queued -= checked(taken, "submit to an io_uring")
                if not self._queued:
                    return

    def take(self) -> list[tuple[int, int]]:
        """The user data and result of each command that has ended."""
        head = self._words[self._cq_head]
        count = (self._words[self._cq_tail] - head) & WRAP
        offsets = (self._cqes + (head + i) % self._completions * CQE.size for i in range(count))
        ended = [CQE.unpack_from(self._rings, offset) for offset in offsets]
        self._words[self._cq_head] = (head + count) & WRAP
        return ended

    def close(self) -> None:
        self._words.release()
        self._rings.close()
        self._entries.close()
        os.close(self.fd)
