"""Forgetting the host's tracked connections from one address, over ctnetlink."""

import contextlib
import errno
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
    with netlink.Netlink(netlink.NETFILTER) as kernel:
        if not _flush(kernel, source):
            for key in keys(kernel, source):
                with contextlib.suppress(FileNotFoundError):
                    kernel.request("forget a connection", IPCTNL_MSG_CT_DELETE, NFGENMSG + key)


def keys(kernel: netlink.Netlink, source: str) -> list[bytes]:
    """Slow: a listing locks every bucket of the machine's table, empty or not."""
    found = []
    for entry in kernel.request("list connections", IPCTNL_MSG_CT_GET, _from(source), netlink.NLM_F_DUMP):
        fields = netlink.attributes(entry, len(NFGENMSG))
        addresses = netlink.attributes(netlink.attributes(fields[CTA_TUPLE_ORIG])[CTA_TUPLE_IP])
        # A kernel that ignored the filter must not cost the host its own connections.
        if addresses.get(CTA_IP_V4_SRC) == socket.inet_aton(source):
            zone = attribute(CTA_ZONE, fields[CTA_ZONE]) if CTA_ZONE in fields else b""
            found.append(nested(CTA_TUPLE_ORIG, fields[CTA_TUPLE_ORIG]) + zone)
    return found


def _flush(kernel: netlink.Netlink, source: str) -> bool:
    """False on an older kernel, which takes the filter for an incomplete key and refuses it."""
    try:
        kernel.request("forget connections", IPCTNL_MSG_CT_DELETE, _from(source))
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _from(source: str) -> bytes:
    address = nested(CTA_TUPLE_IP, attribute(CTA_IP_V4_SRC, socket.inet_aton(source)))
    compared = attribute(CTA_FILTER_ORIG_FLAGS, u32(CTA_FILTER_FLAG_IP_SRC))
    return NFGENMSG + nested(CTA_TUPLE_ORIG, address) + nested(CTA_FILTER, compared)
