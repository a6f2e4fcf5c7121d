"""A domain opens its own site, and no other on the same address."""

import asyncio
import os
import socket
import struct

import dns.rcode
import pytest

from aenv_core.egress import compile_policy
from aenv_core.v1.sandbox_pb2 import EgressPolicy
from aenv_nodelet.network import inspector, plumbing, rules
from tests.framework.internet import ECHO_PORT, EXAMPLE, SITES_PORT
from tests.framework.waiting import eventually
from tests.network.guests import PATIENCE, echoes, exchange, receive
from tests.network.wire import get, hello, in_records, trusting

SITE, NEIGHBOUR = "example.test", "answers.test"


@pytest.fixture
async def guest(internet, node):
    internet.names[NEIGHBOUR] = [EXAMPLE]
    guest = await node.guest(deny_all=True, allow=[SITE])
    await guest.resolve(SITE)
    return guest


class Client:
    """A kept-alive connection to the shared address."""

    @classmethod
    async def open(cls, guest, server_name=None):
        self, connection = cls(), await guest.connect(EXAMPLE, 443 if server_name else SITES_PORT)
        options = {"ssl": trusting(), "server_hostname": server_name} if server_name else {}
        self.reader, self.writer = await asyncio.open_connection(sock=connection.dup(), **options)
        guest.clients.append(self.writer.transport)
        return self

    async def send(self, request):
        """The body of the response, or None after a reset."""
        self.writer.write(request)
        try:
            async with asyncio.timeout(PATIENCE):
                head = await self.reader.readuntil(b"\r\n\r\n")
                return (await self.reader.readexactly(int(head.split()[-1]))).decode()
        except ConnectionResetError:
            return None

    async def gets(self, host):
        return await self.send(get(host)) == host


async def send(connection, data):
    await asyncio.get_running_loop().sock_sendall(connection, data)


async def restart(node, guest, **policy):
    await node.start()
    guest.slot = await node.network.adopt(guest.id)
    await guest.set_policy(**policy)


async def test_tls_and_http_reach_the_allowed_site_and_not_its_neighbour(internet, guest):
    assert await (await Client.open(guest, SITE)).gets(SITE)
    with pytest.raises(ConnectionResetError):
        await Client.open(guest, NEIGHBOUR)
    plain = await Client.open(guest)
    assert [await plain.gets(host) for host in (SITE, SITE, NEIGHBOUR)] == [True, True, False]
    assert not await (await Client.open(guest)).gets(EXAMPLE)
    assert internet.sites == [SITE] * 3


@pytest.mark.parametrize("port", [443, ECHO_PORT])
async def test_a_hello_is_read_across_segments_and_records_on_any_port(guest, port):
    async def is_answered(name):
        connection, data = await guest.connect(EXAMPLE, port), in_records(hello(name), 7)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(data), 100):
            await send(connection, data[start : start + 100])
        try:
            answer = b""
            while len(answer) < (len(data) if port == ECHO_PORT else 1):
                answer += await receive(connection)
        except ConnectionResetError:
            return False
        return answer[0] == 22

    assert [await is_answered(name) for name in (SITE, NEIGHBOUR, None)] == [True, False, False]


async def test_a_request_that_never_arrived_vouches_for_no_other(internet, guest):
    connection = await guest.connect(EXAMPLE, SITES_PORT)
    # The guest's own firewall makes the first copy expire at the host, and renames the site in later ones.
    at = 8 * (32 + get(SITE).index(SITE.encode()))
    guest.run("nft", "add table ip t { chain out { type filter hook output priority 0; ip ttl set 2; }; }")
    await send(connection, get(SITE))
    rename = f"tcp flags psh tcp doff 8 ip length > 60 @th,{at},56 set 0x{b'answers'.hex()}"
    guest.run("nft", f"flush chain ip t out; add rule ip t out {rename}")
    with pytest.raises(ConnectionResetError):
        await receive(connection)
    assert internet.sites == []


async def test_a_guest_cannot_give_its_own_packets_a_verdict(internet, guest):
    mark = rules.policy_mark(compile_policy(EgressPolicy(deny_all=True, allow=[SITE])))
    connection = await guest.connect(EXAMPLE, SITES_PORT)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, struct.pack("I", mark))
    with pytest.raises(ConnectionResetError):
        await exchange(connection, get(NEIGHBOUR))


async def test_closes_resets_and_refusals_are_the_servers_own(internet, guest):
    loop = asyncio.get_running_loop()
    assert not await guest.reaches(EXAMPLE, 22)
    with internet.namespace.entered():
        listener = socket.create_server((EXAMPLE, 22))
    listener.setblocking(False)
    with listener:
        for request in (b"SSH-2.0-client\r\n", get(SITE)):
            client = await guest.connect(EXAMPLE, 22)
            with (await loop.sock_accept(listener))[0] as server:
                await send(server, b"the server speaks first")
                assert await receive(client) == b"the server speaks first"
                await send(client, request)
                client.shutdown(socket.SHUT_WR)
                assert [await receive(server), await receive(server)] == [request, b""]
                await send(server, b"and last")
                assert await receive(client) == b"and last"
                server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with pytest.raises(ConnectionResetError):
                await receive(client)


async def test_quic_is_refused_and_clients_are_not_offered_it(internet, guest):
    assert await guest.reaches(EXAMPLE, kind=socket.SOCK_DGRAM)
    initial = b"\xc3\0\0\0\1".ljust(1200, b"\0")
    for port, datagram in ((443, b"anything"), (ECHO_PORT, initial)):
        with pytest.raises(OSError, match="No route to host"):
            await exchange(await guest.connect(EXAMPLE, port, socket.SOCK_DGRAM), datagram)
    reply = await guest.ask(SITE, "HTTPS")
    assert (reply.rcode(), reply.answer, internet.queries) == (dns.rcode.NOERROR, [], [SITE])


async def test_an_address_that_is_open_anyway_is_not_inspected(internet, node):
    for policy in ({"allow": [SITE]}, {"deny_all": True, "allow": [SITE, "203.0.113.0/24"]}):
        guest = await node.guest(**policy)
        await guest.resolve(SITE)
        assert await (await Client.open(guest)).gets(NEIGHBOUR)
        with (
            plumbing.inside(guest.slot.namespace),
            open("/proc/thread-self/net/netfilter/nfnetlink_queue") as file,
        ):
            # For each queue, how many packets it has ever held.
            assert [line.split()[7] for line in file] == (["0"] if "deny_all" in policy else [])


async def test_a_new_policy_stops_the_connections_to_the_name_that_it_drops(guest):
    await guest.set_policy(deny_all=True, allow=[SITE, NEIGHBOUR])
    await guest.resolve(NEIGHBOUR)
    clients = [
        (await Client.open(guest, tls and name), name) for name in (SITE, NEIGHBOUR) for tls in (1, None)
    ]
    nameless = await guest.connect(EXAMPLE)
    assert all([await client.gets(name) for client, name in clients])
    await guest.set_policy(deny_all=True, allow=[SITE])
    assert [await client.gets(name) for client, name in clients] == [True, True, False, False]
    assert await echoes(nameless)
    assert not await clients[1][0].gets(NEIGHBOUR)


async def test_a_connection_that_was_opened_unread_stops_if_it_may_be_for_a_forbidden_name(guest):
    await guest.set_policy()
    await guest.resolve(NEIGHBOUR)
    client = await Client.open(guest, NEIGHBOUR)
    assert await client.gets(NEIGHBOUR)
    await guest.set_policy(deny_all=True, allow=[SITE])
    assert not await client.gets(NEIGHBOUR)


async def test_connections_outlive_the_nodelet_and_none_goes_unread_meanwhile(internet, node, guest):
    secure, plain, cheat = await Client.open(guest, SITE), await Client.open(guest), await Client.open(guest)
    assert await secure.gets(SITE)
    upload = get(SITE, "Content-Length: 2000000", method="POST") + bytes(2_000_000)
    plain.writer.write(upload[:1000])
    await eventually(lambda: len(internet.sites) == 2, "the upload has begun")

    await node.network.detach()
    assert await secure.gets(SITE)
    waiting = asyncio.gather(plain.send(upload[1000:]), cheat.gets(NEIGHBOUR))
    assert await secure.gets(SITE)
    await restart(node, guest, deny_all=True, allow=[SITE])
    assert await waiting == [f"{SITE} 2000000", False]
    assert await plain.gets(SITE)
    assert NEIGHBOUR not in internet.sites


async def test_a_full_disk_disturbs_no_connection(guest, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(inspector, "write_atomically", fail)
    client = await Client.open(guest)
    assert [await client.gets(host) for host in (SITE, SITE, NEIGHBOUR)] == [True, True, False]


async def test_a_busy_guest_costs_no_descriptor_and_its_neighbour_is_served(internet, node, guest):
    neighbour = await node.guest(deny_all=True, allow=[SITE])
    await neighbour.resolve(SITE)
    with internet.namespace.entered():
        listener = socket.create_server((EXAMPLE, 9000), backlog=200)
    with listener:
        before = len(os.listdir("/proc/self/fd"))
        connections = [await guest.connect(EXAMPLE, 9000) for _ in range(100)]
        assert len(os.listdir("/proc/self/fd")) <= before + len(connections)
        for connection in connections:
            connection.send(get(SITE, "Transfer-Encoding: chunked") + b"1\r\nx\r\n" * 10_000)
        assert await (await Client.open(neighbour, SITE)).gets(SITE)
