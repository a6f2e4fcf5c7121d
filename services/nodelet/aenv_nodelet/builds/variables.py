"""Expanding variables in a step's text, as Docker does. No shell is involved, so no command can run."""

import fnmatch
import re
from collections.abc import Mapping

from aenv_core.errors import InvalidArgument

# Linux allows 128 KiB for a variable with its name.
MAX_CHARACTERS = 127 << 10
_MAX_DEPTH = 16
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(rf"\\\$|\$({_NAME})|\$\{{({_NAME})(:?[-+?]|##?|%%?|(?=\}}))|\$\{{|\}}")


def expand(text: str, variables: Mapping[str, str]) -> str:
    r"""Takes $NAME and ${NAME}, also with :-, -, :+, +, :?, ?, #, ##, % and %%. `\$` is a dollar sign."""
    # What has been made of the text, and of the word in each "${" that is open around the present place.
    made = [""]
    opened: list[tuple[str, str]] = []
    position = 0
    for token in _TOKEN.finditer(text):
        made[-1] += text[position : token.start()]
        position = token.end()
        if token[1]:
            made[-1] += variables.get(token[1], "")
        elif token[2] and len(opened) < _MAX_DEPTH:
            opened.append((token[2], token[3]))
            made.append("")
        elif token[0] == "}" and opened:
            (name, operator), word = opened.pop(), made.pop()
            made[-1] += _apply(name, variables.get(name), operator, word)
        elif token[0] in ("}", r"\$"):
            made[-1] += token[0][-1]
        else:
            raise InvalidArgument(
                f"cannot expand {text[token.start() :][:40]!r}: write \\$ for a dollar sign"
            )
        if len(made[-1]) > MAX_CHARACTERS:
            raise InvalidArgument(f"{text[:40]!r} expands to more than {MAX_CHARACTERS >> 10} KiB")
    if opened:
        raise InvalidArgument(f"cannot expand {text[:40]!r}: a closing brace is missing")
    return made[0] + text[position:]


def _apply(name: str, value: str | None, operator: str, word: str) -> str:
    missing = value is None or (not value and operator.startswith(":"))
    value = value or ""
    match operator.removeprefix(":"):
        case "-":
            return word if missing else value
        case "+":
            return "" if missing else word
        case "?" if missing:
            raise InvalidArgument(f"the variable {name} is not set{word and ': '}{word[:200]}")
        case "#" | "##" | "%" | "%%":
            return _trim(value, operator, word)
    return value


def _trim(value: str, operator: str, pattern: str) -> str:
    if len(value) + len(pattern) > 4096:
        raise InvalidArgument(f"cannot apply {operator} to a value and pattern of over 4 KiB")
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        cut = length if operator[0] == "#" else len(value) - length
        removed, kept = (value[:cut], value[cut:]) if operator[0] == "#" else (value[cut:], value[:cut])
        if fnmatch.fnmatchcase(removed, pattern):
            return kept
    return value
