"""Whether one machine's guest is whole and answers, and who is to blame if not."""

import asyncio
import contextlib
import enum
import errno
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from aenv_core.errors import AenvError, InvalidArgument
from aenv_core.guest import CONTROL_PORT
from aenv_core.v1.sandbox_pb2 import END_REASON_NODE_FAULT
from aenv_nodelet.children.effort import Effort
from aenv_nodelet.devices.service import BlockService
from aenv_nodelet.runtimes.interface import Cell, Ending, GuestFailed, Machine

HEARING_SECONDS = 5
# For a block server's answer, or the guest's kernel's, beyond which it counts as slow.
PROMPT_SECONDS = 1
# A guest is at work if it has this share of a CPU, or makes this many requests of its disks in a hearing.
BUSY_SHARE = 0.1
BUSY_REQUESTS = 20
# No guest can make a connection to it fail with one of these.
HOST_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL, errno.ENOENT)


class Verdict(enum.Enum):
    ANSWERED = enum.auto()
    # The node kept it from answering, or may have.
    HINDERED = enum.auto()
    # Its own work did.
    BUSY = enum.auto()
    HUNG = enum.auto()


class _Signs(NamedTuple):
    at: float
    hindered: bool
    # Of the process that has to run for envd to answer.
    effort: Effort
    # Of the whole guest.
    cpu_seconds: float
    requests: int


class Health:
    def __init__(
        self,
        cell: Cell,
        machine: Machine,
        blocks: BlockService,
        disks: Sequence[str],
        memory: str,
        held_back: Callable[[], bool],
        scale: float,
    ) -> None:
        """`disks` and `memory`, which may be empty, name its devices. Only those that are open now count."""
        self._cell = cell
        self._machine = machine
        self._blocks = blocks
        self._disks = disks
        self._devices = [*disks, *filter(None, [memory])]
        self._gates = blocks.gates(self._devices)
        self._held_back = held_back
        self._scale = scale
        self._ending: Ending | None = None

    def fault(self) -> Ending | None:
        """The gate. If this says None, all that has come from the guest so far is untouched by any fault."""
        if self._ending or self._machine.stopped:
            return self._ending
        # The devices are asked last and count first: a guest may die of their failure, but not before it.
        ending = self._machine.fault()
        cause = next(filter(None, (gate() for gate in self._gates)), "")
        self._ending = Ending(END_REASON_NODE_FAULT, cause) if cause else ending
        return self._ending

    def check(self) -> None:
        if ending := self.fault():
            raise AenvError(ending.detail)

    def condemn(self, ending: Ending) -> None:
        self._ending = self.fault() or ending

    async def greet(self, greeting: Callable[[], Awaitable[object]], seconds: float) -> None:
        """Raises GuestFailed if the greeting fails and the node is not the cause."""
        verdict = None
        try:
            try:
                async with asyncio.timeout(seconds * self._scale):
                    await greeting()
            except TimeoutError:
                if (verdict := await self.hear(greeting)) is not Verdict.ANSWERED:
                    raise AenvError(f"the guest did not answer within {seconds * self._scale:g} s") from None
            self.check()
        except AenvError as error:
            ending = self.fault()
            if verdict is Verdict.HINDERED or (ending and ending.reason == END_REASON_NODE_FAULT):
                raise AenvError(ending.detail if ending else str(error)) from None
            raise (error if isinstance(error, InvalidArgument) else GuestFailed(str(error))) from None

    async def hear(self, question: Callable[[], Awaitable[object]]) -> Verdict:
        """Asks a guest that has failed to answer once more, and watches what it does meanwhile."""
        before = await self._look()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARING_SECONDS * self._scale):
                with contextlib.suppress(AenvError):
                    await question()
                    return Verdict.ANSWERED
                await asyncio.Future()
        try:
            kernel_answers = await self._knock()
        except OSError:
            return Verdict.HINDERED
        after = await self._look()
        if before.hindered or after.hindered:
            return Verdict.HINDERED
        if after.requests - before.requests >= BUSY_REQUESTS:
            return Verdict.BUSY
        wants_to_run = after.effort.runnable or after.effort.blocked
        if after.cpu_seconds - before.cpu_seconds < BUSY_SHARE * (after.at - before.at):
            return Verdict.HINDERED if wants_to_run else Verdict.HUNG
        # A kernel that spins in a deadlock is busy too.
        tries = wants_to_run or after.effort.cpu_seconds > before.effort.cpu_seconds
        return Verdict.BUSY if tries and kernel_answers else Verdict.HUNG

    async def _look(self) -> _Signs:
        machine, requests = self._machine, 0
        hindered = machine.frozen or machine.stopped or self._held_back()
        try:
            async with asyncio.timeout(PROMPT_SECONDS * self._scale):
                for name in self._devices:
                    count, waits = await self._blocks.load(name)
                    # Other guests share its memory file.
                    requests += count * (name in self._disks)
                    hindered |= waits
        except (AenvError, TimeoutError):
            hindered = True

        def cpu_seconds() -> float:
            return sum(Effort.of(pid).cpu_seconds for pid in self._cell.cgroup.processes())

        used = await asyncio.to_thread(cpu_seconds)
        return _Signs(time.monotonic(), hindered, Effort.of(machine.pid), used, requests)

    async def _knock(self) -> bool:
        """Whether the guest's kernel takes or refuses a connection. Raises OSError if the host cannot try."""
        try:
            async with asyncio.timeout(PROMPT_SECONDS * self._scale):
                (await self._cell.network.connect(CONTROL_PORT)).close()
        except OSError as error:
            if error.errno in HOST_ERRORS:
                raise
            return isinstance(error, ConnectionError)
        return True
