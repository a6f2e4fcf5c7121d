"""How each service's process starts and stops."""

import asyncio
import contextlib
import gc
import signal
import sys
from collections.abc import Awaitable, Callable

import structlog
import uvloop

from aenv_core import logs, metrics, rpc
from aenv_core.config import Settings, load_settings
from aenv_core.errors import AenvError


def run_service(name: str, main: Callable[[Settings, asyncio.Event], Awaitable[None]]) -> None:
    """Runs `main`, which should return soon after its event is set by SIGTERM or SIGINT."""

    async def run(settings: Settings) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        listen = settings.metrics_listen
        async with metrics.serve(listen, stop) if listen else contextlib.nullcontext():
            await main(settings, stop)

    try:
        settings = load_settings()
        logs.configure(name, settings.log_level)
        rpc.secure(settings.tls)
        rpc.scale_deadlines(settings.deadline_scale)
        # A full collection would otherwise walk every imported module, in the middle of some request.
        gc.freeze()
        uvloop.run(run(settings))
    except AenvError as error:
        structlog.get_logger().error(str(error))
        sys.exit(1)
