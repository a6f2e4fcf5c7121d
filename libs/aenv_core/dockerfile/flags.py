"""The flags that each instruction takes, and what their values mean."""

import csv
import re

from aenv_core.dockerfile.syntax import Instruction
from aenv_core.errors import InvalidArgument, Unsupported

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
_OWNED = ("mode", "uid", "gid")
_MOUNT_KEYS = {
    "bind": ("source", "from", "ro", "rw"),
    "cache": ("id", "sharing", "source", "from", "ro", "rw", *_OWNED),
    "tmpfs": ("size", "ro", "rw"),
    "secret": ("id", "source", "env", "required", *_OWNED),
    "ssh": ("id", "required", *_OWNED),
}
_MOUNT_SYNONYMS = {
    "src": "source",
    "dst": "target",
    "destination": "target",
    "readonly": "ro",
    "readwrite": "rw",
}
_NANOSECONDS = {
    "ns": 1,
    "us": 10**3,
    "µs": 10**3,
    "ms": 10**6,
    "s": 10**9,
    "m": 60 * 10**9,
    "h": 3600 * 10**9,
}
_SPAN = rf"(\d{{1,9}}(?:\.\d{{0,9}})?|\.\d{{1,9}})({'|'.join(_NANOSECONDS)})"
_MODE = re.compile(r"0*[0-7]{0,4}|(?:[ugoa]*+(?:[-+=][rwxXstugo]*+)++(?:,(?=.)|$))++")


def check(instruction: Instruction) -> None:
    keyword = instruction.keyword
    if keyword not in FLAGS:
        raise InvalidArgument(f"there is no instruction {keyword[:60]}")
    for name, equals, _ in (flag[2:].partition("=") for flag in instruction.flags):
        if name not in FLAGS[keyword]:
            raise InvalidArgument(f"{keyword} has no flag --{name[:60]}")
        if name in _SWITCHES:
            is_true(instruction.value(name), f"--{name}")
        elif not equals:
            raise InvalidArgument(f"--{name} needs a value, after =")
        if name not in _REPEATABLE and len(instruction.values(name)) > 1:
            raise InvalidArgument(f"--{name} comes twice")
    for text in instruction.values("mount"):
        mount_options(text)


def check_confinement(run: Instruction) -> None:
    if run.value("device"):
        raise Unsupported("RUN --device has no meaning here: a sandbox gets none of its host's devices")
    if (network := run.value("network")) not in ("", "default", "none"):
        raise Unsupported(f"RUN --network={network[:60]} has no meaning here: expected default or none")
    if (security := run.value("security")) not in ("", "sandbox"):
        raise Unsupported(f"RUN --security={security[:60]} has no meaning here: every step runs in a sandbox")


def is_true(text: str, what: str) -> bool:
    if text.lower() not in ("", "0", "f", "false", "1", "t", "true"):
        raise InvalidArgument(f"{what} is {text[:60]!r}: expected true or false")
    return text.lower() in ("1", "t", "true")


def mount_options(text: str) -> dict[str, str]:
    """Under the first name that each has, and before variables are expanded."""
    options = {"type": "bind"}
    try:
        for key, equals, value in (item.partition("=") for item in next(csv.reader([text]), [])):
            options[_MOUNT_SYNONYMS.get(key.lower(), key.lower())] = value if equals else "true"
    except csv.Error as error:
        raise InvalidArgument(f"--mount is malformed: {error}") from None
    kind = options["type"] = options["type"].lower()
    if kind not in _MOUNT_KEYS:
        raise InvalidArgument(f"there is no mount of type {kind[:60]}: expected {', '.join(_MOUNT_KEYS)}")
    if unknown := options.keys() - {"type", "target", *_MOUNT_KEYS[kind]}:
        raise InvalidArgument(f"a mount of type {kind} has no option {min(unknown)[:60]}")
    return options


def number(text: str, what: str, base: int = 10, most: int = 2**31 - 1) -> int:
    if not (re.fullmatch(f"[0-{base - 1}]{{1,12}}", text) and int(text, base) <= most):
        raise InvalidArgument(
            f"{what} is {text[:60]!r}: expected a number up to {most:{'o' if base == 8 else 'd'}}"
        )
    return int(text, base)


def nanoseconds(text: str, what: str) -> int:
    spans = re.findall(_SPAN, text) if re.fullmatch(f"0|(?:{_SPAN})*", text) else None
    total = sum(round(float(count) * _NANOSECONDS[unit]) for count, unit in spans or ())
    if spans is None or 0 < total < 10**6 or total >= 2**63:
        raise InvalidArgument(f"{what} is {text[:60]!r}: expected a time of 1ms or more, such as 1m30s")
    return total


def checked_mode(text: str) -> str:
    if not _MODE.fullmatch(text):
        raise InvalidArgument(f"--chmod is {text[:60]!r}: expected up to 7777 in octal, or such as u+x,go-w")
    return text
