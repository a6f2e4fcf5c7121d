"""Who may reach a sandbox's ports, and which credentials stop at the gateway. No I/O.

envd checks its token too, but it runs in the guest, where anything may have replaced it.
"""

import base64
import hashlib
import posixpath
import re
import time
from dataclasses import dataclass
from secrets import compare_digest
from urllib.parse import parse_qsl, unquote

from aenv_core.guest import CONTROL_PORT, ENVD_PORT, INTERPRETER_PORT
from aenv_gateway.errors import HttpError
from aenv_gateway.proxy.directory import Route
from aenv_gateway.proxy.target import Target

ACCESS_HEADER = b"x-access-token"
TRAFFIC_HEADER = b"e2b-traffic-access-token"
FILES_PATH = b"/files"
_NO_ACCESS = "the sandbox's access token (X-Access-Token) is missing or wrong"
_OPERATIONS = {"GET": b"read", "HEAD": b"read", "POST": b"write"}
# The code interpreter's SDKs send the access token only with code, and the traffic token to these paths.
_CONTEXT_PATH = re.compile(rb"/contexts(/[\w-]+(/restart)?)?")


@dataclass(frozen=True, slots=True)
class Signature:
    """A signed /files URL: the hash of `path:operation:user:token`, and `:expiration` if there is one."""

    given: bytes
    # Hashed once, so that a long path does not make each token dearer to try.
    before_token: "hashlib._Hash"
    after_token: bytes

    @classmethod
    def parse(cls, method: str, query: bytes) -> "Signature | None":
        # Latin-1 keeps each byte as it was sent.
        pairs = parse_qsl(query.decode("latin-1"), encoding="latin-1")
        fields = {name: value.encode("latin-1") for name, value in pairs}
        if "signature" not in fields or method not in _OPERATIONS:
            return None
        if len(fields) != len(pairs):  # or envd might act on another path than the one that was checked
            raise HttpError(400, "a signed URL must not repeat a parameter")
        expiration = fields.get("signature_expiration")
        if expiration is not None:
            if not (expiration.removeprefix(b"-").isdigit() and len(expiration) <= 20):
                raise HttpError(400, "signature_expiration must be a Unix time in seconds")
            if int(expiration) < int(time.time()):
                raise HttpError(401, "signature is already expired")
        prefix = b"%s:%s:%s:" % (fields.get("path", b""), _OPERATIONS[method], fields.get("username", b""))
        return cls(
            given=fields["signature"].replace(b" ", b"+"),
            before_token=hashlib.sha256(prefix),
            after_token=b"" if expiration is None else b":" + expiration,
        )

    def signed_with(self, token: bytes) -> bool:
        digest = self.before_token.copy()
        digest.update(token + self.after_token)
        return compare_digest(self.given, b"v1_" + base64.b64encode(digest.digest()).rstrip(b"="))


def is_anonymous_probe(route: Route, target: Target, method: str, headers: dict[bytes, bytes]) -> bool:
    """envd's /health without the token. The gateway answers it, as a request to the guest would wake it."""
    asks = (target.port, target.path) == (ENVD_PORT, b"/health") and method in ("GET", "HEAD")
    return asks and not _may_run_code(route, headers)


def check(route: Route, target: Target, method: str, query: bytes, headers: dict[bytes, bytes]) -> None:
    """Raises unless the request may reach the guest, and so wake or resume the sandbox."""
    if target.port == CONTROL_PORT:
        raise HttpError(403, f"port {CONTROL_PORT} of a sandbox is for its node alone")
    if target.port == INTERPRETER_PORT and route.access_token:
        if _may_run_code(route, headers):
            return
        if _CONTEXT_PATH.fullmatch(target.path) and _has_traffic_token(route, headers):
            return
        raise HttpError(401, _NO_ACCESS)
    if target.port != ENVD_PORT:
        if route.private and not _has_traffic_token(route, headers):
            raise HttpError(403, "the sandbox is private, and E2B-Traffic-Access-Token is missing or wrong")
        return
    if posixpath.normpath(unquote(target.path.decode("latin-1"))).strip("/") == "init":
        raise HttpError(403, "/init of a sandbox is for its node alone")
    if _may_run_code(route, headers):
        return
    if target.path == FILES_PATH and (signature := Signature.parse(method, query)):
        if signature.signed_with(route.access_token):
            return
        raise HttpError(401, "invalid signature")
    raise HttpError(401, _NO_ACCESS)


def _may_run_code(route: Route, headers: dict[bytes, bytes]) -> bool:
    return not route.access_token or compare_digest(headers.get(ACCESS_HEADER, b""), route.access_token)


def _has_traffic_token(route: Route, headers: dict[bytes, bytes]) -> bool:
    return compare_digest(headers.get(TRAFFIC_HEADER, b""), route.traffic_token)


def is_our_credential(name: bytes, value: bytes, api_key: bytes, route: Route, port: int) -> bool:
    """An application may use the same headers for secrets of its own, and those pass."""
    if name == ACCESS_HEADER:
        return port != ENVD_PORT and compare_digest(value, route.access_token)
    if name in (b"x-api-key", b"authorization"):
        return compare_digest(value.rpartition(b" ")[2], api_key)
    return name == TRAFFIC_HEADER
