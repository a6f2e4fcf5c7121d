"""Forgetting the host's tracked connections from one address, over ctnetlink."""

import contextlib
import socket

from aenv_nodelet.network import netlink
from aenv_nodelet.network.netlink import attribute, nested, u32

IPCTNL_MSG_CT_GET, IPCTNL_MSG_CT_DELETE = 0x101, 0x102
# family, version, resource
NFGENMSG = bytes([socket.AF_INET, 0, 0, 0])
CTA_TUPLE_ORIG, CTA_ZONE, CTA_FILTER = 1, 18, 25
CTA_TUPLE_IP, CTA_IP_V4_SRC = 1, 1
CTA_FILTER_ORIG_FLAGS, CTA_FILTER_FLAG_IP_SRC = 1, 0x1


def forget(source: str) -> None:
    """Walks the kernel's whole table, which takes milliseconds however empty it is."""
    address = socket.inet_aton(source)
    wanted = nested(CTA_TUPLE_ORIG, nested(CTA_TUPLE_IP, attribute(CTA_IP_V4_SRC, address)))
    wanted += nested(CTA_FILTER, attribute(CTA_FILTER_ORIG_FLAGS, u32(CTA_FILTER_FLAG_IP_SRC)))
    with netlink.Netlink(netlink.NETFILTER) as kernel:
        for entry in kernel.request(
            "list tracked connections", IPCTNL_MSG_CT_GET, NFGENMSG + wanted, netlink.NLM_F_DUMP
        ):
            fields = netlink.attributes(entry, len(NFGENMSG))
            addresses = netlink.attributes(netlink.attributes(fields[CTA_TUPLE_ORIG])[CTA_TUPLE_IP])
            # A kernel that ignored the filter must not cost the host its own connections.
            if addresses.get(CTA_IP_V4_SRC) != address:
                continue
            key = nested(CTA_TUPLE_ORIG, fields[CTA_TUPLE_ORIG])
            if CTA_ZONE in fields:
                key += attribute(CTA_ZONE, fields[CTA_ZONE])
            with contextlib.suppress(FileNotFoundError):
                kernel.request("forget a connection", IPCTNL_MSG_CT_DELETE, NFGENMSG + key)
