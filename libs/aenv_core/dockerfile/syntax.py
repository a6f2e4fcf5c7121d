"""From a Dockerfile's text to its instructions, with their flags and here-documents."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from aenv_core.dockerfile import words
from aenv_core.errors import AenvError, InvalidArgument, Unsupported

MAX_BYTES = 1 << 20
MAX_INSTRUCTIONS = 1000
MAX_FLAGS = 256

_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(\S.*)", re.IGNORECASE)
_DOCKERS_FRONTEND = re.compile(r"(.*/)?docker/dockerfile(-upstream)?([:@].*)?")
# A word of a command, or else a quotation mark that nothing closes. Spaces after << stay in the word.
_SHELL_WORD = re.compile(r"""(?:\\.|'[^']*+'|"(?:\\.|[^"\\])*+"|<<-?[ \t]*+|[^\s'"])++|['"]""", re.DOTALL)
_HEREDOC = re.compile(r"[0-9]*+<<(?P<dash>-?+)(?P<space>\s*+)(?P<name>[^<]++)")
# What Python's decoders put for a byte that is not UTF-8, and JSON for half of a pair.
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Heredoc:
    # As the instruction writes it, such as <<-"EOF".
    marker: str
    name: str
    # With any tabs that `<<-` takes away.
    text: str

    @property
    def expands(self) -> bool:
        return not re.search("['\"]", re.sub(r"\\.", "", self.marker))

    @property
    def content(self) -> str:
        strips_tabs = self.marker.partition("<<")[2].startswith("-")
        return re.sub(r"(?m)^\t+", "", self.text) if strips_tabs else self.text


@dataclass(frozen=True)
class Instruction:
    # Counted from 1.
    line: int
    # In upper case.
    keyword: str
    # Each with its "--", and without its quotes.
    flags: tuple[str, ...]
    # What follows the flags.
    text: str
    escape: str
    heredocs: tuple[Heredoc, ...] = ()

    def __str__(self) -> str:
        return " ".join((self.keyword, *self.flags, self.text))

    def values(self, flag: str) -> list[str]:
        """A flag with no value is "true"."""
        parts = (word.partition("=") for word in self.flags)
        return [value if equals else "true" for name, equals, value in parts if name == f"--{flag}"]

    def value(self, flag: str) -> str:
        """Empty without the flag."""
        return next(iter(self.values(flag)), "")

    @functools.cached_property
    def array(self) -> list[str] | None:
        """The words of the exec form. None for the shell form, which is all that is not JSON."""
        if not self.text.startswith("["):
            return None
        try:
            # `int` refuses NaN and Infinity, which only Python takes for JSON.
            found: list[str] = json.loads(self.text, parse_constant=int)
        except (ValueError, RecursionError):
            return None
        if not all(isinstance(word, str) for word in found):
            raise InvalidArgument("its array may hold only strings")
        if any("\0" in word or _SURROGATE.search(word) for word in found):
            raise InvalidArgument("its array holds a NUL, or half of a surrogate pair")
        return found

    @property
    def operands(self) -> list[str]:
        return words.fields(self.text) if self.array is None else self.array

    @property
    def text_with_heredocs(self) -> str:
        return self.text + "".join(f"\n{heredoc.text}{heredoc.name}" for heredoc in self.heredocs)


@contextlib.contextmanager
def at_line(line: int) -> Iterator[None]:
    try:
        yield
    except AenvError as error:
        raise type(error)(f"line {line}: {error}") from None


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InvalidArgument(
            f"it is over {MAX_BYTES >> 20} MiB: move its long scripts to files, and COPY them"
        )


def parse(text: str) -> list[Instruction]:
    """Only comments may hold surrogate escapes, so that a name in Latin-1 there does no harm."""
    check_size(len(text.encode(errors="replace")))
    if "\0" in text:
        with at_line(text.count("\n", 0, text.index("\0")) + 1):
            raise InvalidArgument("it holds a NUL: expected UTF-8, or UTF-16 with a BOM")
    lines = _Lines(text.removeprefix("\ufeff"))
    escape = _read_directives(lines)
    instructions: list[Instruction] = []
    while lines:
        number = lines.number
        if _is_blank(lines.peek()):
            lines.take()
        elif joined := _take_continued(lines, escape):
            with at_line(number):
                if len(instructions) == MAX_INSTRUCTIONS:
                    raise InvalidArgument(f"there are more than {MAX_INSTRUCTIONS} instructions")
                instruction = split(joined, number, escape)
                instruction = replace(instruction, heredocs=_take_heredocs(instruction, lines))
                if _SURROGATE.search(joined + instruction.text_with_heredocs):
                    raise InvalidArgument("it is not UTF-8: save the file as UTF-8")
                instructions.append(instruction)
    return instructions


def split(text: str, line: int, escape: str) -> Instruction:
    """One instruction, all on one line."""
    keyword, rest = words.first_and_rest(text)
    escaped = f"{re.escape(escape)}."
    flag = re.compile(rf"""\s*(--(?:{escaped}|'(?:{escaped}|[^'])*+'?|"(?:{escaped}|[^"])*+"?|\S)*+)""")
    flags: list[str] = []
    position = 0
    while match := flag.match(rest, position):
        position = match.end()
        if match[1] == "--":
            break
        if len(flags) == MAX_FLAGS:
            raise InvalidArgument(f"it has more than {MAX_FLAGS} flags")
        flags.append(_unquote(match[1], escape))
    return Instruction(line, keyword.upper(), tuple(flags), rest[position:].strip(), escape)


class _Lines:
    """The lines that are still to be read, each with its line break."""

    def __init__(self, text: str) -> None:
        self._lines: list[str] = re.findall(r"[^\n]*\n|[^\n]+", text)
        self._index = 0

    def __bool__(self) -> bool:
        return self._index < len(self._lines)

    @property
    def number(self) -> int:
        return self._index + 1

    def peek(self) -> str:
        return self._lines[self._index]

    def take(self) -> str:
        self._index += 1
        return self._lines[self._index - 1]

    def take_until(self, name: str, indent: str) -> str | None:
        """The text before the line `name`, which `indent` may precede. None if no such line comes."""
        if self._last_indexes[indent].get(name, -1) < self._index:
            return None
        taken = []
        while (line := self.take()).rstrip("\r\n").lstrip(indent) != name:
            taken.append(line)
        return "".join(taken)

    @functools.cached_property
    def _last_indexes(self) -> dict[str, dict[str, int]]:
        """So that a search that fails does not read the rest of the file each time."""
        return {
            indent: {line.rstrip("\r\n").lstrip(indent): index for index, line in enumerate(self._lines)}
            for indent in ("", "\t")
        }


def _unquote(word: str, escape: str) -> str:
    """For a flag, or a here-document's name. Variables stay as they are."""
    kept, quote, characters = [], "", iter(word)
    for character in characters:
        if character == escape:
            kept.append(next(characters, ""))
        elif character == quote:
            quote = ""
        elif character in "'\"" and not quote:
            quote = character
        else:
            kept.append(character)
    return "".join(kept)


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _read_directives(lines: _Lines) -> str:
    """Returns the escape character."""
    found: dict[str, str] = {}
    while lines and (match := _DIRECTIVE.match(lines.peek())):
        name, value = match[1].lower(), match[2].strip()
        with at_line(lines.number):
            if name in found:
                raise InvalidArgument(f"the directive {name} comes twice")
            if name == "escape" and value not in ("\\", "`"):
                raise InvalidArgument("the escape character must be \\ or `")
            if name == "syntax" and not _DOCKERS_FRONTEND.fullmatch(value.partition(" ")[0]):
                raise Unsupported(f"aenv reads the syntax docker/dockerfile, and not {value[:200]!r}")
        found[name] = value
        lines.take()
    return found.get("escape", "\\")


def _take_continued(lines: _Lines, escape: str) -> str:
    pieces = []
    while lines:
        if _is_blank(line := lines.take().rstrip("\r\n")):
            continue
        trimmed = line.rstrip(" \t")
        continues = trimmed.endswith(escape) and not trimmed.endswith(2 * escape)
        pieces.append(trimmed[:-1] if continues else line)
        if not continues:
            break
    return "".join(pieces).strip()


def _take_heredocs(instruction: Instruction, lines: _Lines) -> tuple[Heredoc, ...]:
    if instruction.keyword == "ONBUILD":
        instruction = split(instruction.text, instruction.line, instruction.escape)
    if instruction.keyword not in ("RUN", "COPY", "ADD") or instruction.array is not None:
        return ()
    heredocs = []
    for marker in _markers(instruction.text):
        if not (name := _unquote(marker["name"], "\\")):
            continue
        if (text := lines.take_until(name, "\t" if marker["dash"] else "")) is not None:
            heredocs.append(Heredoc(marker[0], name, text))
        elif marker["space"] or not _can_expand(instruction.text):
            # BuildKit sees no here-document in a command that it cannot split into words, and older
            # releases none after a space. So this is a shift, as in $(( 1 << 20 )).
            break
        else:
            raise InvalidArgument(f"no line {name[:60]!r} ends its here-document")
    return tuple(heredocs)


def _markers(command: str) -> list[re.Match[str]]:
    markers = []
    for word in _SHELL_WORD.finditer(command):
        if word[0] in ("'", '"'):
            return []
        if marker := _HEREDOC.fullmatch(word[0]):
            markers.append(marker)
    return markers


def _can_expand(command: str) -> bool:
    try:
        words.expand(command, {}, "\\", words.Budget())
    except InvalidArgument:
        return False
    return True
