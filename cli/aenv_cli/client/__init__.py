"""Talking to a cluster through its gateway. Nothing here needs Linux or root."""

from collections.abc import Mapping
from urllib.parse import quote, urlencode

from aenv_core.errors import InvalidArgument


def route(pattern: str, *names: str) -> str:
    """Puts each name in place of a `{}`, as one segment whatever it holds."""
    if not all(name.strip(".") for name in names):
        raise InvalidArgument("an id or a name is empty: see `aenv list`")
    return pattern.format(*(quote(name, safe="", errors="replace") for name in names))


def metadata_filter(pairs: Mapping[str, str]) -> str:
    """The value of the query `metadata`, encoded twice as the SDKs do it."""
    return urlencode({quote(key, errors="replace"): quote(it, errors="replace") for key, it in pairs.items()})
