"""Running a template's start command in a guest that has just booted, and waiting until it is ready."""

import asyncio
import contextlib
import dataclasses
import re
import shlex
import time
from collections.abc import Callable

from aenv_core.errors import AenvError, TimedOut, first_error
from aenv_core.guest import START_TAG
from aenv_nodelet.envd import commands
from aenv_nodelet.envd.transcript import Transcript
from aenv_nodelet.guests.guest import START_SECONDS, Guest

READY_SECONDS = 300
# The SDK's ready checks, by the program that each needs. The groups are its stand-in's arguments.
_SDK_CHECKS = {
    "ss": re.compile(r'\[ -n "\$\(ss -Htuln sport = :(\d+)\)" \]|ss -tuln \| grep :(\d+)'),
    "curl": re.compile(r'curl -s -o /dev/null -w "%\{http_code\}" (\S+) \| grep -q "(\d+)"'),
    "pgrep": re.compile(r"pgrep (\S+|'[^']*') > /dev/null"),
}


async def start_up(guest: Guest, token: str, say: Callable[[str], object] = lambda _: None) -> None:
    """Leaves the start command running. It may also end, unless it fails before the guest is ready."""
    if not guest.record.below.recipe.HasField("startup"):
        return
    startup = guest.record.below.recipe.startup
    started, checked = Transcript(say), Transcript(lambda _: None)
    running = asyncio.Event()

    async def start() -> None:
        command = commands.in_login_shell(startup.command, startup.user, startup.workdir, START_TAG)
        command = dataclasses.replace(command, argv=list(startup.argv) or command.argv)
        try:
            failure = await commands.run(guest, token, command, started.write, running.set)
        finally:
            running.set()
        if failure:
            raise AenvError(started.explain(f"the start command failed: {failure}"))

    async def check() -> None:
        command = commands.in_login_shell(
            _for_any_image(startup.ready_command), startup.user, startup.workdir
        )
        await running.wait()
        began = time.monotonic()
        while await commands.run(guest, token, command, checked.write):
            await asyncio.sleep(min(0.05 + (time.monotonic() - began) / 10, 2))

    async def both() -> None:
        with first_error():
            async with asyncio.TaskGroup() as group:
                starting = group.create_task(start())
                await group.create_task(check())
                starting.cancel()

    try:
        async with guest.deadline(READY_SECONDS, "the ready command did not succeed"):
            await guest.unless_it_ends(both())
    except TimedOut as error:
        raise AenvError(checked.explain(str(error))) from None
    finally:
        started.finish()


async def run_command(guest: Guest, token: str) -> None:
    """Starts a Dockerfile's entry point and command in one sandbox. How they end matters to nobody."""
    if (recipe := guest.record.below.recipe).runs_command:
        command = commands.Command([*recipe.config.entrypoint, *recipe.config.cmd], tag=START_TAG)
        async with (
            guest.deadline(START_SECONDS, "the template's command did not start"),
            contextlib.aclosing(commands.follow(guest, token, command)) as events,
        ):
            await anext(events)


def _for_any_image(script: str) -> str:
    """E2B installs the programs that its SDK's checks use in every template. We change no image that much."""
    for program, pattern in _SDK_CHECKS.items():
        if match := pattern.fullmatch(script):
            variables = " ".join(f"{name}={value}" for name, value in commands.TOOLS_ENV.items())
            stand_in = shlex.join([*commands.TOOLS_PYTHON, "aenv_envd.building.ready", program])
            arguments = " ".join(filter(None, match.groups()))
            otherwise = f"{variables} {stand_in} {arguments}"
            return f"if command -v {program} >/dev/null; then {script}; else {otherwise}; fi"
    return script
