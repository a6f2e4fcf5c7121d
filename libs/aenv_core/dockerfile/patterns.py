"""Docker's patterns for files, as regular expressions that the command and the guest both apply.

Go matches any expression in linear time, but Python backtracks: with the obvious translation, `*a*a*a*a*a*b`
takes hours on a long name. So a wildcard that another of its kind follows commits to its first match, in an
atomic group. No match is lost, since the next wildcard takes up whatever the first one left.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

from aenv_core.dockerfile import paths
from aenv_core.errors import InvalidArgument

# An expression for a whole relative path, and whether a path that it matches is left out.
Rule = tuple[str, bool]

# Wildcards that may or may not span a slash. Each one doubles the size of the expression.
MAX_AMBIGUOUS_WILDCARDS = 4

_TOKEN = re.compile(r"\*\*/?|\[\^?+(?:\\.|[^\]\\])++\]|\\.|.", re.DOTALL)
_CLASS_RANGE = re.compile(r"\\?(.)(?:-\\?(.))?", re.DOTALL)
# The token for any number of whole folders.
_FOLDERS = "**/"


def has_wildcard(path: str) -> bool:
    return bool(re.search(r"[*?\[]", re.sub(r"\\.", "", path)))


def for_name(pattern: str) -> str:
    """For one name in a source's path, where `**` is no more than `*`."""
    tokens = ["*" if token == "**" else token for token in _tokens(pattern)]
    return f"(?s:{_between_folders(tokens)})"


def for_tree(pattern: str) -> str:
    """For the paths that match, and all below them. `**` spans folders."""
    tokens, ending = _tokens(pattern), "(?:/.*)?"
    if tokens[-1].startswith("**"):
        tokens, ending = tokens[:-1], ".*"
    elif tokens[0] == "**" and not re.search(r"[*?\[\]\\]", pattern[2:]):
        # Docker takes `**.log` for "ends with .log".
        tokens = [_FOLDERS, "*", *tokens[1:]]
    return f"(?s:(?:{'|'.join(map(_across_folders, _readings(tokens, pattern)))}){ending})"


def rules(patterns: Iterable[str]) -> Iterator[Rule]:
    """Of `--exclude`. The last rule that matches a path, or a folder above it, decides."""
    for pattern in map(paths.clean, filter(None, map(str.strip, patterns))):
        if pattern == "!":
            raise InvalidArgument("the pattern ! names nothing")
        yield for_tree(pattern.removeprefix("!")), not pattern.startswith("!")


def _tokens(pattern: str) -> list[str]:
    tokens = []
    for match in _TOKEN.finditer(paths.checked(pattern)):
        if match[0] in ("[", "\\"):
            raise InvalidArgument(f"the pattern {pattern[:200]!r} has a lone {match[0]}: write \\{match[0]}")
        tokens.append(match[0])
    return tokens


def _readings(tokens: list[str], pattern: str) -> list[list[str]]:
    """Patterns that together match the same paths, and in which no wildcard puts a slash inside a name.

    `a**b` is `ab` or `a*/**/b`. In Docker `[^x]` matches a slash, so it is that or any other character."""
    choices, starts_name = [], True
    for token in tokens:
        if token.startswith("**"):
            choices.append([[_FOLDERS]] if starts_name else [[], ["*", "/", _FOLDERS]])
        else:
            takes_slash = token.startswith("[") and _class_holds(token, "/")
            choices.append([[token], ["/"]] if takes_slash else [[token]])
            starts_name = token == "/"
    if sum(len(choice) > 1 for choice in choices) > MAX_AMBIGUOUS_WILDCARDS:
        raise InvalidArgument(
            f"the pattern {pattern[:200]!r} has more than {MAX_AMBIGUOUS_WILDCARDS} of ** and [^...] in names"
        )
    return [list(itertools.chain(*reading)) for reading in itertools.product(*choices)]


def _across_folders(tokens: list[str]) -> str:
    first, *rest = map(_between_folders, _split(tokens, _FOLDERS))
    committed = "".join(f"(?>(?:[^/]*+/)*?{piece})" for piece in rest[:-1])
    return first + committed + (f"(?:.*/)?{rest[-1]}" if rest else "")


def _between_folders(tokens: list[str]) -> str:
    first, *rest = ("".join(map(_one_character, piece)) for piece in _split(tokens, "*"))
    committed = "".join(f"(?>[^/]*?{piece})" for piece in rest[:-1])
    return first + committed + (f"[^/]*{rest[-1]}" if rest else "")


def _split(tokens: list[str], separator: str) -> list[list[str]]:
    pieces: list[list[str]] = [[]]
    for token in tokens:
        if token == separator:
            pieces.append([])
        else:
            pieces[-1].append(token)
    return pieces


def _one_character(token: str) -> str:
    if token == "?":
        return "[^/]"
    if not token.startswith("["):
        return re.escape(token[-1])
    members = "".join(f"{re.escape(first)}-{re.escape(last)}" for first, last in _ranges(token))
    return f"(?!/)[^{members}]" if token.startswith("[^") else f"(?!/)[{members}]"


def _class_holds(token: str, character: str) -> bool:
    return any(first <= character <= last for first, last in _ranges(token)) != token.startswith("[^")


def _ranges(token: str) -> list[tuple[str, str]]:
    """Of a class such as `[^a-z_]`."""
    ranges = [(first, last or first) for first, last in _CLASS_RANGE.findall(token[1:-1].removeprefix("^"))]
    for first, last in ranges:
        if last < first:
            raise InvalidArgument(f"the range {first}-{last} of a pattern runs backwards")
    return ranges
