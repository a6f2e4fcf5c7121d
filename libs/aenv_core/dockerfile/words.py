"""A Dockerfile's words: their quotes, escapes and variables. No shell is involved, so no command can run."""

import re
from collections.abc import Mapping

from aenv_core.errors import InvalidArgument

MAX_EXPANDED_CHARACTERS = 8 << 20
MAX_DEPTH = 16
_NAME = re.compile(r"\d+|[-@*#?$!]|\w*")
_OPERATOR = re.compile(r"\}|:?[-+?]|##?|%%?|//?")
_PLAIN_TEXT = re.compile(r"""[^$\\`'"}/]*""")
_PATTERN_TOKEN = re.compile(r"\\?.", re.DOTALL)


class Budget:
    """Bounds the time and memory that one build's instructions cost a node. A short file can ask for any
    amount, as when each line doubles a variable."""

    def __init__(self) -> None:
        self._left = MAX_EXPANDED_CHARACTERS

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise InvalidArgument(f"the build expands to more than {MAX_EXPANDED_CHARACTERS >> 20} MiB")


def expand(
    word: str, variables: Mapping[str, str], escape: str, budget: Budget, *, quotes: bool = True
) -> str:
    """Without `quotes`, quotation marks are plain text, as they are in a here-document."""
    try:
        budget.spend(len(word))
        return _Reader(word, variables, escape, budget, quotes).until("")
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot expand {word[:60]!r}: {error}") from None


def split(text: str, escape: str) -> list[str]:
    """At white space outside quotes. The words keep their quotes and escapes."""
    escaped = f"{re.escape(escape)}."
    single_quoted, double_quoted = "'[^']*+'?", f'"(?:{escaped}|[^"])*+"?'
    return re.findall(rf"(?:{escaped}|{single_quoted}|{double_quoted}|\S)++", text, re.DOTALL)


def fields(text: str, most_splits: int = 0) -> list[str]:
    """At ASCII white space, whatever the quotes. A file's name may hold other spaces, as on macOS."""
    return re.split(r"[\t\v\f\r ]+", text, maxsplit=most_splits) if text else []


def first_and_rest(text: str) -> tuple[str, str]:
    first, rest, *_ = *fields(text, 1), "", ""
    return first, rest


class _Reader:
    def __init__(
        self, text: str, variables: Mapping[str, str], escape: str, budget: Budget, quotes: bool
    ) -> None:
        self._text = text
        self._variables = variables
        self._escape = escape
        self._budget = budget
        self._quotes = quotes
        self._position = 0
        self._depth = 0

    def until(self, end: str, *, keep_escapes: bool = False) -> str:
        """Reads up to and including `end`, which is empty for the end of the text."""
        pieces, in_quotes = [], end == '"'
        while (character := self._take()) != end:
            if not character:
                raise InvalidArgument(f"a closing {end} is missing")
            if character == "$":
                pieces.append(self._variable())
            elif character == self._escape:
                pieces.append((character if keep_escapes else "") + self._escaped(in_quotes))
            elif character == '"' and self._quotes:
                pieces.append(self.until('"', keep_escapes=keep_escapes))
            elif character == "'" and self._quotes and not in_quotes:
                pieces.append(self._single_quoted())
            else:
                pieces.append(character + self._match(_PLAIN_TEXT))
        return "".join(pieces)

    def _take(self) -> str:
        character = self._text[self._position : self._position + 1]
        self._position += len(character)
        return character

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = match[0] if (match := pattern.match(self._text, self._position)) else ""
        self._position += len(found)
        return found

    def _escaped(self, in_quotes: bool) -> str:
        if in_quotes and not self._text.startswith(('"', "$", self._escape), self._position):
            return self._escape
        return self._take()

    def _single_quoted(self) -> str:
        if (end := self._text.find("'", self._position)) < 0:
            raise InvalidArgument("a closing ' is missing")
        literal, self._position = self._text[self._position : end], end + 1
        return literal

    def _value(self, name: str) -> str:
        value = self._variables.get(name, "")
        self._budget.spend(len(value))
        return value

    def _variable(self) -> str:
        if not self._text.startswith("{", self._position):
            name = self._match(_NAME)
            return self._value(name) if name else "$"
        self._position += 1
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if not operator or (not name and operator[0] in "}:"):
            raise InvalidArgument(
                "expected ${NAME}, or ${NAME with :-, :+, :?, -, +, ?, #, ##, %, %%, / or //"
            )
        if operator == "}":
            return self._value(name)
        if self._depth == MAX_DEPTH:
            raise InvalidArgument(f"it nests more than {MAX_DEPTH} variables")
        self._depth += 1
        if operator[0] == "/":
            value = self._replaced(self._value(name), everywhere=operator == "//")
        elif operator[0] in "#%":
            value = self._trimmed(self._value(name), operator)
        else:
            value = self._defaulted(name, operator)
        self._depth -= 1
        return value

    def _defaulted(self, name: str, operator: str) -> str:
        word, value = self.until("}"), self._value(name)
        missing = not value if operator[0] == ":" else name not in self._variables
        if operator[-1] == "?" and missing:
            raise InvalidArgument(f"the variable {name[:60]} is not set{word and ': '}{word[:200]}")
        if operator[-1] == "+":
            return "" if missing else word
        return word if missing else value

    def _trimmed(self, value: str, operator: str) -> str:
        tokens, longest = self._pattern("}", value), len(operator) == 2
        if operator[0] == "#":
            prefix = _compile(tokens, longest=longest).match(value)
            return value.removeprefix(prefix[0]) if prefix else value
        # Backwards, a suffix is a prefix.
        suffix = _compile(tokens[::-1], longest=longest).match(value[::-1])
        return value.removesuffix(suffix[0][::-1]) if suffix else value

    def _replaced(self, value: str, *, everywhere: bool) -> str:
        pattern = _compile(self._pattern("/", value), longest=True)
        replacement, previous_end = self.until("}", keep_escapes=True), -1

        def replace(match: re.Match[str]) -> str:
            nonlocal previous_end
            # Unlike Python, Go passes over an empty match right after another match.
            is_passed_over, previous_end = match.end() == previous_end, match.end()
            self._budget.spend(len(replacement))
            return "" if is_passed_over else replacement

        return pattern.sub(replace, value, count=0 if everywhere else 1)

    def _pattern(self, end: str, value: str) -> list[str]:
        """Reads a pattern's tokens, and pays for compiling it and for the slowest search in `value`."""
        pattern = self.until(end, keep_escapes=True)
        steps = len(value) * len(pattern) * (len(value) if end == "/" and "*" in pattern else 1)
        self._budget.spend(20 * (len(pattern) + 10) + steps // 16)
        return _PATTERN_TOKEN.findall(pattern)


def _compile(tokens: list[str], *, longest: bool) -> re.Pattern[str]:
    """Only the last star may backtrack, or a pattern with many would take exponential time."""
    between_stars: list[list[str]] = [[]]
    for token in tokens:
        if token == "*":
            between_stars.append([])
        else:
            between_stars[-1].append("." if token == "?" else re.escape(token[-1]))
    first, *rest = map("".join, between_stars)
    if not rest:
        return re.compile(first)
    middle = "".join(f"(?>.*?{piece})" for piece in rest[:-1])
    return re.compile(first + middle + (".*" if longest else ".*?") + rest[-1])
