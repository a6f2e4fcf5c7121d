"""What an egress policy means: which addresses are open, and which names open more. All of it is pure."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Network, ip_network

from aenv_core.errors import InvalidArgument
from aenv_core.v1.sandbox_pb2 import EgressPolicy

MAX_ENTRIES = 4096
MAX_NAME_LENGTH = 253

# The first and the last of a run of IPv4 addresses.
Span = tuple[int, int]
EVERYTHING: Span = (0, 2**32 - 1)

# 8.8.8.8, the resolver of E2B's sandboxes. Policies written for E2B allow it to mean "let names resolve".
_E2B_RESOLVER = 0x08080808
_DOMAIN = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*(?![0-9]+$)[a-z0-9_-]{1,63}")


@dataclass(frozen=True)
class Egress:
    # Sorted, and apart from one another.
    open: tuple[Span, ...]
    # Lower case, in ASCII, with no final dot.
    domains: frozenset[str]
    # False where the policy denies everything, since a lookup would carry data out.
    resolves_any_name: bool
    # Whether a domain can open an address that is denied. Connections to it must ask for an allowed name.
    checks_names: bool

    def allows_name(self, name: str) -> bool:
        """`*.example.com` stands for the names below example.com at any depth, and not for itself."""
        labels = name.split(".")
        patterns = (".".join(["*", *labels[start:]]) for start in range(1, len(labels) + 1))
        return name in self.domains or not self.domains.isdisjoint(patterns)


def validate(policy: EgressPolicy) -> None:
    """Raises InvalidArgument, naming the entry at fault."""
    compile_policy(policy)


def compile_policy(policy: EgressPolicy, closed: Iterable[Span] = ()) -> Egress:
    """`closed` beats `allow`, which beats `deny` and `deny_all`."""
    allowed, domains = _read(policy.allow, "allow")
    denied, denied_domains = _read(policy.deny, "deny")
    if denied_domains:
        raise InvalidArgument(
            f"cannot deny the domain {min(denied_domains)!r}: only addresses and CIDR blocks can be denied; "
            "deny all traffic and allow the domains that are needed"
        )
    undenied = [] if policy.deny_all else subtract([EVERYTHING], denied)
    closed = list(closed)
    return Egress(
        open=tuple(subtract(undenied + allowed, closed)),
        domains=frozenset(domains),
        resolves_any_name=bool(undenied) or covers(allowed, _E2B_RESOLVER),
        checks_names=bool(domains and subtract([EVERYTHING], undenied + allowed + closed)),
    )


def span(network: IPv4Network) -> Span:
    return int(network.network_address), int(network.broadcast_address)


def covers(spans: Iterable[Span], address: int) -> bool:
    return any(first <= address <= last for first, last in spans)


def subtract(kept: Iterable[Span], removed: Iterable[Span]) -> list[Span]:
    """The addresses in `kept` and not in `removed`, as the fewest spans, sorted."""
    # Sweeps over the points at which the number of spans of either kind changes.
    steps: dict[int, list[int]] = {}
    for kind, spans in enumerate((kept, removed)):
        for first, last in spans:
            steps.setdefault(first, [0, 0])[kind] += 1
            steps.setdefault(last + 1, [0, 0])[kind] -= 1
    result: list[Span] = []
    keeping = removing = 0
    start = None
    for point, (keeps, removes) in sorted(steps.items()):
        keeping += keeps
        removing += removes
        if keeping and not removing:
            start = point if start is None else start
        elif start is not None:
            result.append((start, point - 1))
            start = None
    return result


def _read(entries: Iterable[str], verb: str) -> tuple[list[Span], set[str]]:
    spans, domains = [], set()
    for count, entry in enumerate(entries, 1):
        if count > MAX_ENTRIES:
            raise InvalidArgument(f"cannot {verb} more than {MAX_ENTRIES} destinations in one policy")
        if len(entry) > 2 * MAX_NAME_LENGTH:
            raise InvalidArgument(f"cannot {verb} {entry[:40]!r}...: it is too long for a domain")
        text = entry.removeprefix("\ufeff").strip()  # the first line of a list that the client read
        try:
            network = ip_network(text, strict=False)
        except ValueError:
            domains.add(_domain(text, verb))
            continue
        if isinstance(network, IPv4Network):
            spans.append(span(network))
        elif verb == "allow" and network.prefixlen:
            # Denying IPv6 asks for what is so already, and "::/0" comes beside "0.0.0.0/0" by habit.
            raise InvalidArgument(f"cannot allow {text!r}: sandboxes have no IPv6 route out")
    return spans, domains


def _domain(text: str, verb: str) -> str:
    try:
        name = text.encode("idna").decode().lower().removesuffix(".")
    except UnicodeError:
        name = ""
    if name != "*" and (len(name) > MAX_NAME_LENGTH or not _DOMAIN.fullmatch(name)):
        raise InvalidArgument(
            f"cannot {verb} {text!r}: expected an address, a CIDR block, or a domain such as example.com "
            "or *.example.com, with no scheme, port or path"
        )
    return name
