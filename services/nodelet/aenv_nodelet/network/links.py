"""Links, addresses, routes and neighbours, over rtnetlink(7), and taps.

pyroute2 can do all this, but importing it and each call to it cost many times what the kernel does.
"""

import contextlib
import fcntl
import os
import socket
import struct
from typing import NamedTuple

from aenv_nodelet.network import netlink
from aenv_nodelet.network.netlink import NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, attribute, nested, u32

RTM_NEWLINK, RTM_DELLINK, RTM_GETLINK, RTM_SETLINK = 16, 17, 18, 19
RTM_NEWADDR, RTM_GETADDR, RTM_NEWROUTE, RTM_DELROUTE, RTM_NEWNEIGH = 20, 22, 24, 25, 28

# family, type, index, flags, mask of the flags to change
IFINFOMSG = struct.Struct("=BxHiII")
IFLA_ADDRESS, IFLA_IFNAME, IFLA_LINKINFO, IFLA_STATS64, IFLA_GROUP, IFLA_NET_NS_FD = 1, 3, 18, 23, 27, 28
IFLA_NUM_TX_QUEUES, IFLA_NUM_RX_QUEUES = 31, 32
IFLA_INFO_KIND, IFLA_INFO_DATA, VETH_INFO_PEER = 1, 2, 1
IFF_UP, IFF_RUNNING = 0x1, 0x40
# The start of rtnl_link_stats64: packets received, packets sent
LINK_STATS = struct.Struct("=QQ")

# family, prefix length, flags, scope, index
IFADDRMSG = struct.Struct("=BBBBI")
IFA_LOCAL = 2

# family, prefix lengths of destination and source, TOS, table, protocol, scope, type, flags
RTMSG = struct.Struct("=BBBBBBBBI")
RTA_DST, RTA_OIF, RTA_GATEWAY = 1, 4, 5
RT_TABLE_MAIN, RTPROT_STATIC, RTN_UNICAST, RTN_BLACKHOLE, RTNH_F_ONLINK = 254, 4, 1, 6, 4
RT_SCOPE_UNIVERSE, RT_SCOPE_LINK = 0, 253

# family, index, state, flags, type
NDMSG = struct.Struct("=BxxxiHBB")
NDA_DST, NDA_LLADDR, NUD_PERMANENT = 1, 2, 0x80

SIOCGIFINDEX = 0x8933
# name, index
IFREQ_INDEX = struct.Struct("16si20x")

TUNSETIFF, TUNSETPERSIST, TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
IFF_TUN, IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x2, 0x1000, 0x4000
# name, flags
IFREQ = struct.Struct("16sH22x")

_ANY_LINK = IFINFOMSG.pack(0, 0, 0, 0, 0)
# By default a veth allocates queues for every CPU.
_ONE_QUEUE = attribute(IFLA_NUM_TX_QUEUES, u32(1)) + attribute(IFLA_NUM_RX_QUEUES, u32(1))


class Link(NamedTuple):
    running: bool
    packets_sent: int


def _name(name: str) -> bytes:
    return attribute(IFLA_IFNAME, name.encode() + b"\0")


def _mac(kind: int, mac: str) -> bytes:
    return attribute(kind, bytes.fromhex(mac.replace(":", "")))


def _ip(kind: int, address: str) -> bytes:
    return attribute(kind, socket.inet_aton(address))


class Links(netlink.Netlink):
    def __init__(self) -> None:
        super().__init__(netlink.ROUTE)

    def add_veth(
        self, name: str, mac: str, peer: str, peer_mac: str, peer_namespace: int, group: int = 0
    ) -> None:
        """Raises FileExistsError if either name is taken."""
        far = _name(peer) + _mac(IFLA_ADDRESS, peer_mac) + attribute(IFLA_NET_NS_FD, u32(peer_namespace))
        data = nested(IFLA_INFO_DATA, attribute(VETH_INFO_PEER, _ANY_LINK + far + _ONE_QUEUE))
        near = _name(name) + _mac(IFLA_ADDRESS, mac) + attribute(IFLA_GROUP, u32(group)) + _ONE_QUEUE
        body = _ANY_LINK + near + nested(IFLA_LINKINFO, attribute(IFLA_INFO_KIND, b"veth"), data)
        self.request(f"make the link {name}", RTM_NEWLINK, body, NLM_F_CREATE | NLM_F_EXCL)

    def get(self, name: str) -> Link:
        (reply,) = self.request(f"find the link {name}", RTM_GETLINK, _ANY_LINK + _name(name))
        _, _, _, flags, _ = IFINFOMSG.unpack_from(reply)
        _, sent = LINK_STATS.unpack_from(netlink.attributes(reply, IFINFOMSG.size)[IFLA_STATS64])
        return Link(bool(flags & IFF_RUNNING), sent)

    def number(self, name: str) -> int:
        reply = fcntl.ioctl(self.socket, SIOCGIFINDEX, IFREQ_INDEX.pack(name.encode(), 0))
        return int(IFREQ_INDEX.unpack(reply)[1])

    def address(self, name: str) -> str | None:
        link, wanted = self.number(name), IFADDRMSG.pack(socket.AF_INET, 0, 0, 0, 0)
        for reply in self.request("list addresses", RTM_GETADDR, wanted, netlink.NLM_F_DUMP):
            if IFADDRMSG.unpack_from(reply)[-1] == link:
                return socket.inet_ntoa(netlink.attributes(reply, IFADDRMSG.size)[IFA_LOCAL])
        return None

    def bring_up(self, name: str, mac: str | None = None) -> None:
        body = IFINFOMSG.pack(0, 0, 0, IFF_UP, IFF_UP) + _name(name)
        self.request(f"bring {name} up", RTM_SETLINK, body + (_mac(IFLA_ADDRESS, mac) if mac else b""))

    def delete(self, name: str) -> None:
        self.request(f"delete the link {name}", RTM_DELLINK, _ANY_LINK + _name(name))

    def delete_group(self, group: int) -> None:
        self.request("delete the node's links", RTM_DELLINK, _ANY_LINK + attribute(IFLA_GROUP, u32(group)))

    def add_address(self, link: int, address: str, prefix_length: int) -> None:
        body = IFADDRMSG.pack(socket.AF_INET, prefix_length, 0, 0, link) + _ip(IFA_LOCAL, address)
        self.request(f"add the address {address}", RTM_NEWADDR, body, NLM_F_CREATE | NLM_F_REPLACE)

    def route_to(self, link: int, address: str) -> None:
        self._route(link, 32, RT_SCOPE_LINK, 0, _ip(RTA_DST, address))

    def route_all_to(self, link: int) -> None:
        self._route(link, 0, RT_SCOPE_LINK, 0, b"")

    def route_by_default(self, link: int, gateway: str) -> None:
        self.route_via(link, gateway, "0.0.0.0/0")

    def route_via(self, link: int, gateway: str, block: str) -> None:
        network, _, length = block.partition("/")
        target = _ip(RTA_DST, network) + _ip(RTA_GATEWAY, gateway)
        self._route(link, int(length or 32), RT_SCOPE_UNIVERSE, RTNH_F_ONLINK, target)

    def remove_route(self, block: str) -> None:
        """If there is one."""
        network, _, length = block.partition("/")
        head = RTMSG.pack(socket.AF_INET, int(length or 32), 0, 0, RT_TABLE_MAIN, 0, RT_SCOPE_UNIVERSE, 0, 0)
        with contextlib.suppress(ProcessLookupError):
            self.request("remove a route", RTM_DELROUTE, head + _ip(RTA_DST, network))

    def discard_unrouted(self, network: str, prefix_length: int) -> None:
        """Silently drops packets to the network, unless a longer prefix has a route."""
        head = RTMSG.pack(
            socket.AF_INET,
            prefix_length,
            0,
            0,
            RT_TABLE_MAIN,
            RTPROT_STATIC,
            RT_SCOPE_UNIVERSE,
            RTN_BLACKHOLE,
            0,
        )
        self.request("add a route", RTM_NEWROUTE, head + _ip(RTA_DST, network), NLM_F_CREATE | NLM_F_REPLACE)

    def _route(self, link: int, prefix_length: int, scope: int, flags: int, target: bytes) -> None:
        head = RTMSG.pack(
            socket.AF_INET, prefix_length, 0, 0, RT_TABLE_MAIN, RTPROT_STATIC, scope, RTN_UNICAST, flags
        )
        body = head + target + attribute(RTA_OIF, u32(link))
        self.request("add a route", RTM_NEWROUTE, body, NLM_F_CREATE | NLM_F_REPLACE)

    def set_neighbour(self, link: int, address: str, mac: str) -> None:
        """The entry is permanent. Such entries need no ARP, and escape the machine-wide limit of 1,024."""
        body = NDMSG.pack(socket.AF_INET, link, NUD_PERMANENT, 0, 0) + _ip(NDA_DST, address)
        flags = NLM_F_CREATE | NLM_F_REPLACE
        self.request(f"set the neighbour {address}", RTM_NEWNEIGH, body + _mac(NDA_LLADDR, mac), flags)


def add_tap(name: str, owner: int) -> None:
    """Makes a tap in the thread's namespace, which `owner` may open."""
    fd = os.open("/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(fd, TUNSETIFF, IFREQ.pack(name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR))
        fcntl.ioctl(fd, TUNSETOWNER, owner)
        fcntl.ioctl(fd, TUNSETPERSIST, 1)
    finally:
        os.close(fd)


def open_tun(name: str) -> int:
    """A link of the thread's namespace that passes packets to the descriptor, and outlasts it."""
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, TUNSETIFF, IFREQ.pack(name.encode(), IFF_TUN | IFF_NO_PI))
        fcntl.ioctl(fd, TUNSETPERSIST, 1)
    except OSError:
        os.close(fd)
        raise
    return fd
