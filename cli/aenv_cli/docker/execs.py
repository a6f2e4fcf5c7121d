"""`docker exec`: a further process in a container that runs."""

import asyncio
import contextlib
import itertools
import secrets

from aenv_cli.docker import settings
from aenv_cli.docker.container import KILLED, Container
from aenv_cli.docker.errors import Crashed, Refused
from aenv_cli.docker.models import NewExec
from aenv_cli.docker.process import Process, explain, terminal
from aenv_cli.docker.wire import Wire
from aenv_core.errors import AenvError, InvalidArgument, NotFound, WrongState, first_error

# For each container. Beyond it, the oldest that do not run are forgotten.
MAX_EXECS = 4096
NOT_STARTED = 126


class Exec:
    def __init__(self, container: Container, given: NewExec) -> None:
        container.check_running()
        if not given.cmd:
            raise InvalidArgument("No exec command specified")
        self.id, self.container, self.given = secrets.token_hex(32), container, given
        self.user = given.user or container.config.user
        self.is_claimed = self.is_running = False
        # It is set before the stream closes, as a client then asks once, and takes null for 0.
        self.exit_code: int | None = None
        # Why there will never be an exit code.
        self.failure: AenvError | None = None
        self.process: Process | None = None
        # Why it could not be started.
        self.complaint = ""
        self._settled = asyncio.Event()

    def claim(self, size: tuple[int, int]) -> None:
        """For the one request that starts it."""
        if self.is_claimed:
            raise WrongState(
                f"exec command {self.id} {'is already running' if self.is_running else 'has already run'}"
            )
        self.container.check_running()
        self.is_claimed = self.is_running = True
        self.given.console_size = size if any(size) else self.given.console_size

    async def started(self) -> Process | None:
        """None if it has failed to."""
        await self._settled.wait()
        return self.process

    async def run(self, wire: Wire | None) -> None:
        """To its end, whatever becomes of the client."""
        container = self.container
        try:
            async with container.sandbox.used():
                await self._run(wire)
        except Crashed:
            self.exit_code = KILLED
        except AenvError as error:
            self.failure = error
            raise
        finally:
            self.is_running = False
            self._settled.set()
        container.tell("exec_die", execID=self.id, exitCode=str(self.exit_code))

    async def _run(self, wire: Wire | None) -> None:
        container, given = self.container, self.given
        takes_input = bool(wire and given.attach_stdin)
        order = {
            "process": settings.process(container.config, given.cmd, given.env, given.working_dir, given.tty),
            "stdin": takes_input,
            "pty": terminal(*given.console_size) if given.tty else None,
            "besideMain": True,
        }
        async with contextlib.aclosing(Process(container.sandbox, order, self.user)) as process:
            try:
                await process.start()
            except Refused as error:
                await self._explain(error, wire)
                return
            self.process = process
            self._settled.set()
            container.tell(f"exec_start: {' '.join(given.cmd)[:1000]}", execID=self.id)
            with first_error():
                async with asyncio.TaskGroup() as group:
                    feeding = group.create_task(_feed(wire, process)) if wire and takes_input else None
                    async for stream, data in process.output():
                        if wire and (given.attach_stderr if stream == "stderr" else given.attach_stdout):
                            await wire.send(stream, data)
                    if feeding:
                        feeding.cancel()
        self.exit_code = process.exit_code
        if process.out_of_memory:
            container.tell_out_of_memory()

    async def _explain(self, error: Refused, wire: Wire | None) -> None:
        container, given = self.container, self.given
        if error.code == "failed_precondition":
            await container.catch_up(with_events=True)
            raise WrongState(f"container {container.id} is not running")
        cause = explain(error, given.cmd[0], self.user, given.working_dir or container.config.working_dir)
        self.exit_code = NOT_STARTED
        self.complaint = (
            cause if error.code == "unauthenticated" else f"OCI runtime exec failed: exec failed: {cause}"
        )
        if wire:
            await wire.send("stdout", f"{self.complaint}\r\n".encode())


class Execs:
    def __init__(self) -> None:
        self._by_id: dict[str, Exec] = {}
        self._by_container: dict[str, dict[str, Exec]] = {}

    def add(self, new: Exec) -> None:
        own = self._by_container.setdefault(new.container.id, {})
        self._by_id[new.id] = own[new.id] = new
        idle = (it.id for it in own.values() if not it.is_running)
        for old in list(itertools.islice(idle, max(len(own) - MAX_EXECS, 0))):
            del self._by_id[old], own[old]

    def find(self, exec_id: str) -> Exec:
        if found := self._by_id.get(exec_id):
            return found
        raise NotFound(f"No such exec instance: {exec_id[:200]}")

    def running_in(self, container: Container) -> list[str]:
        return [it.id for it in self._by_container.get(container.id, {}).values() if it.is_running]

    def forget(self, container: Container) -> None:
        for exec_id in self._by_container.pop(container.id, ()):
            del self._by_id[exec_id]


async def _feed(wire: Wire, process: Process) -> None:
    await wire.pass_input(process)
    if not process.has_terminal:
        await process.close_input()
