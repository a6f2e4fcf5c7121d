"""The flags that each instruction takes, and what their values mean."""

import re
from fractions import Fraction

from aenv_core.dockerfile.syntax import Instruction
from aenv_core.errors import InvalidArgument

_FILES = ("chown", "chmod", "link", "exclude")
FLAGS = {
    "ADD": (*_FILES, "checksum", "keep-git-dir", "unpack"),
    "COPY": (*_FILES, "from", "parents"),
    "FROM": ("platform",),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
    "RUN": ("mount", "network", "security", "device"),
    **dict.fromkeys(("ARG", "CMD", "ENTRYPOINT", "ENV", "EXPOSE", "LABEL", "MAINTAINER", "ONBUILD"), ()),
    **dict.fromkeys(("SHELL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR"), ()),
}
_SWITCHES = ("link", "parents", "keep-git-dir", "unpack")
_REPEATABLE = ("exclude", "mount", "device")
_NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "\N{MICRO SIGN}s": 10**3,
    "\N{GREEK SMALL LETTER MU}s": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "h": 3600 * 10**9,
}
_SPAN = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_NANOSECONDS)})"
_OCTAL_MODE = "0*[0-7]{0,4}"
_MODE_CHANGE = "[ugoa]*+(?:[-+=][rwxXstugo]*+)++"


def check(instruction: Instruction) -> None:
    keyword = instruction.keyword
    if keyword not in FLAGS:
        raise InvalidArgument(f"there is no instruction {keyword[:60]!r}")
    for name, equals, _ in (flag[2:].partition("=") for flag in instruction.flags):
        if name not in FLAGS[keyword]:
            raise InvalidArgument(f"{keyword} has no flag --{name[:60]}")
        if name in _SWITCHES:
            is_true(instruction.value(name), f"--{name}")
        elif not equals:
            raise InvalidArgument(f"--{name} needs a value, after =")
        if name not in _REPEATABLE and len(instruction.values(name)) > 1:
            raise InvalidArgument(f"--{name} comes twice")


def is_true(text: str, what: str) -> bool:
    if text.lower() not in ("", "0", "f", "false", "1", "t", "true"):
        raise InvalidArgument(f"{what} is {text[:60]!r}: expected true or false")
    return text.lower() in ("1", "t", "true")


def number(text: str, what: str, base: int = 10, most: int = 2**31 - 1) -> int:
    if not (re.fullmatch(f"[0-{base - 1}]{{1,12}}", text) and int(text, base) <= most):
        limit = f"{most:o} in octal" if base == 8 else most
        raise InvalidArgument(f"{what} is {text[:60]!r}: expected a number up to {limit}")
    return int(text, base)


def nanoseconds(text: str, what: str) -> int:
    """Of a duration as Go writes it. Zero for an empty text."""
    if len(text) <= 100 and re.fullmatch(rf"\+?(?:0|(?:{_SPAN})*+)", text):
        total = sum(int(Fraction(count) * _NANOSECONDS[unit]) for count, unit in re.findall(_SPAN, text))
        if total == 0 or _NANOSECONDS["ms"] <= total < 2**63:
            return total
    raise InvalidArgument(f"{what} is {text[:60]!r}: expected a time of 1ms or more, such as 1m30s")


def checked_mode(text: str) -> str:
    if not re.fullmatch(f"{_OCTAL_MODE}|{_MODE_CHANGE}(?:,{_MODE_CHANGE})*+", text):
        raise InvalidArgument(f"--chmod is {text[:60]!r}: expected up to 7777 in octal, or such as u+x,go-w")
    return text
