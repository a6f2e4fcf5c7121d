"""What `docker compose up --wait` does in a container: runs its entry point, and waits for its health check.

Nobody can tell what an entry point draws at random, so it runs anew in each copy of the template.
"""

import asyncio
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

from harbor.environments.base import HealthcheckError

from aenv.trial import Command, NotStarted, Runner, Running
from aenv_core.errors import AenvError, first_error
from aenv_core.guest import START_TAG

# What Harbor's Compose file puts in place of the image's CMD.
_KEEP_ALIVE = ["sh", "-c", "sleep infinity"]
# Docker takes this long to reach an agent's first command, and tasks count on it for their daemons to start.
HEAD_START_SECONDS = 2
SETTLE_SECONDS = 5
# While a process wants the CPU, which it may have to share with many other attempts.
BUSY_SECONDS = 15
_POLL_SECONDS = 0.1
# Prints which kinds of process there are, less envd, the kernel's threads, zombies and this script. It
# looks twice, since an entry point may fork and hand over after the first list of processes was made.
_SURVEY = r"""
for look in 1 2; do for process in /proc/[0-9]*; do
  read -r stat <$process/stat || continue
  set -- ${stat##*) }
  case $process:$1:$4 in /proc/1:* | *:Z:* | *:0 | *:$$) continue;; esac
  case $(tr '\0' ' ' <$process/cmdline) in
    "sleep infinity " | "sh -c sleep infinity ") echo keep-alive;;
    *) grep -q ') [RD] ' $process/task/*/stat && echo busy || echo idle;;
  esac
done; done 2>/dev/null | sort -u
"""
# What envd gives every command, and Docker none.
_ADDED = ("USER", "LOGNAME", "E2B_SANDBOX", "E2B_SANDBOX_ID", "E2B_TEMPLATE_ID")
_QUOTED_BYTES = 2000


def command_in(config: Mapping[str, Any], argv: Sequence[str], env: Mapping[str, str]) -> Command:
    """With the variables that a container of this image has."""
    host_name = {} if "HOSTNAME" in config["env"] else {"HOSTNAME": "sandbox"}
    return Command(argv, env={**host_name, **env}, unset=[it for it in _ADDED if it not in config["env"]])


async def start_up(sandbox: Runner, config: Mapping[str, Any], env: Mapping[str, str]) -> None:
    if config["volumes"]:
        await _run(sandbox, Command.of_tools('mkdir -p -- "$@"', *config["volumes"]))
    if not config["entrypoint"]:
        await _await_health(sandbox, config, env)
        return
    command = command_in(config, [*config["entrypoint"], *_KEEP_ALIVE], env)
    async with sandbox.start(dataclasses.replace(command, tag=START_TAG)) as process:
        with first_error():
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(_fail_at_end(process))
                await settle(sandbox, _KEEP_ALIVE)
                await _await_health(sandbox, config, env)
                watching.cancel()


async def settle(sandbox: Runner, command: Sequence[str]) -> None:
    """Until the entry point has handed over to the command, and any daemon has come to rest."""
    # Only Harbor's own command can be told from a daemon.
    assumed = set() if command == _KEEP_ALIVE else {"keep-alive"}
    began = time.monotonic()
    deadline, kinds, seen_at, rested = began + SETTLE_SECONDS, set[str](), began, 0.0
    while (asked_at := time.monotonic()) < deadline:
        exit_code, said = await _run(sandbox, Command.of_tools(_SURVEY), BUSY_SECONDS)
        before, kinds, now = kinds, set(said.split()) | assumed, time.monotonic()
        if kinds == {"keep-alive"}:
            return
        # Only time at rest counts towards the head start, as a crowded node stretches all the other.
        if before == kinds == {"keep-alive", "idle"}:
            if rested + asked_at - seen_at > HEAD_START_SECONDS:
                return
            rested += now - seen_at
        elif kinds != before or "busy" in kinds or exit_code is None:
            deadline = min(now + SETTLE_SECONDS, began + BUSY_SECONDS)
        seen_at = now
        await asyncio.sleep(_POLL_SECONDS)


async def _fail_at_end(process: Running) -> None:
    """A container stops with its entry point."""
    said = await _last_words(process)
    raise AenvError(f"the image's entry point ended with exit code {process.exit_code}: {said}")


async def _await_health(sandbox: Runner, config: Mapping[str, Any], env: Mapping[str, str]) -> None:
    """Gives up when Docker would, but asks more often: Docker's first check is a whole interval away."""
    check = config.get("healthcheck") or {"test": []}
    match check["test"]:
        case ["CMD", *argv]:
            command = command_in(config, argv, env)
        case ["CMD-SHELL", *script]:
            command = command_in(config, [*(config["shell"] or ["/bin/sh", "-c"]), *script], env)
        case _:
            return
    interval, timeout = check["intervalNs"] / 1e9 or 30, check["timeoutNs"] / 1e9 or 30
    began, failures = time.monotonic(), 0
    due = began + check["startPeriodNs"] / 1e9 + interval
    while True:
        asked_at = time.monotonic()
        exit_code, said = await _run(sandbox, command, timeout)
        if exit_code == 0:
            return
        if asked_at >= due:
            failures, due = failures + 1, time.monotonic() + interval
        if failures >= (check["retries"] or 3):
            await sandbox.check()
            raise HealthcheckError(f"the image's HEALTHCHECK failed {failures} times: {said}")
        await asyncio.sleep(min(0.05 + (time.monotonic() - began) / 10, interval, 2))


async def _run(sandbox: Runner, command: Command, seconds: float | None = None) -> tuple[int | None, str]:
    try:
        async with sandbox.start(command) as process:
            try:
                async with asyncio.timeout(seconds):
                    said = await _last_words(process)
            except TimeoutError:
                await process.kill()
                return None, f"it took over {seconds:g} s"
            return process.exit_code, said
    except NotStarted as error:
        return None, str(error)


async def _last_words(process: Running) -> str:
    said = b""
    async for _, data in process.output():
        said = (said + data)[-_QUOTED_BYTES:]
    return said.decode(errors="replace").strip()
