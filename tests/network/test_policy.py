"""Egress policies at work in the kernel."""

import asyncio
import socket
from ipaddress import IPv4Address

import pytest

from aenv_core.egress import MAX_ENTRIES
from aenv_core.errors import InvalidArgument
from aenv_core.v1.sandbox_pb2 import EgressPolicy
from aenv_nodelet.network import firewall
from aenv_nodelet.network.nftables import Nftables
from tests.framework.internet import API, ECHO_PORT, EXAMPLE, NAME_SERVER, OTHER, PRIVATE
from tests.network.guests import echoes, receive


async def reachable(guest):
    return {address for address in (EXAMPLE, API, OTHER) if await guest.reaches(address)}


async def test_nothing_leaves_before_the_first_policy(internet, node):
    guest = await node.guest(unset=True)
    assert await reachable(guest) == set()
    assert await guest.resolve("example.test") == "REFUSED"
    assert internet.queries == []


async def test_addresses_and_blocks_with_allow_beating_deny(internet, node):
    guest = await node.guest()
    for policy, expected in [
        ({"deny_all": True}, set()),
        ({"deny": ["0.0.0.0/0"], "allow": [API]}, {API}),
        ({"deny": ["203.0.113.0/24"]}, {OTHER}),
        ({"deny": [API, OTHER], "allow": ["203.0.113.0/24"]}, {EXAMPLE, API}),
        ({}, {EXAMPLE, API, OTHER}),
    ]:
        await guest.set_policy(**policy)
        assert await reachable(guest) == expected, policy


async def test_the_default_policy_loads_no_rules(internet, node, monkeypatch):
    guest = await node.guest(unset=True)
    with monkeypatch.context() as patch:
        patch.setattr(Nftables, "apply", pytest.fail)
        await guest.set_policy()
    assert await guest.reaches(EXAMPLE)


async def test_a_new_policy_stops_the_connections_that_it_forbids(internet, node):
    guest = await node.guest(deny=[OTHER])
    kinds = (socket.SOCK_STREAM, socket.SOCK_DGRAM)
    kept = [await guest.connect(EXAMPLE, kind=kind) for kind in kinds]
    cut = [await guest.connect(API, kind=kind) for kind in kinds]
    assert all([await echoes(connection) for connection in kept + cut])
    await guest.set_policy(deny=[API])
    assert [await echoes(connection) for connection in kept + cut] == [True, True, False, False]


async def test_a_forbidden_server_can_send_no_more(internet, node):
    with internet.namespace.entered():
        listener = socket.create_server((API, 9000))
    guest = await node.guest()
    download = await guest.connect(API, 9000)
    with listener, listener.accept()[0] as server:
        server.setblocking(False)
        await guest.set_policy(deny=[API])
        server.send(b"the solution")
        with pytest.raises(ConnectionResetError):
            await receive(server)
    with pytest.raises((BlockingIOError, ConnectionResetError)):
        download.recv(100)


async def test_no_packet_slips_out_while_policies_change(internet, node):
    guest = await node.guest(unset=True)
    with internet.namespace.entered():
        listener = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    listener.bind(("", 9000))
    sender = guest.open(socket.SOCK_DGRAM)

    async def change():
        for number in range(20):
            await guest.set_policy(deny=[OTHER, f"192.0.2.{100 + number}"])

    with listener:
        changing = asyncio.create_task(change())
        while not changing.done():
            sender.sendto(b"forbidden", (OTHER, 9000))
            await asyncio.sleep(0)
        await changing
        sender.sendto(b"allowed", (EXAMPLE, 9000))
        assert await receive(listener) == b"allowed"


async def test_a_bad_policy_changes_nothing_and_the_largest_loads(internet, node):
    guest = await node.guest(deny=[API])
    with pytest.raises(InvalidArgument, match="flush ruleset"):
        await guest.set_policy(allow=["1.1.1.1 }; flush ruleset"])
    assert await reachable(guest) == {EXAMPLE, OTHER}

    apart = [str(IPv4Address("11.0.0.0") + 2 * number) for number in range(MAX_ENTRIES - 1)]
    await guest.set_policy(deny_all=True, allow=[*apart, API])
    assert await reachable(guest) == {API}


async def test_a_domain_opens_the_addresses_that_it_resolves_to(internet, node):
    guest = await node.guest(deny_all=True, allow=["Example.test"])
    assert await reachable(guest) == set()
    assert await guest.resolve("eXample.TEST") == [EXAMPLE]
    assert await guest.resolve("api.example.test") == "REFUSED"
    assert await reachable(guest) == {EXAMPLE}
    assert await reachable(await node.guest(deny_all=True, allow=["example.test"])) == set()


async def test_a_wildcard_covers_names_below_it_and_follows_cnames(internet, node):
    guest = await node.guest(deny_all=True, allow=["*.example.test"])
    assert await guest.resolve("example.test") == "REFUSED"
    assert await guest.resolve("v2.api.example.test", over_tcp=True) == [API]
    assert await guest.resolve("cdn.example.test") == [OTHER]
    assert await reachable(guest) == {API, OTHER}


async def test_a_domain_beats_a_denied_block_but_opens_no_private_range(internet, node):
    guest = await node.guest(deny=["203.0.113.0/24"], allow=["*.example.test"])
    for name in ("example.test", "api.example.test", "private.example.test"):
        await guest.resolve(name)
    assert await reachable(guest) == {API, OTHER}
    assert not await guest.reaches(PRIVATE)
    assert guest.slot.admissions == [f"api.example.test={API}"]


async def test_dns_carries_nothing_out_when_all_is_denied(internet, node):
    guest = await node.guest(deny_all=True, allow=["*.example.test", OTHER])
    for name in ("secret.other.test", "secret\\.example.test", "secretexample.test"):
        assert await guest.resolve(name) == "REFUSED"
        assert await guest.resolve(name, over_tcp=True) == "REFUSED"
    assert not await guest.reaches(NAME_SERVER, 53)
    assert internet.queries == []


async def test_narrowing_to_a_domain_in_use_interrupts_nothing_and_dropping_it_does(internet, node):
    guest = await node.guest()
    await guest.resolve("example.test")
    await guest.resolve("other.test")
    connection = await guest.connect(EXAMPLE)

    await guest.set_policy(deny_all=True, allow=["example.test"])
    assert await echoes(connection)
    assert await reachable(guest) == {EXAMPLE}

    await guest.set_policy(deny_all=True, allow=["other.test"])
    assert not await echoes(connection)
    assert await reachable(guest) == {OTHER}


async def test_a_restored_guest_can_use_the_answers_that_it_cached(internet, node):
    parent = await node.guest(deny_all=True, allow=["example.test", "other.test"])
    await parent.resolve("example.test")
    await parent.resolve("other.test")
    child = await node.guest(unset=True)
    await child.slot.set_policy(EgressPolicy(deny_all=True, allow=["example.test"]), parent.slot.admissions)
    assert await reachable(child) == {EXAMPLE}


async def test_a_restored_guests_old_connections_are_reset(internet, node):
    guest = await node.guest()
    stale = guest.open()
    # How CRIU brings a connection back: established, with no handshake.
    tcp_repair = 19
    stale.setsockopt(socket.IPPROTO_TCP, tcp_repair, 1)
    stale.connect((EXAMPLE, ECHO_PORT))
    stale.setsockopt(socket.IPPROTO_TCP, tcp_repair, 0)
    with pytest.raises(ConnectionResetError):
        await receive(stale)


async def test_old_answers_make_room_for_new_and_their_connections_go_on(internet, node, monkeypatch):
    monkeypatch.setattr(firewall, "MAX_ANSWERS", 2)
    guest = await node.guest(deny_all=True, allow=["*.test"])
    await guest.resolve("example.test")
    connection = await guest.connect(EXAMPLE)
    await asyncio.gather(guest.resolve("api.example.test"), guest.resolve("other.test"))
    assert await reachable(guest) == {API, OTHER}
    assert await echoes(connection)
    await guest.resolve("example.test")
    assert await guest.reaches(EXAMPLE)
