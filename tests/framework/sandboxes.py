"""Using a sandbox through the E2B SDK, with deadlines that suit the host."""

import httpx
from e2b import Sandbox

from tests.framework.waiting import SCALE

PATIENCE = 60 * SCALE


def create(template="base", **options):
    return Sandbox.create(template, **{"timeout": 3600, "request_timeout": PATIENCE, **options})


def resume(sandbox, **options):
    return Sandbox.connect(sandbox.sandbox_id, **{"timeout": 3600, "request_timeout": PATIENCE, **options})


def make_durable(sandbox):
    """The reply to a durable pause, after which a resume has to restore the sandbox."""
    config = sandbox.connection_config
    url, key = f"{config.api_url}/sandboxes/{sandbox.sandbox_id}/pause", {"X-API-Key": config.api_key}
    return httpx.post(url, json={"durable": True}, headers=key, timeout=2 * PATIENCE)


def store(sandbox):
    """Takes it through every step of a long pause at once: frozen, captured, stored, and with no guest."""
    sandbox.pause(request_timeout=PATIENCE)
    reply = make_durable(sandbox)
    assert reply.is_success, reply.text


def fork(sandbox, count):
    children = sandbox.fork(count=count, timeout=3600)
    for child in children:
        if isinstance(child, Exception):
            raise child
    return children


def sh(sandbox, command, **options):
    """What the command printed, less the last newline. Raises if it fails."""
    return sandbox.commands.run(command, **{"timeout": PATIENCE, **options}).stdout.removesuffix("\n")
