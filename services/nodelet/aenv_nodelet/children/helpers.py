"""The nodelet's side of a helper: one of aenv's own programs, which answers calls over a socket.

A helper is started with `Helper.spawn`, or re-adopted by connecting to its socket. Either way its health is
checked: a helper that is stopped is continued, and one that hangs counts as one that has died.
`supervise` replaces a helper that must always run. Helpers that take jobs are kept in `Spares`, which
replaces them when they are next needed.
"""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import structlog

from aenv_core.errors import AenvError
from aenv_core.tasks import Tasks
from aenv_nodelet.children import messages
from aenv_nodelet.children.effort import Patience
from aenv_nodelet.children.messages import Message
from aenv_nodelet.children.process import LOOK_SECONDS, Process

log = structlog.get_logger()

STDERR = 2
PING_SECONDS = 3
# For a call that makes no progress while its helper answers pings. A job may wait 300 s for the store.
STALL_SECONDS = 360
# How long a helper that was killed is waited for.
KILL_SECONDS = 5
RETRY_SECONDS = 0.5
VARIABLES = (
    # numpy would start a thread for each core, for mathematics that nobody here asks for.
    "OPENBLAS_NUM_THREADS=1",
    # malloc would give each large buffer back to the kernel, and fault the next one in page by page.
    f"MALLOC_MMAP_THRESHOLD_={8 << 20}",
    f"MALLOC_TRIM_THRESHOLD_={32 << 20}",
)


def run_module(module: str, arguments: Sequence[object], output: int = STDERR) -> Process:
    """Starts a module as a program. It gets each socket among the arguments as a descriptor's number."""
    numbers = {it: it.fileno() for it in arguments if isinstance(it, socket.socket)}
    words = [str(numbers[it] if isinstance(it, socket.socket) else it) for it in arguments]
    command = ["/usr/bin/env", *VARIABLES, sys.executable, "-X", "utf8", "-Pm", module, *words]
    return Process.spawn(command, output=output, pass_fds=list(numbers.values()))


class Helper:
    process: Process

    def __init__(
        self, channel: socket.socket, gone: AenvError, on_notice: Callable[[Message], None] = lambda _: None
    ) -> None:
        """Calls fail with `gone` once the helper is. `on_notice` takes the messages that answer no call."""
        self._gone = messages.failure(gone)
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Message]] = {}
        self._unsent = bytearray()
        # The replies that somebody waits for, oldest first.
        self._asked: dict[asyncio.Future[Message], None] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._tasks = Tasks()
        self._listening = self._tasks.spawn(self._listen(channel, on_notice))
        self._listening.add_done_callback(self._fail_waiting)

    @classmethod
    def spawn(
        cls,
        module: str,
        *arguments: object,
        gone: AenvError,
        deadline_scale: float,
        niceness: int = 0,
        on_notice: Callable[[Message], None] = lambda _: None,
    ) -> "Helper":
        """Starts a helper that ends with the nodelet. Its first argument is its end of the channel."""
        with contextlib.ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            process = run_module(module, [theirs, *arguments])
            helper = cls(socket.socket(fileno=ours.detach()), gone, on_notice)
        if niceness:
            os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
        helper.watch(process, deadline_scale)
        return helper

    @property
    def alive(self) -> bool:
        return not self._listening.done()

    def watch(self, process: Process, deadline_scale: float) -> None:
        """Names the process at the other end of the channel, and begins to check its health."""
        self.process = process
        self._tasks.spawn(self._check_health(deadline_scale))

    def send(self, verb: str, **arguments: object) -> asyncio.Future[Message]:
        """Requests reach the helper in the order of these calls, whatever becomes of their replies."""
        reply: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        if not self.alive or (self._writer and self._writer.is_closing()):
            reply.set_result(self._gone)
            return reply
        self._waiting[number := next(self._numbers)] = reply
        write = self._writer.write if self._writer else self._unsent.extend
        write(messages.encode({"id": number, "verb": verb, **arguments}))
        return reply

    async def ask(self, verb: str, **arguments: object) -> Message:
        """As `send`, but a helper that makes no progress towards the reply counts as hung."""
        self._asked[reply := self.send(verb, **arguments)] = None
        try:
            return await reply
        finally:
            del self._asked[reply]

    async def call(self, action: str, verb: str, **arguments: object) -> Any:
        """Returns the helper's result, or raises its error as "cannot <action>"."""
        return messages.result(await self.ask(verb, **arguments), action)

    async def wait(self) -> None:
        """Returns once the helper has died or hung."""
        await asyncio.wait([self._listening])

    async def detach(self) -> None:
        """Hangs up. A helper that listens on a socket of its own runs on, for the next nodelet."""
        await self._tasks.cancel()

    async def close(self, seconds: float | None = KILL_SECONDS) -> None:
        await self.process.kill(seconds)
        await self.detach()

    async def _listen(self, channel: socket.socket, on_notice: Callable[[Message], None]) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=channel, limit=messages.MAX_BYTES)
        with contextlib.suppress(ConnectionError), contextlib.closing(self._writer):
            self._writer.write(self._unsent)
            while (line := await reader.readline()).endswith(b"\n"):
                if "id" not in (message := json.loads(line)):
                    on_notice(message)
                elif not (reply := self._waiting.pop(message["id"])).done():
                    reply.set_result(message)

    async def _check_health(self, scale: float) -> None:
        stalled, before = 0.0, None
        while self.alive and stalled < STALL_SECONDS * scale:
            await asyncio.sleep(PING_SECONDS)
            if (reply := await self._ping(scale)) is None:
                break
            oldest = next(iter(self._asked), None)
            now = oldest and (oldest, reply.get("progress"))
            stalled, before = stalled + PING_SECONDS if now and now == before else 0, now
        if self.alive:
            log.error("a helper hangs", pid=self.process.pid, state=self.process.state)
            self._listening.cancel()
            self.process.send_signal(signal.SIGKILL)

    async def _ping(self, scale: float) -> Message | None:
        ping, patience = self.send(messages.PING), None
        while not (await asyncio.wait([ping], timeout=LOOK_SECONDS))[0]:
            self.process.continue_if_stopped()
            patience = patience or Patience(self.process.pid, scale)
            if patience.has_run_out(LOOK_SECONDS):
                return None
        return ping.result()

    def _fail_waiting(self, _: object) -> None:
        while self._waiting:
            if not (reply := self._waiting.popitem()[1]).done():
                reply.set_result(self._gone)


async def supervise(
    name: str, replace: Callable[[], Awaitable[Helper]], helper: Helper | None = None
) -> None:
    """Calls `replace` whenever there is no helper, until it is cancelled."""
    while True:
        if helper:
            await helper.wait()
        try:
            helper = await replace()
        except (AenvError, OSError) as error:
            helper = None
            log.error(f"cannot start {name}", cause=str(error))
        await asyncio.sleep(RETRY_SECONDS)
