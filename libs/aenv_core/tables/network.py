"""The table `[network]`."""

from ipaddress import IPv4Address, IPv4Network
from typing import Annotated

from aenv_core.settings_types import Commas, Table

# How the names of the host's links to its sandboxes begin.
LINK_PREFIX = "aenv"


class NetworkSettings(Table):
    # Addresses for the links between the host and its sandboxes' namespaces.
    pool: IPv4Network = IPv4Network("10.213.0.0/16")
    # Private ranges that sandboxes may reach all the same.
    allow: Annotated[list[IPv4Network], Commas] = []
    # Empty: those of /etc/resolv.conf.
    dns_servers: Annotated[list[IPv4Address], Commas] = []
