"""The name server at the router's address."""

import asyncio
import os
import random
import socket

import dns.edns
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rrset
import pytest

from aenv_core.guest import ROUTER_ADDRESS
from aenv_nodelet.network import dns_wire, name_server, resolvers
from tests.framework.internet import EXAMPLE, GATEWAY, NAME_SERVER, resolv_conf
from tests.framework.waiting import eventually
from tests.network.guests import receive


@pytest.fixture
def silent_resolver(host):
    with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as resolver:
        resolver.bind(("127.0.0.54", 53))
        yield resolver


@pytest.mark.parametrize("over_tcp", [False, True])
async def test_names_resolve(internet, node, over_tcp):
    guest = await node.guest()
    assert await guest.resolve("example.test", over_tcp=over_tcp) == [EXAMPLE]
    assert await guest.resolve("missing.test", over_tcp=over_tcp) == "NXDOMAIN"
    assert (await guest.ask("example.test", "AXFR", over_tcp=over_tcp)).rcode() == dns.rcode.REFUSED


async def test_the_c_library_resolves_through_the_node(internet, start_node):
    guest = await (await start_node(dns_servers=[NAME_SERVER])).guest()
    internet.resolv_conf.write_text(f"nameserver {ROUTER_ADDRESS}\n")
    assert EXAMPLE in await asyncio.to_thread(guest.run, "getent", "ahosts", "example.test")


async def test_a_large_answer_is_truncated_over_udp_and_whole_over_tcp(internet, node):
    internet.names["many.test"] = many = sorted(f"192.0.2.{number}" for number in range(100, 150))
    guest = await node.guest()
    assert (await guest.ask("many.test")).flags & dns.flags.TC
    assert await guest.resolve("many.test", use_edns=0, payload=4096) == many
    assert await guest.resolve("many.test", over_tcp=True) == many


async def test_a_resolver_on_the_hosts_loopback_serves_and_changes_are_followed(internet, node):
    guest = await node.guest()
    assert await guest.resolve("example.test") == [EXAMPLE]
    internet.resolv_conf.write_text("nameserver 127.0.0.53\noptions edns0 trust-ad\n")
    assert await guest.resolve("example.test") == "SERVFAIL"
    with internet.name_server_on_host("127.0.0.53"):
        assert await guest.resolve("example.test") == [EXAMPLE]


@pytest.mark.parametrize(
    "listed", ["", f"nameserver {NAME_SERVER}\n", "nameserver 127.0.0.53\nnameserver ::1\n"]
)
async def test_with_no_resolver_or_no_route_a_lookup_fails_without_waiting(start_node, monkeypatch, listed):
    monkeypatch.setattr(resolvers, "PATIENCE_SECONDS", 3600)
    guest = await (await start_node()).guest()
    with resolv_conf(listed):
        assert await guest.resolve("example.test") == "SERVFAIL"
        assert await guest.resolve("example.test", over_tcp=True) == "SERVFAIL"


async def test_dead_resolvers_are_passed_over_and_then_avoided(internet, start_node, silent_resolver):
    guest = await (await start_node(dns_servers=[GATEWAY, "127.0.0.54", NAME_SERVER])).guest()
    for _ in range(3):
        assert await guest.resolve("example.test") == [EXAMPLE]
    assert silent_resolver.recv(512)
    with pytest.raises(BlockingIOError):
        silent_resolver.recv(512)


async def test_a_forged_answer_is_ignored(start_node, silent_resolver):
    guest = await (await start_node(dns_servers=["127.0.0.54"])).guest(deny_all=True, allow=["example.test"])
    lookup = asyncio.create_task(guest.resolve("example.test"))
    silent_resolver.settimeout(30)
    wire, sender = await asyncio.to_thread(silent_resolver.recvfrom, 512)
    sent = dns.message.from_wire(wire)
    for name, number, address in [
        ("example.test.", sent.id ^ 1, "192.0.2.66"),
        ("exbmple.test.", sent.id, "192.0.2.66"),
        ("example.test.", sent.id, EXAMPLE),
    ]:
        reply = dns.message.make_response(dns.message.make_query(name, "A", id=number))
        reply.answer.append(dns.rrset.from_text(name, 60, "IN", "A", address))
        silent_resolver.sendto(reply.to_wire(), sender)
    assert await lookup == [EXAMPLE]
    assert guest.slot.admissions == [f"example.test={EXAMPLE}"]


async def test_a_burst_of_lookups_is_answered_in_full(internet, node):
    guest = await node.guest()
    assert await asyncio.gather(*(guest.resolve("example.test") for _ in range(150))) == [[EXAMPLE]] * 150


async def test_a_flooding_guest_holds_a_bounded_share_and_its_neighbour_is_served(internet, node):
    flooder, neighbour = await node.guest(), await node.guest()
    tasks = len(asyncio.all_tasks())
    for _ in range(name_server.SLOT_MOST + 20):
        await flooder.connect(ROUTER_ADDRESS, 53)
    sender = flooder.open(socket.SOCK_DGRAM)
    query = dns.message.make_query("example.test", "A").to_wire()
    for _ in range(5000):
        sender.sendto(query, (ROUTER_ADDRESS, 53))

    assert await neighbour.resolve("example.test") == [EXAMPLE]
    await eventually(lambda: len(asyncio.all_tasks()) == tasks + name_server.SLOT_MOST, "the flood is held")
    descriptors = len(os.listdir("/proc/self/fd"))
    await node.network.release(flooder.id)
    assert len(asyncio.all_tasks()) == tasks
    await eventually(
        lambda: len(os.listdir("/proc/self/fd")) < descriptors - name_server.SLOT_MOST, "all close"
    )


async def test_rubbish_is_ignored(internet, node):
    guest = await node.guest()
    sender = guest.open(socket.SOCK_DGRAM)
    for rubbish in (b"", b"\xff" * 2000, bytes(12), b"\0\0\0\0\0\1\0\0\0\0\0\0\xc0\x0c\0\1\0\1"):
        sender.sendto(rubbish, (ROUTER_ADDRESS, 53))
    oversized = await guest.connect(ROUTER_ADDRESS, 53)
    oversized.send(b"\xff\xff")
    assert await receive(oversized) == b""
    assert await guest.resolve("example.test") == [EXAMPLE]
    assert internet.queries == ["example.test"]


def test_only_the_question_is_passed_on():
    chance = random.Random(1)
    for _ in range(300):
        labels = [chance.randbytes(chance.randint(1, 20)) for _ in range(chance.randint(0, 6))]
        name, kind = dns.name.Name([*labels, b""]), chance.choice(["A", "AAAA", "TXT", "HTTPS"])
        extension = {"use_edns": 0, "payload": 4096, "options": [dns.edns.GenericOption(65001, b"secret")]}
        asked = dns.message.make_query(name, kind, **chance.choice([{}, extension]))
        query = dns_wire.read_query(asked.to_wire())
        assert query.name.count(".") == max(len(labels) - 1, 0)

        onward = dns.message.from_wire(query.onward(b"id"))
        assert (onward.question, onward.edns, onward.options) == (asked.question, asked.edns, ())
        assert onward.question[0].name.labels == name.canonicalize().labels

        reply = dns.message.make_response(onward)
        given = [chance.getrandbits(32) for _ in range(chance.randint(1, 5))]
        reply.answer.append(dns.rrset.from_text(name, 60, "IN", "CNAME", "target.test."))
        texts = (socket.inet_ntoa(address.to_bytes(4)) for address in given)
        reply.answer.append(dns.rrset.from_text("target.test.", 60, "IN", "A", *texts))
        reply.additional.append(dns.rrset.from_text("glue.test.", 60, "IN", "A", "192.0.2.66"))
        wire = reply.to_wire()
        assert query.is_answered_by(wire, b"id")
        assert sorted(dns_wire.addresses(wire)) == sorted(given)
        assert asked.is_response(dns.message.from_wire(query.relayed(wire)))


def test_damaged_messages_raise_nothing():
    chance = random.Random(2)
    reply = dns.message.make_response(query := dns.message.make_query("a.example.test", "A", use_edns=0))
    reply.answer.append(dns.rrset.from_text("a.example.test.", 60, "IN", "A", EXAMPLE))
    wires = query.to_wire(), reply.to_wire()
    for _ in range(5000):
        damaged = bytearray(chance.choice(wires))
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        wire = bytes(damaged[: chance.randint(0, 2 * len(damaged))])
        assert len(dns_wire.addresses(wire)) <= 1
        if parsed := dns_wire.read_query(wire):
            assert dns.message.from_wire(parsed.failure(dns_wire.REFUSED)).rcode() == dns.rcode.REFUSED


def test_resolv_conf_is_read_as_the_c_library_reads_it():
    text = "#nameserver 192.0.2.1\r\nnameserver\t192.0.2.2 # ours\r\nnameserver x\nnameserver fe80::1%lo\n"
    assert resolvers.name_servers(text) == ["192.0.2.2", "fe80::1%lo"]
