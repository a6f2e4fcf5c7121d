"""Puts envd together and runs it."""

import asyncio
import gc
from typing import Any

from aenv_envd import guest, journal
from aenv_envd.api import Api
from aenv_envd.commands.main import Main
from aenv_envd.commands.service import ProcessService
from aenv_envd.commands.spawn import Spawner
from aenv_envd.commands.table import CommandTable
from aenv_envd.control import Control
from aenv_envd.sandbox import Sandbox
from aenv_envd.system import first_process
from aenv_envd.system.usage import Usage
from aenv_envd.web.connection import Connection
from aenv_envd.web.server import Server


def _log_and_carry_on(_loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    journal.log_bug(context.get("exception") or RuntimeError(context["message"]))


async def _serve() -> None:
    asyncio.get_running_loop().set_exception_handler(_log_and_carry_on)
    sandbox, usage = Sandbox(), Usage()
    commands = CommandTable(usage)
    main_process = Main(commands)
    first_process.reap_children(main_process.on_exit)

    def drop_all_but(connection: Connection) -> None:
        for server in servers:
            server.drop_connections(but=connection)

    def is_at_work(asking: Connection) -> bool:
        tags = {command.tag for command in commands.running.values()} - {guest.START_TAG, guest.MAIN_TAG}
        return bool(tags) or any(it.is_serving(but=asking) for it in servers)

    api = Api(sandbox, ProcessService(sandbox, commands, Spawner(), main_process), main_process, usage)
    control = Control(sandbox, usage, commands, main_process, drop_all_but, is_at_work)
    servers = (
        Server(guest.ENVD_PORT, api.handle),
        Server(guest.CONTROL_PORT, control.handle, only_from=guest.ROUTER_ADDRESS),
    )
    # The collector writes to all that it visits, and a page written to is no longer shared among clones.
    gc.collect()
    gc.freeze()
    await asyncio.Future()


def main() -> None:
    first_process.take_office()
    asyncio.run(_serve())
