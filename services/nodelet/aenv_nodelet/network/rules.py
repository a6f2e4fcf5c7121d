"""The firewall, as nft scripts: one table on the host for the node, and one inside each slot.

A slot's table holds the sandbox's policy, so changing it costs the same however many sandboxes there are.
The host's table holds what only the host knows (its own addresses, and where its NAT sends a packet), and
closes the private ranges a second time against whatever runs in the slot's namespace.

A refusal is a TCP reset or an ICMP error. Only forged and inbound packets, and floods, are dropped.
"""

import hashlib
import socket
from collections.abc import Collection, Iterable
from ipaddress import IPv4Network

from aenv_core import guest
from aenv_core.egress import Egress, Span, span, subtract
from aenv_core.tables import LINK_PREFIX, NetworkSettings
from aenv_core.v1.sandbox_pb2 import Interface
from aenv_nodelet.network.flows import Verdict

# The links of a slot. Only a member of a private network has the third.
UPLINK = "uplink"
DOWNLINK = "guest"
PRIVATE_LINK = "private"

# For each sandbox. The host's connection table is shared, and commonly holds 262,144.
MAX_CONNECTIONS = 4096
NEW_CONNECTIONS_A_SECOND = 500
QUERIES_A_SECOND = 200
QUERY_BURST = 1000
# More for a member, whose programs may look up a peer for every request.
MEMBER_QUERIES_A_SECOND = 2000

# The chain that holds packets for the inspector, and the bits of a mark that hold its verdict.
QUEUE_CHAIN = "held"
VERDICT_BITS = 0xFF
# Versions 1 and 2, and the last draft.
_QUIC_VERSIONS = "{ 0x1, 0x6b3343cf, 0xff00001d }"

PRIVATE_RANGES = (
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",  # carrier-grade NAT, and Alibaba Cloud's metadata
    "127.0.0.0/8",
    "168.63.129.16/32",  # Azure's host agent
    "169.254.0.0/16",  # link-local, and most clouds' metadata
    "172.16.0.0/12",
    "192.0.0.0/24",  # protocol assignments, and Oracle Cloud's metadata
    "192.168.0.0/16",
    "198.18.0.0/15",  # benchmarking, used as a private range
    "224.0.0.0/3",  # multicast, reserved and broadcast
)

_REFUSE = """chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmp type admin-prohibited
    drop
  }"""


def closed_spans(settings: NetworkSettings) -> list[Span]:
    """What no policy opens."""
    private = (span(IPv4Network(block)) for block in PRIVATE_RANGES)
    closed = [*subtract(private, map(span, settings.allow)), span(settings.pool)]
    for block in settings.deny:
        closed += subtract([span(block)], (span(part) for part in settings.allow if part.subnet_of(block)))
    return subtract(closed, [])


def host_table(name: str, group: int, settings: NetworkSettings) -> str:
    """Replaces the node's table. It touches only packets on the links of `group`."""
    allowed = subtract(map(span, settings.allow), [])
    named_alone = subtract((span(block) for block in settings.allow if block.prefixlen == 32), [])
    closed = _elements(closed_spans(settings))
    return f"""{drop_host_table(name)}
table inet {name} {{
  set connections {{ type ipv4_addr; flags dynamic; size 65536; }}
  {_REFUSE}
  chain before_nat {{
    meta nfproto != ipv4 drop
    fib saddr . iif oif missing drop
    ip daddr {closed} goto refuse
    {_rule("ip daddr", named_alone, "fib daddr type local accept")}
    fib daddr type != unicast goto refuse
    fib daddr oif missing goto refuse
  }}
  chain counted {{
    ct state invalid drop
    ct state new add @connections {{ ip saddr ct count over {MAX_CONNECTIONS} }} goto refuse
  }}
  chain to_host {{
    jump counted
    {_rule("ct original ip daddr", allowed, "accept")}
    goto refuse
  }}
  chain outbound {{
    oifname "{LINK_PREFIX}*" goto refuse
    jump counted
    tcp flags syn tcp option maxseg size set rt mtu
    {_rule("ct original ip daddr", allowed, "accept")}
    ip daddr {closed} goto refuse
  }}
  chain prerouting {{
    type filter hook prerouting priority raw;
    iifgroup {group} goto before_nat
  }}
  chain input {{
    type filter hook input priority filter - 1;
    iifgroup {group} goto to_host
  }}
  chain forward {{
    type filter hook forward priority filter - 1;
    iifgroup {group} goto outbound
    oifgroup {group} ct direction reply accept
    oifgroup {group} iifname "{LINK_PREFIX}*" goto refuse
    oifgroup {group} drop
  }}
  chain postrouting {{
    type nat hook postrouting priority srcnat;
    iifgroup {group} masquerade
  }}
}}"""


def drop_host_table(name: str) -> str:
    return f"add table inet {name}\ndelete table inet {name}"


def slot_table(address: str, open_spans: Collection[Span]) -> str:
    """Traffic between the guest and the nodelet is not tracked, so no flood can crowd it out."""
    return f"""table ip slot {{
  set admitted {{ type ipv4_addr; }}
  {_REFUSE}
  chain egress {{
    {_rule("ct original ip daddr", open_spans, "accept")}
  }}
  chain prerouting {{
    type filter hook prerouting priority raw;
    iifname "{DOWNLINK}" ip saddr != {guest.ADDRESS} drop
    iifname "{DOWNLINK}" ip daddr {guest.ROUTER_ADDRESS} notrack
  }}
  chain input {{
    type filter hook input priority filter;
    iifname "lo" accept
    iifname "{UPLINK}" drop
    ip daddr != {guest.ROUTER_ADDRESS} goto refuse
    tcp flags & (syn | ack) != syn accept
    udp dport 53 limit rate {QUERIES_A_SECOND}/second burst {QUERY_BURST} packets accept
    tcp dport 53 limit rate {QUERIES_A_SECOND // 20}/second burst {QUERY_BURST // 10} packets accept
    icmp type echo-request accept
    goto refuse
  }}
  chain output {{
    type filter hook output priority raw;
    tcp flags rst accept
    meta l4proto icmp accept
    oifname "{UPLINK}" drop
    notrack
  }}
  chain forward {{
    type filter hook forward priority filter;
    ct state new jump opening
    ct state != invalid jump egress
    goto refuse
  }}
  chain opening {{
    iifname != "{DOWNLINK}" drop
    tcp flags & (syn | ack) != syn goto refuse
    limit rate over {NEW_CONNECTIONS_A_SECOND}/second burst {2 * MAX_CONNECTIONS} packets drop
  }}
  chain postrouting {{
    type nat hook postrouting priority srcnat;
    oifname "{UPLINK}" snat to {address}
  }}
}}"""


def membership(interfaces: Collection[Interface], *, is_first: bool) -> str:
    """Packets among members are not tracked, so their connections hold in whichever slot a guest wakes.

    No egress policy applies to them. A member's address is good for nothing else but its name server.
    """
    router = guest.ROUTER_ADDRESS
    passing = "\n".join(
        f"""iifname "{PRIVATE_LINK}" ip saddr {it.subnet} ip daddr {it.address} notrack accept
    iifname "{DOWNLINK}" ip saddr {it.address} ip daddr {{ {it.subnet}, {router} }} notrack accept
    iifname "{DOWNLINK}" ip saddr {it.address} goto refuse
    iifname "{DOWNLINK}" ip daddr {it.subnet} goto refuse"""
        for it in interfaces
    )
    rate = f"{MEMBER_QUERIES_A_SECOND}/second burst {5 * MEMBER_QUERIES_A_SECOND} packets"
    hooks = f"""insert rule ip slot prerouting jump member
insert rule ip slot forward ct state untracked oifname != "{UPLINK}" accept
insert rule ip slot input iifname "{DOWNLINK}" ip daddr {router} udp dport 53 limit rate {rate} accept"""
    return f"""add chain ip slot member
flush chain ip slot member
table ip slot {{
  chain member {{
    {passing}
    iifname "{PRIVATE_LINK}" drop
  }}
}}
{hooks if is_first else ""}"""


def policy_mark(egress: Egress) -> int:
    """Marks the connections that this policy has let through. It is never 0, and has no `VERDICT_BITS`."""
    digest = hashlib.sha256(repr((egress.open, sorted(egress.domains))).encode()).digest()
    return (int.from_bytes(digest[:3]) or 1) << 8


def replace_policy(egress: Egress, admitted: set[int]) -> str:
    """Each connection is judged again at its next packet, either way, and stops if it is now forbidden.

    One that passes is marked, so it goes on when its address later drops out of `admitted` for want of room.
    """
    mark = policy_mark(egress)
    return f"""{_by_name(mark) if egress.checks_names else ""}
flush chain ip slot egress
flush set ip slot admitted
table ip slot {{
  chain egress {{
    {_rule("ct original ip daddr", egress.open, f"ct mark set {mark} accept")}
    {"goto by_name" if egress.checks_names else ""}
  }}
}}
{readmit(set(), admitted)}"""


def _by_name(mark: int) -> str:
    """The rules for addresses that only a domain opens. A packet that they do not decide is refused.

    A packet goes to the inspector with its connection's mark, and comes through again with the verdict's.
    A guest cannot mark a packet: the kernel clears marks between namespaces.
    """
    guests, both = mark | Verdict.SHOW_GUESTS, mark | Verdict.SHOW_BOTH
    passing = f"{{ {mark}, {guests}, {both} }}"
    chains = ("by_name", "segment", "pass_if_empty")
    fresh = "\n".join(f"{verb} chain ip slot {chain}" for chain in chains for verb in ("add", "flush"))
    empty = "\n".join(f"tcp doff {words} ip length {20 + 4 * words} accept" for words in range(5, 16))
    return f"""{fresh}
table ip slot {{
  chain pass_if_empty {{
    {empty}
  }}
  chain segment {{
    meta mark {passing} ct mark set meta mark accept
    meta mark {mark | Verdict.REFUSE} goto refuse
    meta mark != 0 drop
    ct mark {mark} tcp flags & syn == 0 accept
    ct mark != {passing} ct original ip daddr != @admitted goto refuse
    iifname "{DOWNLINK}" tcp flags & (syn | ack) == syn ct mark set {both} jump pass_if_empty
    ct mark {passing} iifname "{DOWNLINK}" tcp flags & (fin | syn | rst | urg) == 0 jump pass_if_empty
    ct mark {passing} iifname "{UPLINK}" tcp flags & (syn | rst) == rst accept
    ct mark {guests} iifname "{UPLINK}" tcp flags & syn == 0 accept
    meta mark set ct mark goto {QUEUE_CHAIN}
  }}
  chain by_name {{
    meta l4proto tcp goto segment
    meta l4proto != {{ udp, icmp }} goto refuse
    iifname "{DOWNLINK}" udp dport 443 goto refuse
    iifname "{DOWNLINK}" udp length >= 1208 @th,64,8 >= 0x80 @th,72,32 {_QUIC_VERSIONS} goto refuse
    ct mark {passing} accept
    ct state related ct original ip daddr @admitted accept
    ct original ip daddr @admitted ct mark set {mark} accept
  }}
}}"""


def readmit(before: set[int], after: set[int]) -> str:
    changes = (("delete", before - after), ("add", after - before))
    return "\n".join(
        f"{verb} element ip slot admitted {_elements((address, address) for address in addresses)}"
        for verb, addresses in changes
        if addresses
    )


def _rule(field: str, spans: Collection[Span], verdict: str) -> str:
    return f"{field} {_elements(spans)} {verdict}" if spans else ""


def _elements(spans: Iterable[Span]) -> str:
    texts = (_dotted(a) if a == b else f"{_dotted(a)}-{_dotted(b)}" for a, b in spans)
    return f"{{ {', '.join(texts)} }}"


def _dotted(address: int) -> str:
    return socket.inet_ntoa(address.to_bytes(4))
