"""Running a first command before any user does, so that a template's clones find the way prepared."""

import structlog

from aenv_core.errors import AenvError
from aenv_nodelet.guests import commands
from aenv_nodelet.guests.guest import Guest

log = structlog.get_logger()

COMMAND_SECONDS = 10
# It only brings the shell into the guest's page cache: what a profile does must not become the template's.
WITHOUT_EFFECTS = ["--noprofile", "--norc", "-c", "true"]
AS_THE_SDK_DOES = ["-l", "-c", "true"]


async def rehearse(guest: Guest, token: str, shell_arguments: list[str]) -> None:
    """It only saves time, so whether the command works, as in an image without bash, does not matter."""
    try:
        async with guest.deadline(COMMAND_SECONDS, "the command did not end"):
            await commands.run(guest, token, commands.Command(["/bin/bash", *shell_arguments]))
    except AenvError as error:
        log.warning("cannot rehearse a template's first command", error=str(error))
