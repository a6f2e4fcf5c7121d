"""The kinds of value that settings have, and how people spell them."""

import re
import socket
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    SecretStr,
)


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, allow_inf_nan=False)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, value: object) -> "Address":
        match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})/?", str(value).strip())
        if not match or int(match[3]) > 65535:
            raise ValueError("expected host:port, such as 127.0.0.1:8080")
        return cls(match[1] or match[2], int(match[3]))

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def dialable(self) -> "Address":
        """Where a client on the same host finds a server that listens here."""
        return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host), self.port)


def _split_commas(value: object) -> object:
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


def _whole_size(value: object) -> object:
    """pydantic reads as much as it understands, and would take "1,000 MB" for one byte."""
    if isinstance(value, str) and not re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*[a-zA-Z]*\s*", value):
        raise ValueError("expected a size, such as 10GB or 1.5 GiB")
    return value


Size = Annotated[ByteSize, BeforeValidator(_whole_size), Field(ge=0)]
HostPort = Annotated[Address, PlainValidator(Address.parse)]
AbsolutePath = Annotated[Path, AfterValidator(_absolute)]
Secret = Annotated[SecretStr, Field(min_length=8, max_length=512)]
# A list, which a variable gives with commas between its items.
Commas = BeforeValidator(_split_commas)
