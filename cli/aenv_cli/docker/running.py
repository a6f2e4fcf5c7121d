"""The life of `aenv docker`: serving beside one program, or until it is stopped."""

import asyncio
import contextlib
import functools
import os
import resource
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path

from aenv_cli.client import login
from aenv_cli.docker import clients, server
from aenv_cli.docker.context import Options
from aenv_cli.docker.engine import Engine
from aenv_core.errors import InvalidArgument

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MOST_FILES = 1 << 16


async def serve(path: Path | None, options: Options, command: Sequence[str]) -> int:
    """Returns the command's exit code."""
    async with contextlib.AsyncExitStack() as stack:
        scratch = stack.enter_context(clients.scratch_folder())
        listener = stack.enter_context(server.listening(path := path or scratch / "docker.sock"))
        variables = clients.variables(path, scratch)
        engine = await stack.enter_async_context(Engine.running(login.find(), options))
        # Said once.
        engine.gateway.on_full = functools.cache(lambda: options.say("the cluster is full: waiting for room"))
        await stack.enter_async_context(server.serving(engine, listener))
        return await (_run(command, variables) if command else _await_signal(variables))


async def _await_signal(variables: dict[str, str]) -> int:
    stop = asyncio.Event()
    for ending in _ENDINGS:
        asyncio.get_running_loop().add_signal_handler(ending, stop.set)
    _allow_many_files()
    print(*(f"export {name}={shlex.quote(value)}" for name, value in variables.items()), sep="\n", flush=True)
    await stop.wait()
    return 0


async def _run(command: Sequence[str], variables: dict[str, str]) -> int:
    """The program decides when to end, so that it can still reach its containers as it clears up."""

    def pass_on(ending: signal.Signals) -> None:
        # A terminal has sent its Ctrl-C to the program too.
        if ending != signal.SIGINT or not _is_in_foreground():
            with contextlib.suppress(ProcessLookupError):
                child.send_signal(ending)

    env = {name: value for name, value in os.environ.items() if name not in clients.UNSET} | variables
    try:
        child = await asyncio.create_subprocess_exec(*command, env=env, close_fds=False)
    except OSError as error:
        raise InvalidArgument(f"cannot run {command[0]}: {error.strerror}") from None
    for ending in _ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(ending, pass_on, ending)
    _allow_many_files()
    code = await child.wait()
    return 128 - code if code < 0 else code


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _allow_many_files() -> None:
    """Each exec takes two."""
    least, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(least, min(most, _MOST_FILES)), most))
