"""A guest's addresses in a private network. For a container, which may not set them, the node runs this."""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Collection

from aenv_envd import guest

_LINK = "eth0"
_NEWADDR, _DELADDR, _NEWROUTE = 20, 21, 24
# A request that is acknowledged, and one that also makes or replaces.
_ASK, _MAKE = 0x5, 0x505
_IFA_ADDRESS, _IFA_LOCAL, _IFA_FLAGS, _NO_PREFIX_ROUTE = 1, 2, 8, 0x200
_RTA_DST, _RTA_OIF, _RTA_GATEWAY, _RTA_PREFSRC = 1, 4, 5, 7
_MAIN_TABLE, _STATIC, _UNICAST = 254, 4, 1
# length, type, flags, sequence number, port
_HEADER = struct.Struct("=IHHII")
# family, prefix length, flags, scope, link
_IFADDRMSG = struct.Struct("=BBBBI")
# family, prefix lengths of destination and source, TOS, table, protocol, scope, type, flags
_RTMSG = struct.Struct("=BBBBBBBBI")
_u32 = struct.Struct("=I").pack


def replace(old: Collection[str], new: Collection[str]) -> None:
    """Each is such as 172.30.0.2/16. Its subnet is reached through the router, so nothing needs ARP."""
    link, router = socket.if_nametoindex(_LINK), socket.inet_aton(guest.ROUTER_ADDRESS)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        for text in [*(it for it in old if it not in new), *new]:
            address, prefix = socket.inet_aton(text.partition("/")[0]), int(text.partition("/")[2])
            head = _IFADDRMSG.pack(socket.AF_INET, prefix, 0, 0, link)
            fields = {_IFA_LOCAL: address, _IFA_ADDRESS: address, _IFA_FLAGS: _u32(_NO_PREFIX_ROUTE)}
            if text not in new:  # its route goes with it
                with contextlib.suppress(_Gone):
                    _request(kernel, _DELADDR, _ASK, head, fields)
                continue
            _request(kernel, _NEWADDR, _MAKE, head, fields)
            subnet = (int.from_bytes(address) >> 32 - prefix << 32 - prefix).to_bytes(4)
            head = _RTMSG.pack(socket.AF_INET, prefix, 0, 0, _MAIN_TABLE, _STATIC, 0, _UNICAST, 0)
            fields = {_RTA_DST: subnet, _RTA_GATEWAY: router, _RTA_PREFSRC: address, _RTA_OIF: _u32(link)}
            _request(kernel, _NEWROUTE, _MAKE, head, fields)


class _Gone(OSError):
    pass


def _request(kernel: socket.socket, kind: int, flags: int, head: bytes, fields: dict[int, bytes]) -> None:
    """Each of the fields has four bytes."""
    body = head + b"".join(struct.pack("=HH", 8, number) + value for number, value in fields.items())
    kernel.send(_HEADER.pack(_HEADER.size + len(body), kind, flags, 0, 0) + body)
    if error := -struct.unpack_from("=i", kernel.recv(4096), _HEADER.size)[0]:
        raise (_Gone if error == errno.EADDRNOTAVAIL else OSError)(error, os.strerror(error))
