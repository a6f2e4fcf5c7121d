"""The table `[images]`."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ByteSize, Field, field_validator

from aenv_core.errors import InvalidArgument
from aenv_core.references import Reference, canonical_host
from aenv_core.settings_types import AbsolutePath, Commas, Size, Table

MIN_DISK_MIB = 64
MAX_DISK_MIB = 1 << 20
# How the target of an alias begins, unless it is another image.
TEMPLATE, ARCHIVE = "template:", "archive:"


def _split_pairs(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = [item.partition("=") for item in value.split(",") if item.strip()]
    if not all(target.strip() for _, _, target in pairs):
        raise ValueError("expected name=value, with commas between")
    return {name.strip(): target.strip() for name, _, target in pairs}


def _image(text: str) -> str:
    try:
        return str(Reference.parse(text))
    except InvalidArgument as error:
        raise ValueError(str(error)) from None


def _host(text: str) -> str:
    return canonical_host(text.removeprefix("https://").removeprefix("http://").rstrip("/"))


Pairs = Annotated[dict[str, str], BeforeValidator(_split_pairs)]
Patterns = Annotated[list[str], Commas]


class ImageSettings(Table):
    registries: Patterns = ["*"]
    plain_http: Patterns = ["localhost", "127.0.0.1"]
    # Those whose ready-made file systems the host's own kernel may mount.
    trusted: Patterns = []
    mirrors: Pairs = {}
    aliases: Pairs = {}
    docker_config: AbsolutePath = Path("~/.docker/config.json")
    disk_size: Size = Field(ByteSize(8 << 30), ge=MIN_DISK_MIB << 20, le=MAX_DISK_MIB << 20)
    metadata_key: str = ""
    refresh_seconds: float = Field(300, ge=0)

    @field_validator("registries", "plain_http", "trusted")
    @classmethod
    def _spell_patterns(cls, patterns: list[str]) -> list[str]:
        return list(map(_host, patterns))

    @field_validator("mirrors")
    @classmethod
    def _spell_mirrors(cls, mirrors: dict[str, str]) -> dict[str, str]:
        spelt = {_host(registry): _host(mirror) for registry, mirror in mirrors.items()}
        for mirror in spelt.values():
            if not _image(f"{mirror}/a/b").startswith(mirror):
                raise ValueError(f"the mirror {mirror} must begin with a host that has a dot or a port")
        return spelt

    @field_validator("aliases")
    @classmethod
    def _spell_aliases(cls, aliases: dict[str, str]) -> dict[str, str]:
        # What the E2B SDKs build from unless told otherwise.
        given = {"e2bdev/base": f"{TEMPLATE}base", **aliases}
        return {
            _image(name): target if target.startswith((TEMPLATE, ARCHIVE)) else _image(target)
            for name, target in given.items()
        }
