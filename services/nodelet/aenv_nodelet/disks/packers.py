"""A pool of packers. They are kept between jobs, as starting one takes longer than a whole capture."""

import asyncio
import json
import os
import secrets
import socket
from pathlib import Path

from aenv_core.errors import AenvError
from aenv_nodelet.disks import messages
from aenv_nodelet.disks.children import spawn
from aenv_nodelet.linux.processes import Process

STDERR = 2


class Packers:
    def __init__(self, layers: Path, drafts: Path, most: int, niceness: int = 0) -> None:
        self._layers = layers
        self._drafts = drafts
        self._niceness = niceness
        self._turns = asyncio.Semaphore(most)
        self._channels: dict[Process, socket.socket] = {}
        self._idle: list[Process] = []

    def warm(self) -> None:
        if not self._channels:
            self._idle.append(self._spawn())

    async def make(self, action: str, verb: str, layer_id: str, **arguments: object) -> bool:
        """The layer appears whole and only on success: it gets its name here, in the step that returns."""
        draft = self._drafts / secrets.token_hex(8)
        try:
            async with self._turns:
                reply = await self._ask(
                    {"verb": verb, "draft": str(draft), "layer_id": layer_id, **arguments}
                )
            if reply.get("result"):
                try:
                    os.link(draft, self._layers / layer_id)
                    draft.unlink()
                except OSError as error:
                    reply = messages.failure(error)
            return bool(messages.result(reply, action))
        except BaseException:
            await asyncio.to_thread(draft.unlink, missing_ok=True)
            raise

    async def close(self) -> None:
        self._idle.clear()
        await asyncio.gather(*(process.kill() for process in self._channels))
        for process in list(self._channels):
            await self._end(process)

    async def _ask(self, request: messages.Message) -> messages.Message:
        while self._idle and self._idle[-1].ended:
            await self._end(self._idle.pop())
        process = self._idle.pop() if self._idle else self._spawn()
        channel, loop, line = self._channels[process], asyncio.get_running_loop(), b""
        try:
            await loop.sock_sendall(channel, messages.encode(request))
            while not line.endswith(b"\n") and (more := await loop.sock_recv(channel, 1 << 16)):
                line += more
        except ConnectionError:
            pass
        finally:
            if not line.endswith(b"\n"):
                await self._end(process)
        if not line.endswith(b"\n"):
            return messages.failure(AenvError("the process that was writing it died"))
        self._idle.append(process)
        return dict(json.loads(line))

    def _spawn(self) -> Process:
        ours, theirs = socket.socketpair()
        with theirs:
            process = spawn("disks.packer", [theirs], self._layers, output=STDERR)
        if self._niceness:
            os.setpriority(os.PRIO_PROCESS, process.pid, self._niceness)
        ours.setblocking(False)
        self._channels[process] = ours
        return process

    async def _end(self, process: Process) -> None:
        await process.kill()
        if channel := self._channels.pop(process, None):
            channel.close()
