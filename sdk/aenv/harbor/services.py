"""A container of a Compose project, with the interface that a trial's single sandbox has."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from aenv import PlatformFault
from aenv.trial import Command, NotStarted
from aenv_cli.docker import settings
from aenv_cli.docker.container import Container
from aenv_cli.docker.errors import Broken, Refused
from aenv_cli.docker.process import Process
from aenv_core.errors import Unavailable
from aenv_core.guest import TOOL_TAG, TOOLS_MOUNT


class Service:
    def __init__(self, container: Container, check: Callable[[], Awaitable[str]]) -> None:
        """`check` is the whole project's, since a fault in one service spoils what the others see."""
        self.container, self._check = container, check

    async def check(self) -> str:
        return await self._check()

    @contextlib.asynccontextmanager
    async def start(self, command: Command) -> AsyncIterator[Process]:
        """A script for the tools drive runs in a stopped container too, as `docker cp` does."""
        config, sandbox = self.container.config, self.container.sandbox
        is_tool = command.argv[0].startswith(f"{TOOLS_MOUNT}/")
        env = [*(f"{name}={value}" for name, value in command.env.items()), *command.unset]
        order = {
            "process": settings.process(config, command.argv, env, command.cwd, False),
            "stdin": command.stdin,
            "besideMain": not is_tool,
        }
        process = Process(sandbox, order, command.user or config.user, tag=TOOL_TAG if is_tool else "harbor")
        with blaming():
            async with sandbox.used(), contextlib.aclosing(process):
                try:
                    await process.start()
                except Refused as refusal:
                    raise NotStarted(str(refusal)) from None
                yield process


@contextlib.contextmanager
def blaming() -> Iterator[None]:
    try:
        yield
    except (Broken, Unavailable) as error:
        raise PlatformFault(str(error).removeprefix("platform fault: ")) from None
