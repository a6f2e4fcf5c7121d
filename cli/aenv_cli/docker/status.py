"""What a container is now, and what that allows. container.py has what changes it."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any

from aenv_cli.docker.context import Context
from aenv_cli.docker.errors import Broken
from aenv_cli.docker.models import Record, State
from aenv_cli.docker.sandbox import Sandbox
from aenv_core.errors import WrongState


class ContainerStatus:
    def __init__(self, context: Context, sandbox: Sandbox, record: Record, name: str, state: State) -> None:
        self.id, self.name, self.config, self.host = record.id, name, record.config, record.host_config
        self.context, self.record, self.state, self.sandbox = context, record, state, sandbox
        self._changed = asyncio.Event()

    @property
    def is_running(self) -> bool:
        return self.state.status in ("running", "paused")

    def check(self) -> None:
        """Raises if the platform has broken it."""
        if isinstance(self.sandbox.over, Broken):
            self.sandbox.raise_if_over()

    def check_running(self) -> None:
        self.check_reachable()
        if not self.is_running:
            verb = "restarting, wait until the container is" if self.state.status == "restarting" else "not"
            raise WrongState(f"container {self.id} is {verb} running")

    def check_reachable(self) -> None:
        self.check()
        if self.state.status == "paused":
            raise WrongState(f"Container {self.name} is paused, unpause the container before exec")

    def tell(self, action: str, **attributes: str) -> None:
        named = {**self.config.labels, "image": self.config.image, "name": self.name, **attributes}
        self.context.events.add("container", action, self.id, named)

    def tell_out_of_memory(self) -> None:
        self.tell("oom")
        if not self.host.memory:
            self.context.options.say(
                f"container {self.name} has no limit of its own, and ran out of the "
                f"{self.context.options.size.memory_mb} MiB that it was given: see --memory-mb"
            )

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[None]:
        """The work belongs to no client."""

        async def run() -> None:
            with self.context.reporting(f"container {self.name}"):
                await work

        task = contextvars.Context().run(self.context.tasks.spawn, run())
        task.add_done_callback(lambda _: work.close())
        return task

    async def changed(self) -> None:
        """Returns at the next change of its state."""
        await self._changed.wait()

    def _move(self, action: str, **attributes: str) -> None:
        if action:
            self.tell(action, **attributes)
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
