"""Private networks: which memberships are valid, and which addresses their members get. No I/O."""

import itertools
import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network

from aenv_core.errors import AlreadyExists, InvalidArgument
from aenv_core.v1.sandbox_pb2 import Interface, Membership

DEFAULT_SUBNET = "172.30.0.0/16"
MAX_MEMBERS = 64
MAX_INTERFACES = 8
MAX_ALIASES = 64
# Leaves five addresses for members.
LONGEST_PREFIX = 29

_PRIVATE = [IPv4Network(block) for block in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16")]
_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,127}")
_ALIAS = re.compile(r"(?=.{1,253}$)[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def is_alias(text: str) -> bool:
    return bool(_ALIAS.fullmatch(text))


def parse_subnet(text: str) -> IPv4Network:
    try:
        subnet = IPv4Network(text or DEFAULT_SUBNET)
    except ValueError:
        subnet = None
    if not subnet or subnet.prefixlen > LONGEST_PREFIX or not any(map(subnet.subnet_of, _PRIVATE)):
        raise InvalidArgument(
            f"the subnet {text[:80]!r} is wrong: expected a block such as {DEFAULT_SUBNET}, of at least a "
            f"/{LONGEST_PREFIX}, within {', '.join(map(str, _PRIVATE))}"
        )
    return subnet


def validate(membership: Membership) -> None:
    if not is_name(membership.network):
        raise InvalidArgument(
            f"{membership.network[:80]!r} is not a private network's name: expected 1 to 128 of "
            "[A-Za-z0-9._-], not starting with a dot"
        )
    if (count := len(membership.interfaces)) > MAX_INTERFACES:
        raise InvalidArgument(f"there are {count} interfaces, and the most is {MAX_INTERFACES}")
    subnets = [parse_subnet(interface.subnet) for interface in membership.interfaces]
    for one, other in itertools.combinations(subnets, 2):
        if one.overlaps(other):
            raise InvalidArgument(f"the subnets {one} and {other} of two interfaces overlap")
    for interface, subnet in zip(membership.interfaces, subnets, strict=True):
        if interface.address and _number(interface.address) not in _for_members(subnet):
            raise InvalidArgument(
                f"the address {interface.address[:80]!r} is wrong: expected {subnet[2]} to {subnet[-2]}"
            )
        if (count := len(interface.aliases)) > MAX_ALIASES:
            raise InvalidArgument(f"an interface has {count} aliases, and the most is {MAX_ALIASES}")
        for alias in interface.aliases:
            if not is_alias(alias):
                raise InvalidArgument(
                    f"the alias {alias[:80]!r} is no host name: expected up to 253 characters, in parts of "
                    "1 to 63 of [A-Za-z0-9_-] with dots between"
                )


def assign(wanted: Membership, others: Iterable[Membership], own: Membership | None = None) -> Membership:
    """`wanted`, which is valid, with every subnet and address filled in. A member keeps its `own` ones."""
    others, refusal = list(others), f"cannot join the private network {wanted.network}"
    if len(others) >= MAX_MEMBERS:
        raise AlreadyExists(f"{refusal}: it has {MAX_MEMBERS} members, which is the most")
    theirs = [interface for other in others for interface in other.interfaces]
    taken = {_number(interface.address) for interface in theirs}
    kept = {it.subnet: it.address for it in own.interfaces} if own and own.network == wanted.network else {}
    result = Membership(network=wanted.network)
    for interface in wanted.interfaces:
        subnet = parse_subnet(interface.subnet)
        for used in map(IPv4Network, {it.subnet for it in theirs}):
            if used != subnet and used.overlaps(subnet):
                raise AlreadyExists(f"{refusal}: the subnet {subnet} overlaps a member's, {used}")
        asked = interface.address or kept.get(str(subnet))
        choices = [_number(asked)] if asked else _for_members(subnet)
        if (number := next((it for it in choices if it not in taken), None)) is None:
            raise AlreadyExists(f"{refusal}: {asked or f'every address of {subnet}'} is taken")
        aliases = dict.fromkeys(alias.lower() for alias in interface.aliases)
        result.interfaces.add(subnet=str(subnet), address=str(IPv4Address(number)), aliases=aliases)
    return result


def with_prefix(interface: Interface) -> str:
    """Such as 172.30.0.2/16."""
    return f"{interface.address}/{interface.subnet.partition('/')[2]}"


def _for_members(subnet: IPv4Network) -> range:
    """The first address is left out, as programs take it for a router's."""
    return range(int(subnet[2]), int(subnet[-1]))


def _number(address: str) -> int:
    try:
        return int(IPv4Address(address))
    except ValueError:
        return 0
