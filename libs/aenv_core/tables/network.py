"""The table `[network]`."""

from ipaddress import IPv4Address, IPv4Network
from typing import Annotated

from pydantic import Field, field_validator

from aenv_core.settings_types import Commas, Table

# How the names of the host's links to its sandboxes begin.
LINK_PREFIX = "aenv"


class NetworkSettings(Table):
    # Addresses for the links between the host and its sandboxes' namespaces.
    pool: IPv4Network = IPv4Network("10.213.0.0/16")
    # Private ranges that sandboxes may reach all the same. An address of the host must be listed by itself.
    allow: Annotated[list[IPv4Network], Commas, Field(max_length=256)] = []
    # Empty: those of /etc/resolv.conf.
    dns_servers: Annotated[list[IPv4Address], Commas, Field(max_length=8)] = []

    @field_validator("pool")
    @classmethod
    def _routable(cls, pool: IPv4Network) -> IPv4Network:
        for special in ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"):
            if pool.overlaps(IPv4Network(special)):
                raise ValueError(f"it overlaps {special}; choose an unused private range")
        return pool
