"""Building and removing a slot's namespace and links. Everything here blocks in the kernel.

    guest eth0 ── guest [slot's namespace] uplink ── aenv<address> [host]

The slot's end of the uplink has the one address that the slot takes from the pool. The host's end has none,
and is named after that address: the kernel refuses a second link of the name, which is all that nodelets
need to share a pool.
"""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from aenv_core import guest
from aenv_core.egress import Span
from aenv_core.errors import NoCapacity, TimedOut
from aenv_core.tables import LINK_PREFIX
from aenv_nodelet.linux import detached_mounts, mounts
from aenv_nodelet.linux.namespaces import CLONE_NEWNET, in_network, setns, unshare
from aenv_nodelet.network import conntrack, nfqueue, rules
from aenv_nodelet.network.links import Links, add_tap
from aenv_nodelet.network.nftables import Nftables
from aenv_nodelet.network.rules import DOWNLINK, PRIVATE_LINK, UPLINK

_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_HOST_MAC = "02:ae:00:00:00:01"
_UPLINK_MAC = "02:ae:00:00:00:02"
NOBODYS_MAC = "02:ae:00:00:00:ff"
# Nothing has this address. It only gives the default route a neighbour entry that leads to the host's end.
GATEWAY = "169.254.0.1"
# Holds the guest's network, and not the gateway.
_AROUND_GUEST = "169.254.0.16", 28

_SLOT_SYSCTLS = {
    "ipv4/ip_forward": 1,
    # Refusals are not rationed, or a guest would wait for those that were left out.
    "ipv4/icmp_ratemask": 0,
    # ARP from an address that is not the guest's makes no entry in the machine's neighbour table.
    "ipv4/conf/all/arp_ignore": 2,
    # A segment outside the window must not count as invalid, or the refusal would reset a sound connection.
    "netfilter/nf_conntrack_tcp_be_liberal": 1,
    "ipv6/conf/default/disable_ipv6": 1,
}


@contextlib.contextmanager
def opened(path: Path | str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def inside(namespace: Path | str) -> Iterator[None]:
    with opened(namespace) as fd, in_network(fd):
        yield


@contextlib.contextmanager
def inside_new(pin: Path) -> Iterator[None]:
    """Makes a namespace, which lasts while it is mounted on the file `pin`."""
    with opened(_OWN_NAMESPACE) as home:
        unshare(CLONE_NEWNET)
        try:
            mounts.bind(_OWN_NAMESPACE, pin)
            yield
        finally:
            setns(home, CLONE_NEWNET)


def build(
    pin: Path, nftables: Nftables, group: int, candidates: Iterable[str], open_spans: Collection[Span]
) -> str:
    """Returns the address that it took. The slot has no route out until `open_route`."""
    with Links() as host:
        with inside_new(pin):
            set_sysctls(_SLOT_SYSCTLS)
            with opened(_OWN_NAMESPACE) as namespace:
                address, link = _claim(host, namespace, group, candidates)
            nftables.apply(rules.slot_table(address, open_spans))
            with Links() as slot:
                slot.bring_up("lo")
                slot.bring_up(UPLINK)
                uplink = slot.number(UPLINK)
                slot.add_address(uplink, address, 32)
                slot.set_neighbour(uplink, GATEWAY, _HOST_MAC)
        # The link forwards even on a host that is no router.
        set_sysctls({f"ipv4/conf/{link}/forwarding": 1, f"ipv6/conf/{link}/disable_ipv6": 1})
        host.bring_up(link)
        number = host.number(link)
        host.set_neighbour(number, address, _UPLINK_MAC)
        host.route_to(number, address)
    return address


def _claim(host: Links, namespace: int, group: int, candidates: Iterable[str]) -> tuple[str, str]:
    for address in candidates:
        link = LINK_PREFIX + socket.inet_aton(address).hex()
        with contextlib.suppress(FileExistsError):
            host.add_veth(link, _HOST_MAC, UPLINK, _UPLINK_MAC, namespace, group)
            return address, link
    raise NoCapacity("cannot make a sandbox's network: every address of network.pool is in use on this host")


def address_of(pin: Path) -> str | None:
    with unless_gone(), links_of(pin) as slot:
        return slot.address(UPLINK)
    return None


def open_route(pin: Path) -> None:
    with links_of(pin) as slot:
        slot.route_by_default(slot.number(UPLINK), GATEWAY)


def apply_rules(pin: Path, nftables: Nftables, script: str) -> None:
    with inside(pin):
        nftables.apply(script)


def add_queue(pin: Path) -> None:
    with inside(pin):
        nfqueue.add_chain("slot", rules.QUEUE_CHAIN)


def attach_tap(pin: Path, uid: int, held: bool) -> None:
    with inside(pin), Links() as slot:
        add_tap(DOWNLINK, uid)
        _raise_downlink(slot, held)


def attach_container(pin: Path, pid: int, held: bool) -> None:
    with (
        links_of(pin) as slot,
        opened(f"/proc/{pid}/ns/net") as namespace,
        in_network(namespace),
        Links() as container,
    ):
        try:
            slot.add_veth(DOWNLINK, guest.ROUTER_MAC, "eth0", guest.MAC, namespace)
        except FileExistsError:
            # That of an earlier container, whose namespace the kernel has yet to clear away.
            with unless_gone():
                slot.delete(DOWNLINK)
            slot.add_veth(DOWNLINK, guest.ROUTER_MAC, "eth0", guest.MAC, namespace)
        set_sysctls({"ipv6/conf/eth0/disable_ipv6": 1})
        container.bring_up("lo")
        container.bring_up("eth0")
        eth0 = container.number("eth0")
        container.add_address(eth0, guest.ADDRESS, guest.PREFIX_LENGTH)
        container.set_neighbour(eth0, guest.ROUTER_ADDRESS, guest.ROUTER_MAC)
        container.route_by_default(eth0, guest.ROUTER_ADDRESS)
        _raise_downlink(slot, held)
        await_carrier(container, "eth0")


def await_carrier(links: Links, name: str) -> None:
    """For the end of a veth that came up first. It drops what it is given until a kernel worker has seen its
    carrier, and a lost SYN-ACK would cost the first connection a second."""
    for _ in range(20_000):
        if links.get(name).running:
            return
        time.sleep(0.0005)
    raise TimedOut(f"the link {name} of a sandbox did not come up")


def _raise_downlink(slot: Links, held: bool) -> None:
    slot.bring_up(DOWNLINK, guest.ROUTER_MAC)
    downlink = slot.number(DOWNLINK)
    # Before the address, which brings the route.
    slot.set_neighbour(downlink, guest.ADDRESS, NOBODYS_MAC if held else guest.MAC)
    slot.add_address(downlink, guest.ROUTER_ADDRESS, guest.PREFIX_LENGTH)


def unplug(pin: Path) -> None:
    with links_of(pin) as slot:
        slot.discard_unrouted(*_AROUND_GUEST)
        with unless_gone():
            slot.delete(DOWNLINK)


def count_packets(namespace: Path) -> int:
    with inside(namespace):
        table = Path("/proc/thread-self/net/dev").read_text()
    rows = (table.partition(f"{link}:")[2].split() for link in (UPLINK, PRIVATE_LINK))
    return sum(int(counters[1]) + int(counters[9]) for counters in rows if counters)


def set_held(pin: Path, held: bool) -> None:
    """Held frames go to a MAC that is not the guest's, so its kernel ignores them and no sender is told."""
    with unless_gone(), links_of(pin) as slot:
        slot.set_neighbour(slot.number(DOWNLINK), guest.ADDRESS, NOBODYS_MAC if held else guest.MAC)


def forget_connections(pin: Path) -> None:
    with inside(pin):
        conntrack.forget(guest.ADDRESS)


def demolish(pin: Path) -> None:
    """Deletes the uplink by name, since a lingering socket can keep the namespace alive for minutes."""
    with unless_gone(), links_of(pin) as slot:
        # Before the link goes, and with it the claim on the address.
        if slot.get(UPLINK).packets_sent and (address := slot.address(UPLINK)):
            conntrack.forget(address)
        slot.delete(UPLINK)
        slot.delete(PRIVATE_LINK)
    mounts.unmount(pin)
    pin.unlink(missing_ok=True)


def delete_host_links(group: int) -> None:
    with unless_gone(), Links() as host:
        host.delete_group(group)


def links_of(pin: Path) -> Links:
    with inside(pin):
        return Links()


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # No pin; no namespace on it; no link.
        if error.errno not in (errno.ENOENT, errno.EINVAL, errno.ENODEV):
            raise


def set_sysctls(values: Mapping[str, object]) -> None:
    """Sets these, named below /proc/sys/net, in the calling thread's network namespace.

    In the host's /proc, each look-up would pass the entries of every other namespace: a millisecond for each
    few hundred sandboxes. A /proc of its own has none of those.
    """
    proc = detached_mounts.create("proc", [], 0)
    try:
        for name, value in values.items():
            try:
                fd = os.open(f"sys/net/{name}", os.O_WRONLY, dir_fd=proc)
            except FileNotFoundError:
                if name.startswith("ipv6/"):  # a kernel may have been started without IPv6
                    continue
                raise
            with open(fd, "w") as file:
                file.write(str(value))
    finally:
        os.close(proc)
