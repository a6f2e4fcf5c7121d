"""How templates and snapshots are named."""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from aenv_core.errors import InvalidArgument
from aenv_core.ids import new_id

DEFAULT_TAG = "default"
MAX_TAGS = 64

_WORD = r"[A-Za-z0-9_-][A-Za-z0-9._-]"
_NAME = re.compile(rf"((?:{_WORD}{{0,63}}/)?{_WORD}{{0,127}})(?::({_WORD}{{0,63}}))?")
_SNAPSHOT_ID = re.compile(r"snap[0-9a-f]{13}[a-z2-7]{20}")
_BUILD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Name(NamedTuple):
    name: str
    # Empty if none was given.
    tag: str

    @property
    def is_snapshot_id(self) -> bool:
        return is_snapshot_id(self.name)

    @property
    def tagged(self) -> str:
        return f"{self.name}:{self.tag or DEFAULT_TAG}"

    @property
    def ref(self) -> str:
        return f"snapshots/{self.name}" if self.is_snapshot_id else f"templates/{self.tagged}"


def parse(text: str) -> Name:
    if not (match := _NAME.fullmatch(text)):
        raise InvalidArgument(
            f"{text[:80]!r} is not a name: expected up to 128 of [A-Za-z0-9._-], not starting with a dot, "
            'with an optional "namespace/" before and ":tag" after, each of up to 64'
        )
    return Name(match[1], match[2] or "")


def parse_tags(name: str, texts: Sequence[str]) -> list[str]:
    """Each may also be given as "name:tag"."""
    if not 1 <= len(texts) <= MAX_TAGS:
        raise InvalidArgument(f"expected 1 to {MAX_TAGS} tags, and got {len(texts)}")
    tags = dict.fromkeys(text.removeprefix(f"{name}:") for text in texts)
    for tag in tags:
        if not re.fullmatch(f"{_WORD}{{0,63}}", tag):
            raise InvalidArgument(
                f"{tag[:80]!r} is not a tag of {name}: expected 1 to 64 of [A-Za-z0-9._-], "
                "not starting with a dot"
            )
    return list(tags)


def spellings(template: str) -> set[str]:
    """The filters that find a sandbox which was created from `template`."""
    if not is_name(template):
        return {template}
    name = parse(template)
    return {name.name, name.tagged}


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def is_snapshot_id(text: str) -> bool:
    return bool(_SNAPSHOT_ID.fullmatch(text))


def is_build_id(text: str) -> bool:
    return bool(_BUILD_ID.fullmatch(text))


def new_snapshot_id() -> str:
    """The id begins with a clock that counts down, so the store lists the newest first."""
    return f"snap{(1 << 52) - time.time_ns() // 1000:013x}{new_id()}"
