"""How far inside the node's own network an address lies."""

import contextlib
import enum
import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network


class Scope(enum.IntEnum):
    """A server may lead a node to addresses of its own scope or a lower one, and none to the last."""

    PUBLIC = 0
    PRIVATE = 1
    LOOPBACK = 2
    METADATA = 3

    @property
    def adjective(self) -> str:
        return "link-local or metadata" if self is Scope.METADATA else self.name.lower()


# The first range that holds an address decides.
_RANGES = [
    (ip_network(text), scope)
    for scope, texts in (
        (Scope.METADATA, "169.254.0.0/16 fe80::/10"),
        # The services of Alibaba Cloud, Azure, Oracle Cloud, AWS and Google Cloud that lie elsewhere.
        (Scope.METADATA, "100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::/64 fd20:ce::254"),
        # A connection to the unspecified address reaches this host.
        (Scope.LOOPBACK, "127.0.0.0/8 0.0.0.0/8 ::/127"),
        (Scope.PRIVATE, "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16"),
        (Scope.PRIVATE, "192.0.0.0/24 198.18.0.0/15 224.0.0.0/3"),
        (Scope.PUBLIC, "0.0.0.0/0 2000::/3"),
        (Scope.PRIVATE, "::/0"),
    )
    for text in texts.split()
]
_NAT64 = IPv6Network("64:ff9b::/96")


def scope_of(text: str, allowed: Iterable[IPv4Network | IPv6Network] = ()) -> Scope:
    """An address in one of the `allowed` ranges counts as public."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in network for network in allowed):
        return Scope.PUBLIC
    scope = next(scope for network, scope in _RANGES if address in network)
    # No firewall in front of the host guards its own public address from itself.
    return Scope.PRIVATE if scope is Scope.PUBLIC and _is_own(address) else scope


def _is_own(address: IPv4Address | IPv6Address) -> bool:
    """Connecting a datagram socket chooses a source address, and sends nothing."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))
        return ip_address(probe.getsockname()[0]) == address
    return False
