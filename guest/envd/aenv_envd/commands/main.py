"""The main process: a command that is to a sandbox what process 1 is to a Docker container.

When it ends, so does every other process, whether or not a client is there. It can then be started again.
Its output is a log over all its runs, which any number of clients read from any offset.
"""

import contextlib
import os
import signal
import time
from array import array
from binascii import b2a_base64
from bisect import bisect_right
from typing import Any

from aenv_envd import guest, limits
from aenv_envd.commands import tree
from aenv_envd.commands.command import Command
from aenv_envd.commands.output import Listener, Record
from aenv_envd.commands.table import CommandTable
from aenv_envd.errors import CONFLICT, INVALID, Refusal
from aenv_envd.system import activity, image
from aenv_envd.waking import Wakeup
from aenv_envd.web.connection import Request
from aenv_envd.web.message import Message
from aenv_envd.web.replies import to_json
from aenv_envd.web.rpc import Stream

_KEEPALIVE = b'{"keepalive":{}}'
_TIME_STEP_NS = 10**6
_KILLED = {"exitCode": -1, "exited": False, "status": "signal: killed"}


class Log(Record):
    """It has a size of its own, keeps what has been delivered, and knows when each part was written."""

    def __init__(self) -> None:
        super().__init__()
        self._offsets, self._times = array("q"), array("q")

    def append(self, stream: str, data: bytes) -> None:
        now = time.time_ns()
        if not self._times or abs(now - self._times[-1]) >= _TIME_STEP_NS:
            self._offsets.append(self.end)
            self._times.append(now)
        super().append(stream, data)

    def trim(self, size: int, keep_from: int) -> None:
        super().trim(limits.MAIN_LOG_BYTES, keep_from)
        if (old := bisect_right(self._offsets, self.start) - 1) > len(self._offsets) // 2:
            del self._offsets[:old], self._times[:old]

    def read_timed(self, offset: int) -> tuple[str, bytearray, int]:
        stream, data = self.read(offset)
        following = bisect_right(self._offsets, offset)
        end = self._offsets[following] if following < len(self._offsets) else self.end
        return stream, data[: end - offset], self._times[following - 1]


class Main:
    def __init__(self, commands: CommandTable) -> None:
        self._commands = commands
        commands.on_end = self._settle
        self.log = Log()
        self._command: Command | None = None
        self._keeps_alive = self._is_doomed = False
        # As clients get it. `run` counts from 1, and `end` comes once the log is whole.
        self.state: dict[str, Any] = {"run": 0}
        self._waiters: set[Wakeup] = set()

    @property
    def is_running(self) -> bool:
        return self._command is not None and "end" not in self.state

    def check_running(self) -> None:
        command = self._command
        if not command or not self.is_running or (self._is_doomed and command.exited.is_set()):
            raise Refusal(CONFLICT, "the main process does not run")

    def prepare(self, settings: Message) -> None:
        if self.is_running:
            raise Refusal(CONFLICT, "the main process runs already")
        image.name_host(settings.text("hostName"), settings.texts("hosts"))
        for folder in settings.texts("folders"):
            os.makedirs(folder, exist_ok=True)
        for folder in settings.texts("scratchFolders"):
            os.makedirs(folder, exist_ok=True)
            os.chmod(folder, 0o1777)
            for parent, folders, files in os.walk(folder, topdown=False):
                for path in (os.path.join(parent, name) for name in files + folders):
                    (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)

    def begin(self, command: Command, settings: Message) -> None:
        self._command, self._keeps_alive, self._is_doomed = command, settings.flag("keepsAlive"), False
        self.state = {"run": self.state["run"] + 1, "startedNs": time.time_ns(), "offset": self.log.end}

    def on_exit(self, pid: int, status: int) -> None:
        """Of any process."""
        command = self._command
        if command and command.pid == pid and not command.exited.is_set():
            # No process can kill process 1. So one that was only there to wait is not missed.
            self._is_doomed |= not (self._keeps_alive and os.WIFSIGNALED(status))
            if self._is_doomed:
                self._end_all()
        self._commands.on_exit(pid, status)

    async def send_signal(self, _request: Request, message: Message) -> dict[str, object]:
        """With `stops`, or for SIGKILL, the end of the process is that of its run even if it `keepsAlive`."""
        self.check_running()
        assert self._command
        if not 0 < (number := message.number("signal")) < signal.NSIG:
            raise Refusal(INVALID, f"{number} is no signal")
        self._is_doomed |= message.flag("stops") or number == signal.SIGKILL
        if not self._command.exited.is_set():
            self._command.killed |= number == signal.SIGKILL
            os.kill(self._command.pid, number)
        elif self._is_doomed:
            self._end_all()
            self._end(_KILLED)
        return {}

    async def follow(self, stream: Stream) -> None:
        """Sends its state; its log if there is a `from`; and with `follow` all up to the end of its run."""
        message, log, state = await stream.message(), self.log, self.state
        output = self._command.output if self._command else None
        reads, waits = "from" in message, message.flag("follow") and self.is_running
        listener, last = Listener(min(message.number("from", limits.LAST_OFFSET), log.end)), log.end
        if output and reads:
            output.listeners.append(listener)
        self._waiters.add(listener.wakeup)
        try:
            await stream.send(to_json({"state": state, "offset": listener.offset}))
            while True:
                if waits:
                    last = state.get("endOffset", log.end)
                if reads and listener.offset < last:
                    event = self._next(listener)
                    if output:
                        output.regulate()
                    await stream.send(event)
                elif waits and "end" not in state:
                    listener.left_behind = False
                    await stream.idle(listener.wakeup, _KEEPALIVE)
                else:
                    break
            await stream.end(to_json({"state": state}))
        finally:
            self._waiters.remove(listener.wakeup)
            if output and reads:
                output.listeners.remove(listener)
                output.regulate()

    async def await_end(self, after_run: int) -> dict[str, Any]:
        self._waiters.add(wakeup := Wakeup())
        try:
            while "end" not in self.state or self.state["run"] <= after_run:
                await wakeup.wait()
            return self.state
        finally:
            self._waiters.remove(wakeup)

    def _next(self, listener: Listener) -> bytes:
        if (missed := self.log.start - listener.offset) > 0:
            listener.offset = self.log.start
            return to_json({"dropped": missed, "offset": listener.offset})
        name, data, written = self.log.read_timed(listener.offset)
        listener.offset += len(data)
        text = b2a_base64(data, newline=False).decode()
        return to_json({"stream": name, "data": text, "timeNs": written, "offset": listener.offset})

    def _settle(self, command: Command) -> None:
        if command is self._command and self.is_running and self._is_doomed:
            self._end(command.end)

    def _end(self, end: object) -> None:
        self.state.update(end=end, endedNs=time.time_ns(), endOffset=self.log.end)
        for waiter in self._waiters:
            waiter.wake()

    def _end_all(self) -> None:
        """Stops them all first, so that none forks out of reach."""
        running = self._commands.running.values()
        tools = {pid for it in running if it.tag.startswith(guest.TOOL_TAG) for pid in tree.members(it.pid)}
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGSTOP)
        for pid in map(int, activity.programs()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT if pid in tools else signal.SIGKILL)
