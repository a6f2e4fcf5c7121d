"""A nodelet that boots a guest, and is killed once CRIU has left the stage named on its command line."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from aenv_core.config import load_settings
from aenv_nodelet.runtimes.container.criu import Criu
from tests.container.node import Node


async def main(home, tools, fatal_stage):
    settings = load_settings().model_copy(update={"home": Path(home)})
    async with Node.running(settings, Path(tools)) as node:
        guest = await node.boot()
        await guest.py(Path(__file__).with_name("stateful.py").read_text())
        await guest.value("check('boot')")
        run_until = Criu.run_until

        async def die_during(criu, stage):
            if stage == fatal_stage:
                asyncio.get_running_loop().call_soon(os.kill, os.getpid(), signal.SIGKILL)
            await run_until(criu, stage)

        Criu.run_until = die_during
        await guest.freeze()
        os.kill(os.getpid(), signal.SIGKILL)


asyncio.run(main(*sys.argv[1:]))
