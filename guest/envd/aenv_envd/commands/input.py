"""envd's end of a command's stdin or terminal."""

import asyncio
import os

from aenv_envd.errors import INTERNAL, Refusal
from aenv_envd.waking import Turns, Wakeup


class Input:
    def __init__(self, fd: int | None) -> None:
        self.fd = fd
        self._why_closed = "the command was started without stdin" if fd is None else "stdin is closed"
        # Keeps each message whole, and messages in the order of their arrival.
        self._writing = asyncio.Lock()
        self._writable = Wakeup()

    async def write(self, data: bytes) -> None:
        """Returns once the kernel has taken all of `data`, so a full pipe holds the client up."""
        rest, turns = memoryview(data), Turns()
        async with self._writing:
            while self.fd is not None:
                try:
                    rest = rest[os.write(self.fd, rest) :]
                except BlockingIOError:
                    await self._wait(self.fd)
                except OSError:
                    self.close()
                if not rest and self.fd is not None:
                    return
                await turns.give_way()
        raise Refusal(INTERNAL, f"cannot send input: {self._why_closed}")

    async def _wait(self, fd: int) -> None:
        loop = asyncio.get_running_loop()
        loop.add_writer(fd, self._writable.wake)
        try:
            await self._writable.wait()
        finally:
            if self.fd is not None:
                loop.remove_writer(fd)

    async def close_after_writes(self) -> None:
        async with self._writing:
            self.close()

    def close(self) -> None:
        if self.fd is not None:
            asyncio.get_running_loop().remove_writer(self.fd)
            os.close(self.fd)
            self.fd = None
            self._writable.wake()
