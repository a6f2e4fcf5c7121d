"""One container's life: start, exit, stop, pause and removal.

Its sandbox exists from its create to its removal, and is paused while the container does not run. The
sandbox's metadata holds all that the next socket needs. A run's end comes from whoever sees it first: a
client's stream, a short watch after each start or signal, or the sandbox's events.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

from aenv_cli.docker import health, ports, settings
from aenv_cli.docker.context import Context
from aenv_cli.docker.endpoints import Endpoints
from aenv_cli.docker.errors import Broken, Crashed, NotModified, Refused
from aenv_cli.docker.main_process import MainProcess, Run
from aenv_cli.docker.models import Record, State
from aenv_cli.docker.process import explain, terminal
from aenv_cli.docker.sandbox import Sandbox
from aenv_cli.docker.settings import SIGKILL
from aenv_cli.docker.status import ContainerStatus
from aenv_core.errors import AenvError, InvalidArgument, NotFound, WrongState
from aenv_core.tasks import all_of

# For this long after a start, and after a stop, most containers that are short-lived end or are removed.
WATCH_SECONDS = PARK_SECONDS = 2
STOP_SECONDS = 10
# Docker's delays between restarts, and how long a run must last to reset them.
_FIRST_BACKOFF, _LAST_BACKOFF, _STEADY_SECONDS = 0.1, 60, 10
KILLED = 128 + SIGKILL


class Container(ContainerStatus):
    def __init__(
        self,
        context: Context,
        sandbox: Sandbox,
        record: Record,
        name: str,
        state: State,
        others: Mapping[str, "Container"],
    ) -> None:
        """`others` has all containers by name, as they come and go."""
        super().__init__(context, sandbox, record, name, state)
        self.main = MainProcess(sandbox, self._note, has_terminal=record.config.tty)
        self.endpoints = Endpoints(self, others)
        self.on_removed: Callable[[], None] = lambda: None
        self.health: health.Health | None = None
        # Of the latest run that this socket has started.
        self.run: Run | None = None
        self.is_removed = False
        # Counts the ends of runs, with the starts that failed.
        self.exits = 0
        self._others = others
        self._listeners = ports.Listeners(sandbox)
        self._turn = asyncio.Lock()
        # The work that belongs to the present run, or to the wait for the next.
        self._chores: list[asyncio.Task[Any]] = []
        self._parking: asyncio.TimerHandle | None = None
        self._is_stopping = self._is_restarting = False
        self._stop_signal = 0
        self._backoff = _FIRST_BACKOFF
        sandbox.on_over, sandbox.on_unused, sandbox.revive = self._note_over, self._park_later, self._revive

    async def carry_on(self) -> None:
        """For a container that is new, or that an earlier socket left."""
        was_paused = self.sandbox.detail.get("state") == "paused"
        if was_paused and self.state.status == "paused":
            self.sandbox.thawed.clear()
            await self._serve(self.state.ports)
        elif was_paused and self.state.status != "running":
            self.sandbox.is_parked = True
        elif "state" in self.sandbox.detail:
            run = await self.main.look()
            if run.number > self.state.run or self.is_running:
                self.state.status, self.state.run, self.state.started = "running", run.number, run.started
                await self.sandbox.renew()
                await self._serve(self.state.ports or ports.wanted(self.record))
                self._note(run)
        if self.state.status == "restarting":
            self._chores.append(self.spawn(self._restart_later()))
        self._park_later()

    async def catch_up(self, *, with_events: bool) -> None:
        """For news that none of its clients may have seen."""
        if with_events:
            await self.sandbox.check()
        if self.is_running:
            self._note(await self.main.look())

    async def start(self) -> None:
        async with self._turn:
            if self.state.status == "paused":
                raise WrongState("cannot start a paused container, try unpause instead")
            if self.is_running:
                self.check()
                raise NotModified
            self._end_chores()
            self._is_stopping, self._stop_signal = False, 0
            async with self.sandbox.used():
                await self._begin_run()

    async def stop(self, signal: str = "", seconds: int | None = None) -> None:
        number = settings.signal_number(signal or self.config.stop_signal or "TERM")
        patience = next(it for it in (seconds, self.config.stop_timeout, STOP_SECONDS) if it is not None)
        with contextlib.suppress(Broken, Crashed):
            if not await self._send(number, stops=True):
                raise NotModified
            if not await self._ends_within(None if patience < 0 else patience):
                await self._send(SIGKILL, stops=True)
                await self._ends_within(None)
        self.tell("stop")

    async def kill(self, signal: str) -> None:
        self.check()
        number = settings.signal_number(signal or "KILL")
        if not await self._send(number, stops=number == SIGKILL):
            raise WrongState(f"cannot kill container: {self.name}: container {self.id} is not running")
        if number == SIGKILL:
            await self._ends_within(None)

    async def restart(self, signal: str, seconds: int | None) -> None:
        self._is_restarting = True
        try:
            with contextlib.suppress(NotModified):
                await self.stop(signal, seconds)
            with contextlib.suppress(NotModified):
                await self.start()
        finally:
            self._is_restarting = False
        self.tell("restart")

    async def pause(self) -> None:
        async with self._turn:
            if self.state.status == "paused":
                raise WrongState(f"Container {self.id} is already paused")
            self.check_running()
            self.state.status = "paused"
            try:
                await self.endpoints.save()
                self.sandbox.thawed.clear()
                await self.sandbox.pause()
            except AenvError:
                self.sandbox.thawed.set()
                self.state.status = "running" if self.is_running else self.state.status
                raise
        self.tell("pause")

    async def unpause(self) -> None:
        async with self._turn:
            self.check()
            if self.state.status != "paused":
                raise WrongState(f"Container {self.id} is not paused")
            await self.sandbox.resume()
            self.sandbox.thawed.set()
            self.state.status = "running"
            await self.endpoints.save()
        self.tell("unpause")

    async def remove(self, *, force: bool) -> None:
        async with self._turn:
            if self.is_removed:
                raise NotFound(f"No such container: {self.id}")
            if not force and (self.is_running or self.state.status == "restarting"):
                cure = ": stop the container before removing or force remove"
                cure = " and must be unpaused first" if self.state.status == "paused" else cure
                raise WrongState(
                    f'cannot remove container "/{self.name}": container is {self.state.status}{cure}'
                )
            await self.sandbox.kill()
            if self.is_running:
                await self._finish(KILLED)
            await self.let_go()
            self.is_removed = True
            self.on_removed()
            self._move("destroy")

    async def let_go(self) -> None:
        """Of all that it holds on this host."""
        self._end_chores()
        await self._listeners.close()

    async def _begin_run(self) -> None:
        config, state, argv = self.config, self.state, settings.argv_of(self.config)
        try:
            await self.endpoints.join()
            state.ports = await self._listeners.open(ports.wanted(self.record))
            order = {
                "process": settings.process(config, argv, (), "", config.tty),
                "main": settings.main_process(self.record, self.endpoints.hosts(), is_first=not state.run),
                "stdin": config.open_stdin,
                "pty": terminal(*self.host.console_size) if config.tty else None,
            }
            self.run = await self.main.start(order, config.user, state.run + 1)
        except (Broken, Crashed):
            raise
        except AenvError as error:
            if isinstance(error, Refused):
                cause = explain(error, argv[0], config.user, config.working_dir)
                error = InvalidArgument(f"failed to create task for container: {cause}")
            state.error, state.exit_code = str(error), settings.exit_code_for(str(error))
            state.status, state.ports = "exited" if state.run else "created", {}
            await self._listeners.close()
            await self.endpoints.leave()
            self.exits += 1
            self._move("")
            self._remove_if_asked()
            raise error from None
        state.status, state.run, state.started = "running", self.run.number, self.run.started
        state.exit_code, state.error, state.out_of_memory = 0, "", False
        await self._serve({})
        self._chores.append(self.spawn(self._watch_start()))
        self._move("start")

    async def _serve(self, bindings: ports.Bindings) -> None:
        """Sets up what a container that runs needs on this host."""
        self._listeners.address = self.endpoints.first_address
        with self.context.reporting(f"container {self.name}"):
            self.state.ports |= await self._listeners.open(bindings)
        if health.command(self.config):
            found = self.health = health.Health()

            def tell() -> None:
                self.tell(f"health_status: {found.status}")

            checking = health.keep_checking(found, self.sandbox, self.config, self.state.started, tell)
            self._chores.append(self.spawn(checking))

    async def _revive(self) -> None:
        """Resumes its sandbox after somebody else has paused it, with those that it may need."""
        network = self.state.private_network
        peers = [it for it in self._others.values() if network and it.state.private_network == network]
        running = {self, *(it for it in peers if it.state.status == "running" and not it.sandbox.over)}
        await all_of(it.sandbox.resume() for it in running)

    async def _watch_start(self) -> None:
        if not await self._ends_within(WATCH_SECONDS):
            async with self._turn:
                if self.state.status == "running":
                    await self.endpoints.save()

    async def _send(self, number: int, *, stops: bool) -> bool:
        """False if it neither runs nor is about to."""
        self._is_stopping |= stops
        if self.state.status == "paused":
            await self.unpause()
        async with self._turn:
            if self.state.status == "restarting" and stops:
                self._end_chores()
                self.state.status = "exited"
                self._park_later()
                return True
            if not self.is_running:
                return False
            self._stop_signal = number if stops else 0
            self.tell("kill", signal=str(number))
        await self.main.signal(number, stops=stops)
        if not stops:
            self._chores.append(self.spawn(self._ends_within(WATCH_SECONDS)))
        return True

    async def _ends_within(self, seconds: float | None) -> bool:
        exits = self.exits
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if self.is_running:
                    async with self.sandbox.used():
                        await self.main.await_end()
                while self.is_running and self.exits == exits:
                    await self.changed()
                return True
        return False

    def _note(self, run: Run) -> None:
        if run.ended and run.number == self.state.run and self.is_running:
            self.spawn(self._note_end(run))

    async def _note_end(self, run: Run) -> None:
        async with self._turn:
            if run.number != self.state.run or not self.is_running:
                return
            if run.exit_code:
                await self.sandbox.check()
            # Process 1 ignores a signal that it has no handler for, and Docker would have had to kill it.
            ignored = run.was_signalled and run.exit_code == 128 + self._stop_signal and not self.host.init
            self.state.out_of_memory = run.out_of_memory
            restarts = not self._is_stopping and settings.restarts(self.host, run.exit_code, self.state)
            await self._finish(KILLED if ignored else run.exit_code, restarts=restarts)
            if restarts:
                steady = run.ended - run.started > _STEADY_SECONDS * 10**9
                self._backoff = _FIRST_BACKOFF if steady else self._backoff
                self._chores.append(self.spawn(self._restart_later()))
        self._remove_if_asked()
        self._park_later()

    async def _finish(self, exit_code: int, *, restarts: bool = False) -> None:
        state = self.state
        await self.let_go()
        if state.out_of_memory:
            self.tell_out_of_memory()
        try:
            await self.endpoints.leave()
        finally:
            if self.health:
                self.health.status = "unhealthy"
            state.status, state.ports = "restarting" if restarts else "exited", {}
            state.status = "dead" if isinstance(self.sandbox.over, Broken) else state.status
            state.exit_code, state.finished = exit_code, time.time_ns()
            state.restart_count += restarts
            self.exits += 1
            self._move("die", **({} if state.status == "dead" else {"exitCode": str(exit_code)}))

    def _note_over(self) -> None:
        async def note() -> None:
            async with self._turn:
                over = self.sandbox.over
                self.state.error = str(over)
                self.state.out_of_memory = isinstance(over, Crashed) and over.out_of_memory
                if self.is_running or isinstance(over, Broken):
                    await self._finish(KILLED)
            if isinstance(over, Broken):
                self.context.options.say(f"container {self.name}: {over}")
            else:
                self._remove_if_asked()

        self.spawn(note())

    async def _restart_later(self) -> None:
        await asyncio.sleep(self._backoff)
        self._backoff = min(2 * self._backoff, _LAST_BACKOFF)
        async with self._turn, self.sandbox.used():
            self._chores.clear()
            await self._begin_run()

    def _remove_if_asked(self) -> None:
        async def remove() -> None:
            await self.sandbox.unused.wait()  # its clients may still be reading its output
            with contextlib.suppress(NotFound, WrongState):
                await self.remove(force=False)

        if self.host.auto_remove and not self._is_restarting:
            self.spawn(remove())

    def _park_later(self) -> None:
        def is_idle() -> bool:
            return self.state.status in ("created", "exited") and not self.sandbox.over

        if self._parking:
            self._parking.cancel()
        if is_idle():
            self._parking = asyncio.get_running_loop().call_later(
                PARK_SECONDS, lambda: is_idle() and self.spawn(self.sandbox.park(self.endpoints.save))
            )

    def _end_chores(self) -> None:
        if self._parking:
            self._parking.cancel()
        while self._chores:
            self._chores.pop().cancel()
