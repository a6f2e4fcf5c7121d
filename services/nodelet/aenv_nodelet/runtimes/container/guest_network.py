"""What the runtime sets inside a guest's own network namespace, which is new after each restore."""

import contextlib
import errno
import os
import socket
from collections.abc import Collection, Iterator

from aenv_envd.system import addresses
from aenv_nodelet.linux.namespaces import in_network
from aenv_nodelet.network import links, netlink
from aenv_nodelet.network.plumbing import set_sysctls
from aenv_nodelet.runtimes.container import layout

LOOPBACK_INDEX = 1
LOOPBACK_MAC = bytes(6)
NOBODYS_MAC = bytes([2, 0, 0, 0, 0, 1])
# On loopback, the kernel keeps one neighbour for all IPv4 addresses.
NEIGHBOURS = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::1"}


def configure(pid: int, first_open_port: int) -> None:
    """Lets any user ping, and bind ports from that one on. The guest cannot set these, or any others."""
    groups = f"{layout.FIRST_ID} {layout.FIRST_ID + layout.ID_COUNT - 1}"
    with _inside(pid):
        set_sysctls({"ipv4/ip_unprivileged_port_start": first_open_port, "ipv4/ping_group_range": groups})


def set_addresses(pid: int, old: Collection[str], new: Collection[str]) -> None:
    with _inside(pid):
        addresses.replace(old, new)


def hold_loopback(pid: int, held: bool) -> None:
    """Has the guest's kernel ignore its own packets, by addressing them to somebody else.

    CRIU saves and restores the two ends of a connection one after the other, while TCP's timers run on.
    A segment that passed in between would be lost from the capture, or reset the connection.
    """
    with _inside(pid):
        connection = links.Links()
    with connection:
        for family, address in NEIGHBOURS.items():
            body = links.NDMSG.pack(family, LOOPBACK_INDEX, links.NUD_PERMANENT, 0, 0)
            body += netlink.attribute(links.NDA_DST, socket.inet_pton(family, address))
            body += netlink.attribute(links.NDA_LLADDR, NOBODYS_MAC if held else LOOPBACK_MAC)
            try:
                flags = netlink.NLM_F_CREATE | netlink.NLM_F_REPLACE
                connection.request("hold the guest's loopback", links.RTM_NEWNEIGH, body, flags)
            except OSError as error:
                if family == socket.AF_INET or error.errno != errno.EAFNOSUPPORT:
                    raise


@contextlib.contextmanager
def _inside(pid: int) -> Iterator[None]:
    namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    try:
        with in_network(namespace):
            yield
    finally:
        os.close(namespace)
