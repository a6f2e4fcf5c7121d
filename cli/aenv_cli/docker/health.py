"""A container's health check, on Docker's schedule."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from aenv_cli.docker import settings
from aenv_cli.docker.errors import Refused
from aenv_cli.docker.models import Config
from aenv_cli.docker.process import Process, explain
from aenv_cli.docker.sandbox import Sandbox
from aenv_core.errors import AenvError

# Docker's defaults.
_INTERVAL = _TIMEOUT = 30
_START_INTERVAL = 5
_RETRIES = 3
_KEPT_PROBES = 5
_KEPT_BYTES = 4096


class Probe(NamedTuple):
    started: int
    ended: int
    exit_code: int
    output: str


@dataclass
class Health:
    status: str = "starting"
    failing_streak: int = 0
    log: deque[Probe] = field(default_factory=lambda: deque(maxlen=_KEPT_PROBES))


def command(config: Config) -> list[str]:
    match config.healthcheck.test if config.healthcheck else []:
        case ["CMD", *argv]:
            return argv
        case ["CMD-SHELL", *script]:
            return [*(config.shell or ["/bin/sh", "-c"]), *script]
    return []


async def keep_checking(
    health: Health, sandbox: Sandbox, config: Config, started: int, on_change: Callable[[], None]
) -> None:
    check = config.healthcheck
    assert check
    while True:
        is_starting = health.status == "starting" and time.time_ns() - started < check.start_period
        usual = _START_INTERVAL if is_starting else _INTERVAL
        await asyncio.sleep((check.start_interval if is_starting else check.interval) / 1e9 or usual)
        try:
            probe = await _probe(sandbox, config, check.timeout / 1e9 or _TIMEOUT)
        except AenvError:  # which says nothing of the container
            continue
        health.log.append(probe)
        before = health.status
        if not probe.exit_code:
            health.status, health.failing_streak = "healthy", 0
        elif before != "starting" or probe.started - started >= check.start_period:
            health.failing_streak += 1
            health.status = "unhealthy" if health.failing_streak >= (check.retries or _RETRIES) else before
        if health.status != before:
            on_change()


async def _probe(sandbox: Sandbox, config: Config, seconds: float) -> Probe:
    argv, said = command(config), b""
    order = {"process": settings.process(config, argv, (), "", False), "stdin": False, "besideMain": True}
    async with contextlib.aclosing(Process(sandbox, order, config.user, revives=False)) as process:
        try:
            await process.start()
        except Refused as refusal:
            if refusal.code == "failed_precondition":
                raise
            cause = explain(refusal, argv[0], config.user, config.working_dir)
            return Probe(time.time_ns(), time.time_ns(), -1, f"OCI runtime exec failed: exec failed: {cause}")
        started = time.time_ns()
        try:
            async with asyncio.timeout(seconds):
                async for _, data in process.output():
                    said = (said + data)[:_KEPT_BYTES]
        except TimeoutError:
            await process.kill()
            await sandbox.check()
            return Probe(started, time.time_ns(), -1, f"Health check exceeded timeout ({seconds:g}s)")
    return Probe(started, time.time_ns(), process.exit_code, said.decode(errors="replace"))
