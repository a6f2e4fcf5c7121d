"""Ids and tokens. None of them can be guessed."""

import base64
import secrets


def new_id() -> str:
    """20 characters of [a-z2-7], which fit a host name's label beside a port number."""
    return base64.b32encode(secrets.token_bytes(15)).decode().lower()[:20]


def new_token() -> str:
    return secrets.token_hex(24)


def same_token(given: str, expected: str) -> bool:
    """Compares in constant time, whatever characters the caller sent."""
    return secrets.compare_digest(given.encode(errors="replace"), expected.encode())
