"""A command in a sandbox, whose output is followed through pauses with no byte lost or repeated."""

import base64
import contextlib
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self

from aenv_cli.client import envd
from aenv_cli.docker.errors import Cut, Refused
from aenv_cli.docker.sandbox import Sandbox
from aenv_core.guest import TOOL_TAG, TOOLS_MOUNT

# What Docker's runtime says of a program that it cannot start, by the kernel's error.
_CAUSES = {
    "ENOENT": "no such file or directory",
    "ENOTDIR": "not a directory",
    "EACCES": "permission denied",
    "ENOEXEC": "exec format error",
}


class Controls:
    """The input and the terminal of the command with this tag. Once it has ended, they do nothing."""

    def __init__(self, sandbox: Sandbox, tag: str, *, has_terminal: bool) -> None:
        self._sandbox = sandbox
        self._tag = tag
        self.has_terminal = has_terminal

    async def write(self, data: bytes) -> bool:
        """False if the command reads no more."""
        piece = {"pty" if self.has_terminal else "stdin": base64.b64encode(data).decode()}
        return await self._tell("SendInput", {"input": piece}, repeatable=False)

    async def close_input(self) -> bool:
        return await self._tell("CloseStdin", {})

    async def resize(self, rows: int, columns: int) -> None:
        await self._tell("Update", {"pty": terminal(rows, columns)})

    async def kill(self) -> None:
        await self._tell("SendSignal", {"signal": "SIGNAL_SIGKILL"})

    async def _tell(self, method: str, fields: Mapping[str, object], *, repeatable: bool = True) -> bool:
        message = {"process": {"tag": self._tag}, **fields}
        try:
            await self._sandbox.call(f"/process.Process/{method}", message, repeatable=repeatable)
        except Refused:
            return False
        return True


class Process(Controls):
    def __init__(
        self,
        sandbox: Sandbox,
        order: Mapping[str, Any],
        user: str,
        *,
        tag: str = "docker",
        revives: bool = True,
    ) -> None:
        """`order` is envd's request. Unless it `revives`, it waits while somebody has the sandbox paused."""
        super().__init__(sandbox, f"{tag}-{secrets.token_hex(8)}", has_terminal=bool(order.get("pty")))
        self._order, self._user, self._revives = {**order, "tag": self._tag}, user, revives
        self._events = self._follow()
        # As a shell gives it, once `output` has ended.
        self.exit_code = 0
        self.out_of_memory = False

    @classmethod
    def of_tools(cls, sandbox: Sandbox, module: str, arguments: Sequence[str], *, stdin: bool) -> Self:
        """A module of envd's. It needs nothing of the image, and runs even if the container does not."""
        process = {
            "cmd": f"{TOOLS_MOUNT}/bin/envd",
            "args": ["-ISB", "-Xutf8", "-m", module, *arguments],
            "cwd": "/",
            "unsetEnvs": ["LD_PRELOAD", "LD_LIBRARY_PATH"],
        }
        return cls(sandbox, {"process": process, "stdin": stdin}, "0:0", tag=TOOL_TAG)

    async def start(self) -> None:
        """Raises Refused if it cannot be run."""
        await anext(self._events)

    async def output(self) -> AsyncGenerator[tuple[str, bytes], None]:
        """Pieces of `stdout`, `stderr` or `pty`, until it ends. A doubtful result is an error."""
        async for piece in self._events:
            yield piece
        if self.exit_code:
            await self._sandbox.check()
        self._sandbox.raise_if_over()

    async def aclose(self) -> None:
        """The command runs on."""
        await self._events.aclose()

    async def _follow(self) -> AsyncGenerator[tuple[str, bytes], None]:
        """Yields nothing of substance first, once the command runs."""
        sandbox, offset, cuts, was_sent, has_started = self._sandbox, 0, 0, False, False
        while True:
            again = {"process": {"tag": self._tag}, "from": offset}
            method, message = ("Connect", again) if was_sent else ("Start", self._order)
            was_sent = True
            try:
                stream = sandbox.stream(f"/process.Process/{method}", message, self._user)
                async with contextlib.aclosing(stream) as frames:
                    async for frame in frames:
                        with envd.checking():
                            event = frame["event"]
                            pieces = [
                                (name, base64.b64decode(it)) for name, it in event.get("data", {}).items()
                            ]
                            if end := event.get("end"):
                                self.exit_code, self.out_of_memory = (
                                    envd.exit_code(end),
                                    envd.is_for_memory(end),
                                )
                        if not has_started:
                            has_started = True
                            yield "", b""
                        for name, data in pieces:
                            offset += len(data)
                            yield name, data
                return
            except Refused as refusal:
                if has_started or method == "Start" or refusal.code != "not_found":
                    raise
                was_sent = False
            except Cut as cut:
                cuts = await sandbox.recover(cut, cuts, revive=self._revives and not has_started)


def terminal(rows: int, columns: int) -> dict[str, object]:
    return {"size": {"rows": rows, "cols": columns}}


def explain(refusal: Refused, program: str, user: str, cwd: str) -> str:
    """In Docker's words, by which its clients choose their exit codes."""
    said = str(refusal)
    if refusal.code == "unauthenticated":
        name, _, group = user.partition(":")
        kind, missing, file = ("group", group, "group") if "no group" in said else ("user", name, "passwd")
        return f"unable to find {kind} {missing}: no matching entries in {file} file"
    if said.startswith("the working directory"):
        problem = f'chdir to cwd ("{cwd}") set in config.json failed: {_CAUSES["ENOENT"]}'
    elif not (cause := _CAUSES.get(said.removeprefix("cannot run the program: "))):
        problem = said
    elif "/" not in program and cause == _CAUSES["ENOENT"]:
        problem = f'exec: "{program}": executable file not found in $PATH'
    else:
        call = f"stat {program}: " if cause == _CAUSES["ENOENT"] else ""
        problem = f'exec: "{program}": {call}{cause}'
    return f"unable to start container process: {problem}: unknown"
