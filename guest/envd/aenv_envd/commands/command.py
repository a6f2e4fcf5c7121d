"""One command, from its start to its end event."""

import asyncio
import os
import signal
import time
from collections.abc import Callable

from aenv_envd.commands import filters, tree
from aenv_envd.commands.input import Input
from aenv_envd.commands.output import Output, Record
from aenv_envd.commands.spawn import Child
from aenv_envd.web.connection import Connection

# The end waits one step for any child that holds the pipes, and up to that many more for a filter.
_GRACE = 0.1
_FILTER_STEPS = 50
# What a shell exits with when its last child was killed.
_KILLED_CHILD = 128 + signal.SIGKILL
_STEP = 1.0
_LATE = 0.5


class Countdown:
    """A timer that counts only the time in which the guest ran.

    Whether the monotonic clock jumps over a pause depends on the runtime and the host, and a timer would fire
    before /init could correct it. So the time is counted in short steps, and a very late one is a pause.
    """

    def __init__(self, seconds: float, on_zero: Callable[[], None]) -> None:
        self._remaining = seconds
        self._on_zero = on_zero
        self._loop = asyncio.get_running_loop()
        self._begin_step(after_gap=False)

    def cancel(self) -> None:
        self._timer.cancel()

    def _begin_step(self, *, after_gap: bool) -> None:
        step = min(self._remaining, _STEP)
        self._timer = self._loop.call_later(step, self._end_step, self._loop.time(), step, after_gap)

    def _end_step(self, began: float, step: float, after_gap: bool) -> None:
        elapsed = self._loop.time() - began
        gap = elapsed > step + _LATE
        if not gap:
            self._remaining -= max(elapsed, step)
        elif after_gap:
            # Gap after gap may be a starved guest, whose commands must still time out.
            self._remaining -= step
        if self._remaining > 0:
            self._begin_step(after_gap=gap)
        else:
            self._on_zero()


class Command:
    def __init__(
        self,
        child: Child,
        config: dict[str, object],
        tag: str,
        memory_kills: int,
        record: Record,
        on_growth: Callable[[int], None],
        on_end: Callable[["Command"], None],
    ) -> None:
        self.pid = child.pid
        self.config = config
        self.tag = tag
        # The sandbox's count when the command started.
        self.memory_kills = memory_kills
        self.has_terminal = "pty" in child.outputs
        self._input_inode = 0 if child.input is None else os.fstat(child.input).st_ino
        self.input = Input(child.input)
        self.output = Output(child.outputs, record, on_growth, self._finish)
        self.exited = asyncio.Event()
        self.timed_out_after = 0.0
        # The end event, once the record is whole.
        self.end: dict[str, object] | None = None
        self.ended_ns = 0
        self.end_delivered = False
        # Connections that may hold receipts for this command's output.
        self.carriers: list[Connection] = []
        self._on_end = on_end
        self.killed = False
        self._outcome: dict[str, object] | None = None
        self._timer: Countdown | asyncio.TimerHandle | None = None

    def kill(self) -> None:
        self.killed = True
        tree.kill(self.pid)

    def kill_after(self, seconds: float) -> None:
        def time_out() -> None:
            self.timed_out_after = seconds
            self.kill()

        if not self.exited.is_set():
            self._timer = Countdown(seconds, time_out)

    def on_exit(self, status: int, memory_kills: int) -> None:
        self._outcome = self._describe(os.waitstatus_to_exitcode(status), memory_kills > self.memory_kills)
        self.exited.set()
        self.input.close()
        if self._timer:
            self._timer.cancel()
        if self.output.at_eof or self.killed:
            self._finish()
        else:
            self.output.hurry()
            self._timer = asyncio.get_running_loop().call_later(_GRACE, self._linger, _FILTER_STEPS, False)

    def _linger(self, steps: int, was_filtering: bool) -> None:
        """A filter that has just taken its last input gets one step more."""
        filtering = not self.killed and filters.are_at_work(self.pid, self._input_inode)
        if steps and (filtering or was_filtering):
            self._timer = asyncio.get_running_loop().call_later(_GRACE, self._linger, steps - 1, filtering)
        else:
            self._finish()

    def _describe(self, code: int, memory_ran_out: bool) -> dict[str, object]:
        status = f"exit status {code}" if code >= 0 else f"signal: {(signal.strsignal(-code) or '').lower()}"
        outcome: dict[str, object] = {"exitCode": max(code, -1), "exited": code >= 0, "status": status}
        if code == -signal.SIGKILL and self.timed_out_after:
            outcome["error"] = f"{status} (timed out after {self.timed_out_after:g} s)"
        elif code in (-signal.SIGKILL, _KILLED_CHILD) and memory_ran_out and not self.killed:
            outcome["error"] = f"{status} (out of memory)"
        elif code and memory_ran_out:
            outcome["error"] = f"{status} (the sandbox ran out of memory meanwhile)"
        elif code:
            outcome["error"] = status
        return outcome

    def _finish(self) -> None:
        # Taking the outcome makes any further call, such as one from the last reads below, do nothing.
        outcome, self._outcome = self._outcome, None
        if outcome is None:
            return
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.output.stop_recording()
        self.end, self.ended_ns = outcome, time.time_ns()
        self.config = {}
        self.output.wake_listeners()
        self._on_end(self)
