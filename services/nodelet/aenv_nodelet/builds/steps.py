"""What each of E2B's steps does in the guest that a build runs in."""

import asyncio
import contextlib
import json
import posixpath
import socket
from collections.abc import AsyncGenerator, Callable

from aenv_core.errors import AenvError, InvalidArgument, first_error
from aenv_core.guest import DEFAULT_PATH
from aenv_core.v1.build_pb2 import BuildStep
from aenv_core.v1.store_pb2 import Recipe
from aenv_nodelet.builds.log import BuildLog, one_line
from aenv_nodelet.builds.variables import expand
from aenv_nodelet.envd import commands
from aenv_nodelet.envd.commands import TOOLS_ENV, TOOLS_PYTHON, TOOLS_SHELL, Command
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.envd.transcript import Transcript
from aenv_nodelet.guests.guest import START_SECONDS, Guest

MAX_ENV_BYTES = 512 << 10


def describe(step: BuildStep) -> str:
    """On one short line. A variable's value may be a secret."""
    kind = step.WhichOneof("action") or ""
    text = {
        "run": step.run.command,
        "copy": f"{step.copy.source} {step.copy.destination}",
        "env": " ".join(sorted(step.env.variables)),
    }.get(kind, step.workdir or step.user)
    return f"{kind.upper()} {one_line(text)}"


class Workshop:
    def __init__(
        self,
        guest: Guest,
        identity: Identity,
        log: BuildLog,
        read_upload: Callable[[str], AsyncGenerator[bytes, None]],
    ) -> None:
        self.guest = guest
        self._identity = identity
        self._log = log
        self._read_upload = read_upload

    @property
    def _recipe(self) -> Recipe:
        """The guest's own, so that its next capture has each change."""
        return self.guest.record.below.recipe

    async def perform(self, step: BuildStep) -> None:
        if step.HasField("run"):
            await self._check(commands.in_login_shell(step.run.command, step.run.user))
            # The next step must find the same guest whether this one ran or came from the cache.
            await self._check(Command([TOOLS_SHELL, "-c", "kill -9 -1 2>/dev/null; true"], "root", "/"))
        elif step.HasField("copy"):
            await self._copy(step.copy)
        else:
            await self._configure(step)

    def _expand(self, text: str) -> str:
        return expand(text, {"PATH": DEFAULT_PATH, **self._recipe.env})

    async def _configure(self, step: BuildStep) -> None:
        recipe = self._recipe
        if step.HasField("env"):
            recipe.env.update({name: self._expand(value) for name, value in step.env.variables.items()})
            if recipe.ByteSize() > MAX_ENV_BYTES:
                raise InvalidArgument(f"the variables take more than {MAX_ENV_BYTES >> 10} KiB")
        elif not (text := self._expand(step.user or step.workdir)):
            raise InvalidArgument("it expands to nothing")
        elif step.HasField("user"):
            recipe.user = text
        elif text == "~" or text.startswith("~/"):
            recipe.workdir = text
        else:
            # Joined to the home, ".." is for envd to resolve.
            joined = posixpath.join(recipe.workdir or "~", text)
            recipe.workdir = posixpath.normpath(joined) if joined.startswith("/") else joined
        async with self.guest.deadline(START_SECONDS, "envd did not answer"):
            await self.guest.envd.init(self._identity, recipe, restored=False)
        if not step.HasField("env"):
            # envd creates the user and the folder if it can, and only a command shows whether it could.
            await self._check(Command([TOOLS_SHELL, "-c", "true"]))

    async def _check(self, command: Command) -> None:
        transcript = Transcript(self._log.output)
        try:
            failure = await commands.run(self.guest, self._identity.access_token, command, transcript.write)
        finally:
            transcript.finish()
        if failure:
            raise AenvError(transcript.explain(failure))

    async def _copy(self, step: BuildStep.Copy) -> None:
        order = {
            "source": step.source,
            "destination": self._expand(step.destination),
            "owner": self._expand(step.owner),
            "mode": step.mode if step.HasField("mode") else None,
            "user": self._recipe.user,
            "workdir": self._recipe.workdir,
        }
        command = Command(
            [*TOOLS_PYTHON, "aenv_envd.building.copy", json.dumps(order)], "root", "/", TOOLS_ENV
        )
        port: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        complaints: list[str] = []

        def hear(line: str) -> None:
            if not port.done() and line.isdecimal() and 0 < int(line) < 65536:
                port.set_result(int(line))
            else:
                complaints[:] = [line]

        with first_error():
            async with asyncio.TaskGroup() as group:
                sending = group.create_task(self._send(step.hash, port))
                token = self._identity.access_token
                failure = await commands.run(self.guest, token, command, Transcript(hear).write)
                if failure:
                    raise AenvError(complaints[0] if complaints else failure)
                await sending

    async def _send(self, files_hash: str, port: asyncio.Future[int]) -> None:
        """The guest cannot tell a closed connection from the archive's end, so any error fails the step."""
        loop = asyncio.get_running_loop()
        try:
            connection = await self.guest.connect(await port)
        except OSError as error:
            raise AenvError(f"cannot send the files: {error.strerror}") from None
        # If the guest hangs up, its command says why.
        with connection, contextlib.suppress(OSError):
            async with contextlib.aclosing(self._read_upload(files_hash)) as pieces:
                async for piece in pieces:
                    await loop.sock_sendall(connection, piece)
            connection.shutdown(socket.SHUT_WR)
            await loop.sock_recv(connection, 1)
