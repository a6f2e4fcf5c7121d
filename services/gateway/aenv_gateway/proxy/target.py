"""Which sandbox and port a request is for, if any. No I/O."""

import re
from typing import NamedTuple

from aenv_core.guest import ENVD_PORT
from aenv_gateway.errors import HttpError

# E2B's `clientID`, which means nothing here. Early 1.x SDKs append it to a sandbox's id.
CLIENT_ID = "aenv"
ID_HEADERS = (b"e2b-sandbox-id", b"x-agentenv-sandbox-id")
PORT_HEADERS = (b"e2b-sandbox-port", b"x-agentenv-target-port")
_PREFIX = b"/proxy"
_HOST_LABEL = re.compile(rb"([0-9]+)-([a-z0-9-]+)")


class Target(NamedTuple):
    sandbox_id: str
    port: int
    # As the guest sees it, still percent-encoded and without the query.
    path: bytes
    # It was asked for under a host name of its own, and not under the gateway's, which the dashboard has.
    own_origin: bool = False


def plain_id(sandbox_id: str) -> str:
    return sandbox_id.removesuffix(f"-{CLIENT_ID}")


def find_target(path: bytes, headers: dict[bytes, bytes], domain: bytes) -> Target | None:
    """By host name, or else by headers. `domain` has no port."""
    label, _, parent = headers.get(b"host", b"").lower().partition(b":")[0].partition(b".")
    if parent.removesuffix(b".") == domain and (match := _HOST_LABEL.fullmatch(label)):
        return _target(match[2], match[1], path)._replace(own_origin=True)

    sandbox_id = headers.get(ID_HEADERS[0]) or headers.get(ID_HEADERS[1])
    prefixed = path == _PREFIX or path.startswith(_PREFIX + b"/")
    if not sandbox_id and not prefixed:
        return None
    port = headers.get(PORT_HEADERS[0]) or headers.get(PORT_HEADERS[1])
    if not sandbox_id or not port:
        raise HttpError(400, "a request for a sandbox needs the headers E2b-Sandbox-Id and E2b-Sandbox-Port")
    # Older Python SDKs send envd's routing headers with their API call to connect. envd has no such path.
    if path.startswith(b"/sandboxes/") and port == b"%d" % ENVD_PORT:
        return None
    return _target(sandbox_id, port, path.removeprefix(_PREFIX) or b"/" if prefixed else path)


def _target(sandbox_id: bytes, port: bytes, path: bytes) -> Target:
    if not (port.isdigit() and len(port) <= 5 and 0 < int(port) <= 65535):
        raise HttpError(400, "a sandbox's port must be a number from 1 to 65535")
    return Target(plain_id(sandbox_id[:128].decode("latin-1")), int(port), path)
