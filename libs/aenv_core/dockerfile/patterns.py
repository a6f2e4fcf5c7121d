"""Docker's patterns for files, as regular expressions that the command and the guest both apply."""

import posixpath
import re
from collections.abc import Iterable

from aenv_core.errors import InvalidArgument

# An expression for a whole relative path, and whether a path that it matches is left out.
Rule = tuple[str, bool]

_TOKEN = re.compile(r"\*\*/?|\[\^?(?:\\.|[^\]\\])++\]|\\.|.", re.DOTALL)


def has_wildcard(path: str) -> bool:
    return any(token[0] in "*?[" for token in _TOKEN.findall(path))


def expression(pattern: str) -> str:
    """`**` spans folders."""
    tokens = _TOKEN.findall(pattern)
    pieces = [_translate(token) for token in tokens]
    if tokens and tokens[-1].startswith("**"):
        pieces[-1] = ".*"
    elif tokens[:1] == ["**"] and not has_wildcard(pattern[2:]):
        pieces[0] = ".*"
    try:
        return re.compile(f"(?s:{''.join(pieces)})").pattern
    except re.error:
        raise InvalidArgument(f"the pattern {pattern[:200]!r} is malformed") from None


def _translate(token: str) -> str:
    if token.startswith("**"):
        return "(?:.*/)?"
    if token.startswith("[") and token != "[":
        return "[" + re.sub(r"\\?([^-^])", lambda match: re.escape(match[1]), token[1:-1]) + "]"
    return {"*": "[^/]*", "?": "[^/]", "[": "["}.get(token) or re.escape(token[-1])


def rules(patterns: Iterable[str]) -> list[Rule]:
    """Of `.dockerignore` or `--exclude`. The last rule that matches a path, or a folder above it, decides."""
    found = []
    for pattern in filter(None, map(str.strip, patterns)):
        if not (path := pattern.removeprefix("!").strip()):
            raise InvalidArgument("the pattern ! names nothing")
        found.append((expression(posixpath.normpath(path).lstrip("/")) + "(?s:/.*)?", pattern[0] != "!"))
    return found


def is_left_out(path: str, among: list[Rule]) -> bool:
    return next((out for rule, out in reversed(among) if re.fullmatch(rule, path)), False)
