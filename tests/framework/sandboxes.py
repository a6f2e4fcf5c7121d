"""Using a sandbox through the E2B SDK, with deadlines that suit the host."""

from e2b import Sandbox

from tests.framework.waiting import SCALE

PATIENCE = 60 * SCALE


def create(template="base", **options):
    return Sandbox.create(template, **{"timeout": 3600, "request_timeout": PATIENCE, **options})


def resume(sandbox, **options):
    return Sandbox.connect(sandbox.sandbox_id, **{"timeout": 3600, "request_timeout": PATIENCE, **options})


def fork(sandbox, count):
    children = sandbox.fork(count=count, timeout=3600)
    for child in children:
        if isinstance(child, Exception):
            raise child
    return children


def sh(sandbox, command, **options):
    """What the command printed, less the last newline. Raises if it fails."""
    return sandbox.commands.run(command, **{"timeout": PATIENCE, **options}).stdout.removesuffix("\n")
