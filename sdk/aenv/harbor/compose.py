"""A task with several services: the real `docker compose`, on a Docker socket of the trial's own.

No two trials share a socket, so all attempts at a task can have one project name. Compose names its images
after that, and so they share those too.
"""

import asyncio
import contextlib
import hashlib
import os
import signal
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harbor.environments.base import SandboxBuildFailedError

from aenv import PlatformFault
from aenv.harbor import startup
from aenv.harbor.services import Service, blaming
from aenv_cli.client.login import Login
from aenv_cli.docker import clients, health, server
from aenv_cli.docker.container import Container
from aenv_cli.docker.context import Options
from aenv_cli.docker.engine import Engine
from aenv_cli.docker.errors import NOT_OFFERED, Crashed, NotModified
from aenv_core.errors import AenvError, NotFound, Unsupported
from aenv_core.tasks import all_of

_SERVICE_LABEL = "com.docker.compose.service"
_QUOTED_BYTES = 4000


@dataclass
class _Build:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    listeners: list[Callable[[], None]] = field(default_factory=list)
    is_done: bool = False


# By cluster and project name.
_builds: defaultdict[tuple[Login, str], _Build] = defaultdict(_Build)
# Trials that each hold some of their sandboxes could wait for each other for ever. So one that finds the
# cluster full gives back what it has, and only the holder of this lock keeps any while it waits.
_waiting_for_room = asyncio.Lock()


@dataclass(frozen=True)
class Definition:
    folder: Path
    # Changes with the folder's content.
    digest: str
    # Each overrides those before it.
    files: Sequence[Path]
    # Compose's whole environment.
    variables: Mapping[str, str]


class Project:
    def __init__(self, login: Login, options: Options, policy: Mapping[str, list[str]]) -> None:
        self.id = options.name
        self._login, self._options, self._policy = login, options, policy
        self._open = contextlib.AsyncExitStack()
        self._engine: Engine | None = None
        self._variables: dict[str, str] = {}

    async def create(self, definition: Definition, on_full: Callable[[], None]) -> None:
        """Waits for room for any time."""
        with blaming():
            await self._serve()
            resolved = await self._compose(definition, "harbor", "config")
            name = f"harbor-{hashlib.sha256(definition.digest.encode() + resolved).hexdigest()[:24]}"
            await self._build(definition, name, on_full)
            if _waiting_for_room.locked() or not await self._up_unless_full(definition, name):
                on_full()
                await self.aclose()
                async with _waiting_for_room:
                    await self._serve()
                    await self._up(definition, name)
            # One that has passed a health check has said that it is ready.
            unsure = [it for it in self._containers if it.is_running and not health.command(it.config)]
            await all_of(startup.settle(Service(it, self.check), it.config.cmd) for it in unsure)

    async def aclose(self) -> None:
        """Kills its sandboxes. If that fails, the end of their leases does."""
        self._engine = None
        with contextlib.suppress(AenvError):
            await self._open.aclose()

    def service(self, name: str) -> Service:
        with blaming():
            for container in self._containers:
                container.check()
        for container in self._replicas(name):
            return Service(container, self.check)
        raise NotFound(f"the task has no service {name}")

    async def stop_service(self, name: str) -> None:
        for container in self._replicas(name):
            with blaming(), contextlib.suppress(NotModified):
                await container.stop()

    async def set_egress(self, policy: Mapping[str, list[str]]) -> None:
        async def apply(container: Container) -> None:
            with contextlib.suppress(Crashed):
                async with container.sandbox.used():
                    await container.endpoints.apply_policy()

        assert self._engine
        self._engine.policy = policy
        with blaming():
            await all_of(map(apply, self._containers))

    async def check(self) -> str:
        """Raises if the platform has broken any service."""

        async def check(container: Container) -> None:
            with contextlib.suppress(Crashed):
                await container.sandbox.check()

        with blaming():
            await all_of(map(check, self._containers))
        return ""

    @property
    def _containers(self) -> list[Container]:
        return sorted(self._engine.by_id.values() if self._engine else (), key=lambda it: it.name)

    def _replicas(self, service: str) -> list[Container]:
        return [it for it in self._containers if it.config.labels.get(_SERVICE_LABEL) == service]

    async def _serve(self) -> None:
        scratch = self._open.enter_context(clients.scratch_folder())
        listener = self._open.enter_context(server.listening(path := scratch / "docker.sock"))
        self._variables = clients.variables(path, scratch)
        engine = self._engine = await self._open.enter_async_context(
            Engine.running(self._login, self._options)
        )
        engine.policy = self._policy
        await self._open.enter_async_context(server.serving(engine, listener))

    async def _build(self, definition: Definition, name: str, on_full: Callable[[], None]) -> None:
        """Once in this process. All trials that wait for the build hear if that waits for room."""

        def tell_all() -> None:
            for listener in build.listeners:
                listener()

        assert self._engine
        build, self._engine.gateway.on_full = _builds[self._login, name], tell_all
        build.listeners.append(on_full)
        try:
            async with build.turn:
                if not build.is_done:
                    await self._compose(definition, name, "build")
                    build.is_done = True
        except (PlatformFault, Unsupported):
            raise
        except AenvError as error:
            raise SandboxBuildFailedError(str(error)) from None
        finally:
            build.listeners.remove(on_full)

    async def _up_unless_full(self, definition: Definition, name: str) -> bool:
        assert self._engine
        up = asyncio.create_task(self._up(definition, name))
        self._engine.gateway.on_full = up.cancel
        try:
            await asyncio.wait([up])
        finally:
            up.cancel()
            self._engine.gateway.on_full = lambda: None
        if not up.cancelled():
            up.result()
        return not up.cancelled()

    async def _up(self, definition: Definition, name: str) -> None:
        await self._compose(definition, name, "up", "--detach", "--wait", "--no-build")

    async def _compose(self, definition: Definition, name: str, *arguments: str) -> bytes:
        files = [f"--file={path}" for path in definition.files]
        command = ["docker", "compose", f"--project-name={name}", f"--project-directory={definition.folder}"]
        env = {
            key: it for key, it in definition.variables.items() if key not in clients.UNSET
        } | self._variables
        with tempfile.TemporaryFile() as said, tempfile.TemporaryFile() as complained:
            process = await asyncio.create_subprocess_exec(
                *command,
                *files,
                *arguments,
                env=env,
                cwd=definition.folder,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=said,
                stderr=complained,
                start_new_session=True,
            )
            try:
                await process.wait()
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            said.seek(0)
            complained.seek(0)
            output, complaint = said.read(), complained.read()[-_QUOTED_BYTES:].decode(errors="replace")
        if not process.returncode:
            return output
        await self.check()
        if self._engine and self._engine.gateway.fault:
            raise PlatformFault(self._engine.gateway.fault)
        if NOT_OFFERED in (last_line := complaint.strip().rpartition("\n")[2]):
            raise Unsupported(last_line[last_line.index(NOT_OFFERED) :])
        words = output[-_QUOTED_BYTES:].decode(errors="replace") + complaint
        raise AenvError(f"`docker compose {arguments[0]}` ended with exit code {process.returncode}: {words}")
