"""Making, using, re-adopting and removing slots."""

import asyncio
import fcntl
import os
import resource
import signal
import socket
import subprocess
import threading

import pytest

from aenv_core import guest as constants
from aenv_core.errors import NoCapacity
from aenv_core.v1.sandbox_pb2 import EgressPolicy
from aenv_nodelet.linux import mounts
from aenv_nodelet.network import conntrack, links, plumbing
from tests.framework.internet import API, EXAMPLE, GATEWAY, HOST, OTHER, PRIVATE, ip
from tests.framework.waiting import eventually
from tests.network.guests import FakeGuest, echoes, exchange, receive, tracked


def on_host():
    tables = subprocess.run(["nft", "list", "tables"], capture_output=True, text=True, check=True).stdout
    pins = {path for path in mounts.mount_points() if path.name == "namespace" and path.parts[1] != "run"}
    return {name for _, name in socket.if_nameindex()}, set(tables.splitlines()), pins


async def accept(listener):
    return await asyncio.get_running_loop().sock_accept(listener)


async def test_guests_share_one_address_and_the_nodelet_reaches_each(node):
    guests = await asyncio.gather(*(node.guest(unset=True) for _ in range(4)))
    for guest in guests:
        assert f"{constants.ADDRESS}/30" in guest.run("ip", "address")
        assert constants.MAC in guest.run("ip", "link")
        listener = guest.listen(8000)
        with await guest.slot.connect(8000) as outer:
            inner, (peer, _) = await accept(listener)
            assert peer == constants.ROUTER_ADDRESS
            assert outer.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            with inner:
                inner.send(guest.id.encode())
                assert await receive(outer) == guest.id.encode()
        with pytest.raises(ConnectionRefusedError):
            await guest.slot.connect(8001)


async def test_connecting_fails_at_once_when_the_guests_link_is_gone(node):
    guest = await node.guest()
    guest.run("ip", "link", "delete", "eth0")
    with pytest.raises(OSError, match="address"):
        await guest.slot.connect(8000)


async def test_no_hop_waits_for_arp(internet, node):
    guest = await node.guest()
    assert await guest.reaches(EXAMPLE)
    with plumbing.inside(guest.slot.namespace):
        entries = subprocess.check_output(["ip", "neighbour"], text=True)
    entries += guest.run("ip", "neighbour")
    entries += subprocess.check_output(["ip", "neighbour", "show", guest.slot.address], text=True)
    assert [line.split()[-1] for line in entries.splitlines()] == ["PERMANENT"] * 4


async def test_the_internet_sees_the_hosts_address(internet, node):
    guest = await node.guest()
    assert b"200 OK" in await exchange(await guest.connect(EXAMPLE, 80), b"GET / HTTP/1.0\r\n\r\n")
    assert internet.requests == [(HOST, EXAMPLE)]
    assert await guest.reaches(EXAMPLE, kind=socket.SOCK_DGRAM)


async def test_a_host_link_with_a_small_mtu_carries_large_transfers(internet, node):
    ip("link set wan mtu 1300")
    connection = await (await node.guest()).connect(EXAMPLE)
    await asyncio.get_running_loop().sock_sendall(connection, bytes(50_000))
    received = 0
    while received < 50_000:
        received += len(await receive(connection))
    assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) <= 1260


async def test_a_tap_carries_a_machines_frames(internet, node):
    slot = await node.network.acquire("machine")
    name = await slot.attach_tap(uid=12345)
    await slot.set_policy(EgressPolicy())
    guest = FakeGuest(slot, "machine")
    node.guests.append(guest)

    def open_tap(name):
        fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(fd, links.TUNSETIFF, links.IFREQ.pack(name.encode(), links.IFF_TAP | links.IFF_NO_PI))
        return fd

    # The test stands in for the VMM, and copies frames between the slot's tap and the guest's device.
    with plumbing.inside(slot.namespace):
        assert "user 12345" in subprocess.check_output(["ip", "-details", "link", "show", name], text=True)
        outer = open_tap(name)
    with guest.entered():
        inner = open_tap("eth0")
        ip(
            f"link set eth0 address {constants.MAC} up",
            f"address add {constants.ADDRESS}/30 dev eth0",
            f"route add default via {constants.ROUTER_ADDRESS}",
        )
    loop = asyncio.get_running_loop()
    loop.add_reader(outer, lambda: os.write(inner, os.read(outer, 65536)))
    loop.add_reader(inner, lambda: os.write(outer, os.read(inner, 65536)))
    try:
        guest.listen(8000)
        (await slot.connect(8000)).close()
        assert await guest.resolve("example.test") == [EXAMPLE]
        assert await guest.reaches(EXAMPLE)
        assert not await guest.reaches(PRIVATE)
        assert constants.ROUTER_MAC in guest.run("ip", "neighbour")
    finally:
        for fd in (outer, inner):
            loop.remove_reader(fd)
            os.close(fd)


async def test_a_second_container_takes_the_place_of_one_that_failed(node):
    first = await node.guest()
    second = FakeGuest(first.slot, first.id)
    node.guests.append(second)
    await second.slot.attach_container(second.pid)
    second.listen(8000)
    (await second.slot.connect(8000)).close()


async def test_held_packets_arrive_once_they_are_let_through(node):
    guest = await node.guest()
    listener = guest.listen(8000)
    with await guest.slot.connect(8000) as outer, (await accept(listener))[0] as inner:
        guest.slot.hold()
        guest.slot.hold()
        outer.send(b"during the dump")
        retransmits = lambda: outer.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 3)[2]  # noqa: E731
        await eventually(retransmits, "the sender has tried again")
        with pytest.raises(BlockingIOError):
            inner.recv(100)
        guest.slot.let_through()
        guest.slot.let_through()
        assert await receive(inner) == b"during the dump"


async def test_rules_hold_while_the_nodelet_is_down_and_the_next_takes_over(internet, node):
    policy = {"deny_all": True, "allow": [OTHER, "*.test"]}
    guest = await node.guest(**policy)
    await guest.resolve("example.test")
    connection = await guest.connect(EXAMPLE)
    assert await exchange(connection, b"no name\n") == b"no name\n"

    await node.network.detach()
    assert await echoes(connection)
    assert await guest.reaches(OTHER)
    assert not await guest.reaches(API)
    with pytest.raises(ConnectionRefusedError):
        await guest.resolve("example.test")

    guest.slot.hold()
    await node.start()
    assert node.network.slot_ids() == [guest.id]
    guest.slot = await node.network.adopt(guest.id)
    assert not await guest.reaches(API)
    await guest.set_policy(**policy)
    assert await echoes(connection)
    assert await guest.reaches(EXAMPLE)
    assert await guest.resolve("api.example.test") == [API]
    assert await guest.reaches(API)

    await node.network.detach()
    await node.start()
    guest.slot = await node.network.adopt(guest.id)
    await guest.set_policy()
    assert await guest.reaches(GATEWAY)


async def test_the_next_nodelet_loads_a_slots_rules_only_if_they_may_have_changed(
    internet, node, monkeypatch
):
    policy, apply, loads = {"deny_all": True, "allow": [OTHER]}, plumbing.apply_rules, []
    guest = await node.guest(**policy)

    def apply_and_crash(*arguments):
        apply(*arguments)
        raise OSError("the nodelet dies here")

    async def restart():
        monkeypatch.setattr(plumbing, "apply_rules", lambda *it: loads.append(apply(*it)))
        await node.network.detach()
        await node.start()
        guest.slot = await node.network.adopt(guest.id)
        await guest.set_policy(**policy)
        assert (await guest.reaches(OTHER), await guest.reaches(API)) == (True, False)

    await restart()
    assert not loads

    monkeypatch.setattr(plumbing, "apply_rules", apply_and_crash)
    with pytest.raises(OSError, match="dies here"):
        await guest.set_policy()
    await restart()
    assert len(loads) == 1


@pytest.mark.parametrize("lost", ["record", "mount", "pin", "link"])
async def test_a_half_made_slot_is_not_adopted_and_can_be_released(node, lost):
    before = on_host()
    slot = await node.network.acquire("broken")
    await node.network.detach()
    if lost == "record":
        slot.namespace.with_name("record.json").unlink()
    elif lost == "link":
        ip(f"link delete aenv{socket.inet_aton(slot.address).hex()}")
    else:
        mounts.unmount(slot.namespace)
    if lost == "pin":
        slot.namespace.unlink()

    await node.start()
    assert await node.network.adopt("broken") is None
    assert await node.network.adopt("never") is None
    await asyncio.gather(*(node.network.release(name) for name in ("broken", "broken", "never")))
    assert node.network.slot_ids() == []
    await eventually(lambda: on_host() == before, "the slot is gone")


async def test_a_cancelled_acquire_leaves_nothing(node):
    before = on_host()
    tasks = [asyncio.create_task(node.network.acquire(f"slot{number}")) for number in range(6)]
    await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)
    assert node.network.slot_ids() == []
    assert on_host() == before


async def test_closing_leaves_nothing_though_sockets_linger(start_node):
    before = on_host()
    node = await start_node()
    guest = await node.guest()
    guest.listen(8000)
    with await guest.slot.connect(8000):
        await node.network.close()
        node.network = None
        assert on_host() == before
        assert list(node.run.iterdir()) == []
        guest.slot.let_through()


async def test_nodes_share_a_pool_to_its_last_address(internet, start_node):
    one, two = await start_node(pool="10.213.0.0/30"), await start_node(pool="10.213.0.0/30")
    guests = await asyncio.gather(one.guest(), two.guest(), one.guest(), two.guest())
    assert len({guest.slot.address for guest in guests}) == 4
    with pytest.raises(NoCapacity, match=r"network\.pool"):
        await one.guest()
    assert len(one.network.slot_ids()) == 2
    assert all([await guest.reaches(EXAMPLE) for guest in guests])

    await one.network.close()
    one.network = None
    assert await guests[1].reaches(EXAMPLE)
    assert await (await two.guest()).reaches(EXAMPLE)


@pytest.mark.parametrize("older_kernel", [False, True])
async def test_the_next_tenant_of_an_address_inherits_no_connection(
    internet, start_node, monkeypatch, older_kernel
):
    if older_kernel:
        monkeypatch.setattr(conntrack, "_flush", lambda *_: False)
    node, other = await start_node(pool="10.213.0.7/32"), await start_node(pool="10.214.0.0/24")
    first, bystander = await node.guest(), await other.guest()
    for guest in (first, bystander):
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            assert await echoes(await guest.connect(EXAMPLE, kind=kind))
    assert tracked("10.213.0.7") == 2

    await node.network.release(first.id)
    second = await node.guest()
    assert second.slot.address == "10.213.0.7"
    assert tracked("10.213.0.7") == 0
    assert tracked(bystander.slot.address) == 2
    assert await second.reaches(EXAMPLE)


async def test_slots_are_made_with_over_1024_descriptors_open(internet, start_node):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    taken = [os.open("/dev/null", os.O_RDONLY) for _ in range(1024)]
    try:
        assert await (await (await start_node()).guest(deny=[API])).reaches(EXAMPLE)
    finally:
        for fd in taken:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_the_process_that_loads_rules_is_replaced_and_ends_with_the_network(internet, start_node):
    def loaders():
        found = subprocess.run(
            ["pgrep", "-P", str(os.getpid()), "-f", "nftables_loader"], capture_output=True
        )
        return [int(pid) for pid in found.stdout.split()]

    node = await start_node()
    (loader,) = loaders()
    os.kill(loader, signal.SIGSTOP)
    assert not await (await node.guest(deny=[API])).reaches(API)
    assert loaders() == [loader]
    os.kill(loader, signal.SIGKILL)
    os.waitid(os.P_PID, loader, os.WEXITED | os.WNOWAIT)
    assert not await (await node.guest(deny=[API])).reaches(API)
    await node.network.close()
    node.network = None
    assert loaders() == []


async def test_a_fork_of_128_costs_two_descriptors_a_slot_and_no_task(node):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    before, tasks, threads = descriptors(), len(asyncio.all_tasks()), threading.active_count()
    names = [f"child{number}" for number in range(128)]
    slots = await asyncio.gather(*map(node.network.acquire, names))
    await asyncio.gather(*(slot.set_policy(EgressPolicy()) for slot in slots))
    assert len({slot.address for slot in slots}) == 128
    await eventually(lambda: descriptors() <= before + 2 * 128 + 2, "the spare descriptors are closed")
    assert len(asyncio.all_tasks()) == tasks
    assert threading.active_count() <= threads + 6

    await asyncio.gather(*map(node.network.release, names))
    await eventually(lambda: descriptors() <= before + 2, "every descriptor is closed")
