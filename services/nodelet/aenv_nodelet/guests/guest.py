"""One running guest: starting it, freezing it, and reaching its ports."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from aenv_core import metrics, networks
from aenv_core.errors import AenvError, InvalidArgument, NotFound, TimedOut, Unavailable
from aenv_core.tasks import Tasks
from aenv_core.v1.record_pb2 import GuestRecord
from aenv_core.v1.sandbox_pb2 import END_REASON_NODE_FAULT, EgressPolicy, Membership, SandboxSpec
from aenv_core.v1.store_pb2 import MachineState
from aenv_nodelet.devices.memory import memory_name
from aenv_nodelet.envd.control import Envd, Identity
from aenv_nodelet.guests.delays import Delay
from aenv_nodelet.guests.deps import GuestDeps
from aenv_nodelet.guests.health import Health
from aenv_nodelet.guests.stacks import Stacks
from aenv_nodelet.runtimes.interface import Cell, Drive, Ending, GuestFailed, Hardware, Machine

T = TypeVar("T")

RECORD_VERSION = 1
START_SECONDS = 45
CAPTURE_SECONDS = 120
ENVD_SECONDS = 5
# The reply to a resume leaves first. Its caller's next request takes longer than this to come.
REPLY_SECONDS = 0.001


def now_ms() -> int:
    return time.time_ns() // 10**6


def _lag_ms(saved: MachineState) -> int:
    return saved.lag_ms + (saved.clocks_run_from_ms and max(now_ms() - saved.clocks_run_from_ms, 0))


class Guest:
    """One task loads, starts, freezes and captures it. `Guests` makes a guest, and stops it."""

    def __init__(self, deps: GuestDeps, cell: Cell, machine: Machine, record: GuestRecord) -> None:
        self.deps = deps
        self.cell = cell
        self.machine = machine
        self.stacks = Stacks(deps, cell.id, record)
        self.envd = Envd(cell.network)
        # Each of these closes a connection to the guest.
        self.connections: set[Callable[[], object]] = set()
        # When a client last sent or was sent anything.
        self.last_traffic = time.monotonic()
        # Set at the same time, for whoever waits for traffic to clear.
        self.used = asyncio.Event()
        self._dialling, self._chores = Tasks(), Tasks()
        self._cutting_off: asyncio.Task[None] | None = None
        self._asking = asyncio.Lock()
        self._to_boot: Hardware | None = None
        self.stopped = False
        # How long ago it had been captured when it was restored.
        self.away_ms = 0
        self.started_at = time.monotonic()
        self.delay = Delay()
        # When it last sent a client anything.
        self.last_heard = 0.0
        self.health = self._new_health()

    @property
    def held_back(self) -> bool:
        """Whether the node has throttled or preempted it."""
        return not self.delay.over.is_set()

    @property
    def record(self) -> GuestRecord:
        return self.stacks.record

    def fault(self) -> Ending | None:
        """Why its sandbox must end, if it must. Ask between reading from the guest and passing that on."""
        return self.health.fault()

    def check(self) -> None:
        self.health.check()

    def renew(self, machine: Machine, record: GuestRecord) -> None:
        """Takes a new machine in the same cell, to be loaded with the capture of the last."""
        self.machine, self.stacks, self._to_boot = machine, Stacks(self.deps, self.cell.id, record), None
        self.health = self._new_health()

    async def load(self, state_id: str, *, reusable: bool) -> None:
        """Opens its disks, and restores the saved state if there is one. Nothing of the guest runs yet."""
        deps, below = self.deps, self.record.below
        async with self._starting():
            with metrics.stage("open_disks"):
                root, *others = [
                    await deps.blocks.open_disk(name, [layer.id for layer in disk.layers], disk.size)
                    for name, disk in self.stacks.disks.items()
                ]
                memory = None
                if below.machine.memory.layers:
                    deps.packers.start_ahead()  # a guest with layers of memory will add one
                    self.record.memory_device = memory_name(below.machine.memory)
                    memory = await deps.memory.open(below.machine.memory, self.cell.id, reusable=reusable)
            self.health = self._new_health()
            drives = [
                Drive(device, drive.mount_path, drive.sub_path, drive.writable)
                for device, drive in zip(others, below.drives, strict=True)
            ]
            tools = deps.cache.tools(below.machine.tools)
            version, addresses = below.machine.runtime.version, list(below.machine.addresses)
            hardware = Hardware(below.resources, root, tools, drives, version, addresses)
            if state_id:
                self.away_ms = below.machine.captured_at_ms and now_ms() - below.machine.captured_at_ms
                with metrics.stage("restore"):
                    state = deps.cache.state(state_id)
                    await self.machine.restore(hardware, state, memory, _lag_ms(below.machine))
                self.stacks.keep_while_there_is_room(self.machine.builds_on)
            else:
                self._to_boot = hardware

    async def start(self, identity: Identity, egress: EgressPolicy) -> None:
        """Lets what was loaded run, or boots it. Returns once envd has its identity."""
        async with self._starting():
            with metrics.stage("policy"):
                await self.cell.network.set_policy(egress, list(self.record.below.machine.admissions))
            self.stacks.save()
            if not self._to_boot:  # it may have something to say to a peer at once
                await self.cell.network.join(identity.membership)
            with metrics.stage("boot" if self._to_boot else "release"):
                await (self.machine.boot(self._to_boot) if self._to_boot else self.machine.release())
        with metrics.stage("greet"):
            async with self._starting(2 * START_SECONDS):
                await self.health.greet(
                    lambda: self._greet(identity, restored=not self._to_boot), START_SECONDS
                )
                await (self.join if self._to_boot else self._set_addresses)(identity.membership)
        self.started_at = time.monotonic()
        self.deps.throttling.watch(self)
        self.note_traffic()

    async def join(self, membership: Membership) -> None:
        """Replaces a running guest's place in a private network."""
        await self.cell.network.join(membership)
        await self._set_addresses(membership)

    async def proceed(self, spec: SandboxSpec) -> None:
        """Lets what was loaded after a preemption run. It has kept its identity and its connections."""
        network = self.cell.network
        async with self._starting():
            await network.set_policy(spec.egress)
            await network.join(spec.private_network)
            self.stacks.save()
            self.check()
            network.let_through()
            await self.machine.release()
        network.keeps_connections, self.started_at = False, time.monotonic()
        await self._catch_up()

    async def evict(self, cause: str) -> None:
        """Kills a guest that is no sandbox's. Whoever uses it gets the cause as an error."""
        self.health.condemn(Ending(END_REASON_NODE_FAULT, cause))
        self.deps.throttling.exempt(self)
        await self.machine.kill()

    async def halt(self) -> None:
        """Stops it until `thaw`, which must follow an error too. It keeps its connections."""
        self.deps.throttling.exempt(self)
        with metrics.stage("freeze"):
            async with self.within(CAPTURE_SECONDS, "the guest did not stop"):
                await self.machine.freeze()

    async def freeze(self, commit: Callable[[], None]) -> None:
        """Stops it until `run_on`, and cuts its connections. After any error it runs on."""
        try:
            await self.halt()
            commit()
        except BaseException:
            await self.thaw()
            raise
        if self.connections:
            # It must not see them close, as it would not after a restore.
            with contextlib.suppress(OSError):
                self.cell.network.hold()
        await self.disconnect()
        self._start_cutting_off()

    async def cut_off(self, *, for_now: bool = False) -> None:
        """Returns once a frozen guest has lost its connections to the outside, and new packets reach it.

        `for_now`: it may have to run for its capture, so the next call does the work again.
        """
        try:
            await (self._cutting_off or self._start_cutting_off())
        except OSError as error:
            self._cutting_off = None
            raise AenvError(f"cannot reset the guest's connections: {error.strerror}") from None
        if for_now:
            self._cutting_off = None

    async def run_on(self) -> None:
        """Thaws it, after `cut_off`. `greet_again` must follow, before it gets any request."""
        with metrics.stage("thaw"):
            await self.thaw(greets=True)
        self.stopped, self.away_ms, self.started_at = False, 0, time.monotonic()
        self._cutting_off = None
        self.note_traffic()

    async def greet_again(self, identity: Identity) -> None:
        """To envd a thaw is then as a restore. One that is too busy to answer is no less whole."""
        await asyncio.sleep(REPLY_SECONDS)
        with contextlib.suppress(AenvError):
            async with self._starting():
                await self._greet(identity, restored=True, thawed=True)

    async def connect(self, port: int) -> socket.socket:
        """Raises OSError if nothing listens on the port, and NotFound if the guest is stopped meanwhile."""

        async def dial() -> socket.socket:
            await self.delay.over.wait()
            try:
                return await self.cell.network.connect(port)
            except ConnectionRefusedError:
                return await self.envd.relay(port)

        if not self.stopped:
            dialling = self._dialling.start(dial())
            try:
                await asyncio.wait([dialling])
            finally:
                dialling.cancel()
            if not self.stopped:
                return dialling.result()
            if not dialling.cancelled() and not dialling.exception():
                dialling.result().close()
        raise NotFound("the sandbox has stopped")

    async def unless_it_ends(self, work: Coroutine[Any, Any, T], problem: str = "its sandbox ended") -> T:
        """A guest that dies may leave its connections silent and open.

        Raises Unavailable if the node is to blame, since the same work could succeed on another try.
        """
        working, ending = asyncio.create_task(work), asyncio.create_task(self.machine.wait())
        try:
            await asyncio.wait([working, ending], return_when=asyncio.FIRST_COMPLETED)
            if end := self.fault() or (ending.done() and ending.result()):
                kind = Unavailable if end.reason == END_REASON_NODE_FAULT else AenvError
                raise kind(f"{problem}: {end.detail}")
            return working.result()
        finally:
            working.cancel()
            ending.cancel()
            await asyncio.gather(working, ending, return_exceptions=True)

    def note_traffic(self) -> None:
        self.last_traffic = time.monotonic()
        self.used.set()

    async def disconnect(self) -> None:
        self.stopped = True
        for close in list(self.connections):
            close()
        await self._dialling.cancel()

    @contextlib.asynccontextmanager
    async def deadline(self, seconds: float, problem: str) -> AsyncIterator[None]:
        """For the guest's own work, so the time for which the node holds it back does not count."""
        with self._naming_timeout(seconds, problem) as scaled:
            async with self.delay.timeout(scaled):
                yield

    @contextlib.asynccontextmanager
    async def within(self, seconds: float, problem: str) -> AsyncIterator[asyncio.Timeout]:
        with self._naming_timeout(seconds, problem) as scaled:
            async with asyncio.timeout(scaled) as timeout:
                yield timeout

    @contextlib.contextmanager
    def _naming_timeout(self, seconds: float, problem: str) -> Iterator[float]:
        seconds *= self.deps.deadline_scale
        try:
            yield seconds
        except TimeoutError:
            raise TimedOut(f"{problem} within {seconds:g} s") from None

    @contextlib.asynccontextmanager
    async def asking(self) -> AsyncIterator[Envd]:
        """For a quick call, which is cut short if the guest is stopped: nothing else would end it.

        They go one at a time, as envd takes any other request for a sign that the sandbox is at work.
        """

        def cut() -> None:
            if not timeout.expired():
                timeout.reschedule(0)

        async with self.within(ENVD_SECONDS, "envd did not answer") as timeout:
            self.connections.add(cut)
            if self.stopped:
                cut()
            try:
                async with self._asking:
                    yield self.envd
            finally:
                self.connections.discard(cut)

    @contextlib.asynccontextmanager
    async def _starting(self, seconds: float = START_SECONDS) -> AsyncIterator[None]:
        try:
            async with self.within(seconds, "the guest did not answer"):
                yield
        except InvalidArgument:
            raise
        except (AenvError, OSError) as error:
            lines = self.machine.diagnosis().strip()
            ending = self.fault()
            own = isinstance(error, GuestFailed) and not (ending and ending.reason == END_REASON_NODE_FAULT)
            kind = GuestFailed if own else AenvError
            raise kind(f"{error}; it last logged: {lines}" if lines else str(error)) from None

    async def _set_addresses(self, membership: Membership) -> None:
        had = self.record.below.machine.addresses
        if list(had) != (wanted := list(map(networks.with_prefix, membership.interfaces))):
            async with self.deadline(START_SECONDS, "the guest did not take its addresses"):
                await self.machine.set_addresses(list(had), wanted)
            had[:] = wanted
            self.stacks.save()

    def _new_health(self) -> Health:
        deps, devices = self.deps, (list(self.stacks.disks), self.record.memory_device)
        return Health(
            self.cell, self.machine, deps.blocks, *devices, lambda: self.held_back, deps.deadline_scale
        )

    def _start_cutting_off(self) -> asyncio.Task[None]:
        async def cut() -> None:
            await self.cell.network.forget_connections()
            self.cell.network.let_through()

        self._cutting_off = self._chores.start(cut())
        return self._cutting_off

    async def _greet(self, identity: Identity, *, restored: bool, thawed: bool = False) -> None:
        below = self.record.below
        drives = zip(self.machine.drive_devices, below.drives, strict=False)
        greeting = self.envd.init(identity, below.recipe, restored=restored, thawed=thawed, drives=drives)
        await self.unless_it_ends(greeting, "the guest ended as it started")

    async def thaw(self, *, greets: bool = False) -> None:
        """Unless the caller `greets` it, which does the same, this sets its clock."""
        try:
            async with self.within(START_SECONDS, "the guest did not run on"):
                await self.machine.thaw()
        except Exception:
            # Neither running nor paused. Once stopped, it is reported ended.
            await self.machine.stop()
            raise
        await self._catch_up(greets=greets)

    async def _catch_up(self, *, greets: bool = False) -> None:
        self.deps.throttling.watch(self)
        if self.machine.memory_diff is not None and not greets:
            # A microVM's clock may have stood still. One that is too busy to answer is no less whole.
            with contextlib.suppress(AenvError):
                async with self.within(ENVD_SECONDS, "envd did not answer"):
                    await self.envd.set_clock()
