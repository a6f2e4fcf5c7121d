"""Who this sandbox is, as the last /init said, and who may use it."""

import binascii
import hashlib
import time
from hmac import compare_digest

from aenv_envd.errors import UNAUTHENTICATED, Refusal
from aenv_envd.system import accounts
from aenv_envd.system.accounts import User
from aenv_envd.web.connection import Request


class Sandbox:
    def __init__(self) -> None:
        # None until the first /init; empty if no token is needed.
        self.token: str | None = None
        self.env: dict[str, str] = {}
        self.default_user = "root"
        self.workdir = ""

    def user(self, name: str) -> User:
        # Older SDKs name E2B's own user in every call, whatever the image.
        if name == accounts.E2B_USER:
            accounts.ensure(name)
        return accounts.find(name or self.default_user)

    def caller(self, request: Request) -> User:
        """The user that an RPC names, as `Basic base64(user:)`. The name may itself be `uid:gid`."""
        scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            return self.user("")
        try:
            text = binascii.a2b_base64(encoded).decode()
        except ValueError:
            raise Refusal(UNAUTHENTICATED, "the Authorization header is not base64 of a user name") from None
        return self.user(text.rpartition(":")[0] if ":" in text else text)

    def check_token(self, request: Request) -> None:
        if self.token is None:
            raise Refusal(UNAUTHENTICATED, "the sandbox has not been initialised yet")
        if self.token and not _same(request.headers.get("x-access-token", ""), self.token):
            raise Refusal(UNAUTHENTICATED, "the X-Access-Token header is missing or wrong")

    def check_token_or_signature(self, request: Request, operation: str) -> None:
        query = request.query
        if not self.token or "x-access-token" in request.headers or "signature" not in query:
            self.check_token(request)
            return
        parts = [query.get("path", ""), operation, query.get("username", ""), self.token]
        if expiration := query.get("signature_expiration"):
            parts.append(expiration)
        digest = hashlib.sha256(":".join(parts).encode(errors="surrogateescape")).digest()
        expected = "v1_" + binascii.b2a_base64(digest).decode().rstrip("=\n")
        # A client that does not escape `+` has had it read as a space.
        if not _same(query["signature"].replace(" ", "+"), expected):
            raise Refusal(UNAUTHENTICATED, "invalid signature")
        try:
            if expiration and int(expiration) < time.time():
                raise Refusal(UNAUTHENTICATED, "signature is already expired")
        except ValueError:
            raise Refusal(UNAUTHENTICATED, "signature_expiration is not a whole number") from None


def _same(given: str, expected: str) -> bool:
    return compare_digest(given.encode(errors="surrogateescape"), expected.encode())
