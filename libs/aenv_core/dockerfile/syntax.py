"""From a Dockerfile's text to its instructions, with their flags and here-documents."""

import contextlib
import json
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from aenv_core.dockerfile import words
from aenv_core.errors import AenvError, InvalidArgument, Unsupported

MAX_BYTES = 1 << 20
MAX_INSTRUCTIONS = 1000

_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(\S.*)", re.IGNORECASE)
_DOCKERS_FRONTEND = re.compile(r"(.*/)?docker/dockerfile(-upstream)?([:@].*)?")
_SHELL_WORD = re.compile(r"""(?:\\.|'[^']*+'|"(?:\\.|[^"\\])*+"|<<[ \t]*+|[^\s'"])++|['"]""", re.DOTALL)
_HEREDOC = re.compile(r"\d*<<(-?)(\s*)([^<\s][^<]*)")


@dataclass(frozen=True)
class Heredoc:
    # As the instruction writes it, such as <<-"EOF".
    marker: str
    name: str
    # With any tabs that `<<-` takes away.
    text: str

    @property
    def expands(self) -> bool:
        return not re.search("['\"]", self.marker)

    @property
    def content(self) -> str:
        return re.sub(r"(?m)^\t+", "", self.text) if "<<-" in self.marker else self.text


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
        return "".join(self.values(flag)[-1:])

    @property
    def array(self) -> list[str] | None:
        """The words of the exec form. None for the shell form, which is all that is not JSON."""
        try:
            found = json.loads(self.text) if self.text.startswith("[") else None
        except (ValueError, RecursionError):
            return None
        if found and not all(isinstance(word, str) for word in found):
            raise InvalidArgument("its array may hold only strings")
        if found and re.search("[\0\ud800-\udfff]", "".join(found)):
            raise InvalidArgument("its array holds a NUL, or half of a surrogate pair")
        return found

    @property
    def operands(self) -> list[str]:
        return self.text.split() if (array := self.array) is None else array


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
    check_size(len(text.encode()))
    if "\0" in text:
        raise InvalidArgument(f"line {text.count(chr(10), 0, text.index(chr(0))) + 1}: it holds a NUL")
    lines = deque(re.findall(r"[^\n]*\n|[^\n]+", text.removeprefix("\ufeff")))
    count, escape = len(lines), _read_directives(lines)
    instructions = []
    while lines:
        number = count - len(lines) + 1
        if _is_blank(lines[0]):
            lines.popleft()
        elif joined := _take_continued(lines, escape):
            with at_line(number):
                instruction = split(joined, number, escape)
                instructions.append(replace(instruction, heredocs=_take_heredocs(instruction, lines)))
        if len(instructions) > MAX_INSTRUCTIONS:
            raise InvalidArgument(f"it has more than {MAX_INSTRUCTIONS} instructions")
    return instructions


def split(text: str, line: int, escape: str) -> Instruction:
    """One instruction, all on one line."""
    keyword, rest, *_ = *text.split(maxsplit=1), "", ""
    flags, position = [], 0
    for word in words.split(rest, escape) if rest.startswith("--") else ():
        if not word.startswith("--"):
            break
        position = rest.index(word, position) + len(word)
        if word == "--":
            break
        flags.append(_unquote(word, escape))
    return Instruction(line, keyword.upper(), tuple(flags), rest[position:].strip(), escape)


def _unquote(word: str, escape: str) -> str:
    escaped = f"{re.escape(escape)}(.)"
    return re.sub(
        rf"""{escaped}|(['"])((?:{re.escape(escape)}.|.)*?)(?:\2|$)""",
        lambda match: match[1] or re.sub(escaped, r"\1", match[3]),
        word,
    )


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _read_directives(lines: deque[str]) -> str:
    """Returns the escape character."""
    found: dict[str, str] = {}
    while lines and (match := _DIRECTIVE.match(lines[0])):
        name, value = match[1].lower(), match[2].strip()
        with at_line(len(found) + 1):
            if name in found:
                raise InvalidArgument(f"the directive {name} comes twice")
            if name == "escape" and value not in ("\\", "`"):
                raise InvalidArgument("the escape character must be \\ or `")
            if name == "syntax" and not _DOCKERS_FRONTEND.fullmatch(value):
                raise Unsupported(f"aenv reads the syntax docker/dockerfile, and not {value[:200]}")
        found[name] = value
        lines.popleft()
    return found.get("escape", "\\")


def _take_continued(lines: deque[str], escape: str) -> str:
    pieces = []
    while lines:
        if _is_blank(line := lines.popleft().rstrip("\r\n")):
            continue
        trimmed = line.rstrip(" \t")
        continues = trimmed.endswith(escape) and not trimmed.endswith(2 * escape)
        pieces.append(trimmed[:-1] if continues else line)
        if not continues:
            break
    return "".join(pieces).strip()


def _take_heredocs(instruction: Instruction, lines: deque[str]) -> tuple[Heredoc, ...]:
    if instruction.keyword == "ONBUILD":
        instruction = split(instruction.text, instruction.line, instruction.escape)
    if instruction.keyword not in ("RUN", "COPY", "ADD") or instruction.array is not None:
        return ()
    shell_words = _SHELL_WORD.findall(instruction.text)
    if {"'", '"'} & set(shell_words):
        return ()
    heredocs = []
    for match in filter(None, map(_HEREDOC.fullmatch, shell_words)):
        name, tabs = _unquote(match[3], "\\"), "\t" if match[1] else ""
        length = next((n for n, line in enumerate(lines) if line.rstrip("\r\n").lstrip(tabs) == name), None)
        if length is not None:
            heredocs.append(Heredoc(match[0], name, "".join(lines.popleft() for _ in range(length))))
            lines.popleft()
        elif match[2]:
            # It is a shift, as in $(( 1 << 20 )).
            break
        else:
            raise InvalidArgument(f"no line {name[:60]} ends its here-document")
    return tuple(heredocs)
