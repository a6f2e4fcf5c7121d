"""Ids and tokens. None of them can be guessed."""

import base64
import hashlib
import secrets


def new_id() -> str:
    """20 characters of [a-z2-7], which fit a host name's label beside a port number."""
    return base64.b32encode(secrets.token_bytes(15)).decode().lower()[:20]


def new_token() -> str:
    return secrets.token_hex(24)


def same_token(given: str, expected: str) -> bool:
    """Compares in constant time, whatever characters the caller sent."""
    return secrets.compare_digest(given.encode(errors="replace"), expected.encode())


def platform_mark(traffic_token: str) -> str:
    """Ends a refusal that the platform gives in a guest's place. No guest has the token to forge it."""
    return f"[platform {hashlib.sha256(traffic_token.encode()).hexdigest()[:12]}]"
