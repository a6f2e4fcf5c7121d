"""Running a first command before any user does, so that a template's clones find the way prepared."""

import asyncio
import contextlib
import json
import struct

import structlog

from aenv_core.errors import AenvError
from aenv_core.guest import ENVD_PORT
from aenv_nodelet.guests.guest import Guest

log = structlog.get_logger()

COMMAND_SECONDS = 10
MAX_REPLY_BYTES = 1 << 16
# It only brings the shell into the guest's page cache: what a profile does must not become the template's.
WITHOUT_EFFECTS = ["--noprofile", "--norc", "-c", "true"]
AS_THE_SDK_DOES = ["-l", "-c", "true"]


async def rehearse(guest: Guest, token: str, shell_arguments: list[str]) -> None:
    """It only saves time, so whether the command works, as in an image without bash, does not matter."""
    message = json.dumps({"process": {"cmd": "/bin/bash", "args": shell_arguments}}).encode()
    body = struct.pack("!BI", 0, len(message)) + message
    head = (
        f"POST /process.Process/Start HTTP/1.1\r\nHost: envd\r\nX-Access-Token: {token}\r\n"
        f"Content-Type: application/connect+json\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    loop = asyncio.get_running_loop()
    try:
        async with guest.deadline(COMMAND_SECONDS, "the command did not end"):
            with contextlib.closing(await guest.connect(ENVD_PORT)) as connection:
                await loop.sock_sendall(connection, head.encode() + body)
                received = 0
                while received < MAX_REPLY_BYTES and (data := await loop.sock_recv(connection, 4096)):
                    received += len(data)
    except (AenvError, OSError) as error:
        log.warning("cannot rehearse a template's first command", error=str(error))
