"""A Dockerfile's words: their quotes, escapes and variables. No shell is involved, so no command can run."""

import re
from collections.abc import Mapping

from aenv_core.errors import InvalidArgument

MAX_CHARACTERS = 1 << 20
# For a pattern together with the value that it is applied to.
MAX_PATTERN_CHARACTERS = 8192
_MAX_DEPTH = 16
_NAME = re.compile(r"\d+|[-@*#?$!]|\w*")
_OPERATOR = re.compile(r"\}|:?[-+?]|##?|%%?|//?")
_PATTERN_TOKEN = re.compile(r"\\?.", re.DOTALL)


def expand(word: str, variables: Mapping[str, str], escape: str = "\\", *, quotes: bool = True) -> str:
    """Without `quotes`, quotation marks are plain text, as they are in a here-document."""
    try:
        return _Reader(word, variables, escape, quotes).until("")
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot expand {word[:60]!r}: {error}") from None


def split(text: str, escape: str) -> list[str]:
    """At white space outside quotes. The words keep their quotes and escapes."""
    mark = re.escape(escape)
    quoted = rf"""'[^']*+'?|"(?:{mark}.|[^"])*+"?"""
    return re.findall(rf"(?:{mark}.|{quoted}|\S)++", text, re.DOTALL)


class _Reader:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str, quotes: bool) -> None:
        self._text, self._variables, self._escape, self._quotes = text, variables, escape, quotes
        self._position = self._depth = 0

    def until(self, end: str, *, keep_escapes: bool = False) -> str:
        """Reads up to and including `end`, which is empty for the end of the text."""
        pieces, length, in_quotes = [], 0, end == '"'
        while (piece := self._take()) != end:
            if not piece:
                raise InvalidArgument(f"a closing {end} is missing")
            if piece == "$":
                piece = self._variable()
            elif piece == self._escape:
                piece = self._escaped(in_quotes, keep_escapes)
            elif piece == '"' and self._quotes:
                piece = self.until('"', keep_escapes=keep_escapes)
            elif piece == "'" and self._quotes and not in_quotes:
                piece = self._literal()
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_CHARACTERS:
                raise InvalidArgument(f"it takes more than {MAX_CHARACTERS >> 20} MiB")
        return "".join(pieces)

    def _take(self) -> str:
        character = self._text[self._position : self._position + 1]
        self._position += len(character)
        return character

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = match[0] if (match := pattern.match(self._text, self._position)) else ""
        self._position += len(found)
        return found

    def _escaped(self, in_quotes: bool, keep: bool) -> str:
        if in_quotes and not self._text.startswith(('"', "$", self._escape), self._position):
            return self._escape
        return self._escape * keep + self._take()

    def _literal(self) -> str:
        if (end := self._text.find("'", self._position)) < 0:
            raise InvalidArgument("a closing ' is missing")
        literal, self._position = self._text[self._position : end], end + 1
        return literal

    def _variable(self) -> str:
        if not self._text.startswith("{", self._position):
            return self._variables.get(name, "") if (name := self._match(_NAME)) else "$"
        self._position += 1
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if not (name and operator):
            raise InvalidArgument(
                "expected ${NAME}, or ${NAME with :-, :+, :?, -, +, ?, #, ##, %, %%, / or //"
            )
        if self._depth == _MAX_DEPTH:
            raise InvalidArgument(f"it nests more than {_MAX_DEPTH} variables")
        self._depth += 1
        value = self._apply(name, operator)
        self._depth -= 1
        return value

    def _apply(self, name: str, operator: str) -> str:
        value = self._variables.get(name, "")
        if operator == "}":
            return value
        if operator[0] == "/":
            pattern, new = self.until("/", keep_escapes=True), self.until("}", keep_escapes=True)
            if len(value) * len(new) > MAX_CHARACTERS:
                raise InvalidArgument(f"it could take more than {MAX_CHARACTERS >> 20} MiB")
            return _compile(pattern, value, longest=True).sub(lambda _: new, value, count=operator == "/")
        if operator[0] in "#%":
            step = 1 if operator[0] == "#" else -1
            pattern = self.until("}", keep_escapes=True)
            found = _compile(pattern, value, longest=len(operator) == 2, step=step).match(value[::step])
            return value[::step][found.end() if found else 0 :][::step]
        word = self.until("}")
        missing = not value if operator[0] == ":" else name not in self._variables
        if operator[-1] == "?" and missing:
            raise InvalidArgument(f"the variable {name} is not set{word and ': '}{word[:200]}")
        if operator[-1] == "+":
            return "" if missing else word
        return word if missing else value


def _compile(pattern: str, value: str, *, longest: bool, step: int = 1) -> re.Pattern[str]:
    """Only the last star may backtrack, or a pattern with many would take exponential time."""
    if len(pattern) + len(value) > MAX_PATTERN_CHARACTERS:
        raise InvalidArgument(f"a pattern and its value take more than {MAX_PATTERN_CHARACTERS >> 10} KiB")
    between_stars = [""]
    for token in _PATTERN_TOKEN.findall(pattern)[::step]:
        if token == "*":
            between_stars.append("")
        else:
            between_stars[-1] += "." if token == "?" else re.escape(token[-1])
    first, *rest = between_stars
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
    last = "".join(f".*{'' if longest else '?'}{piece}" for piece in rest[-1:])
    return re.compile(first + middle + last)
