"""What a guest cannot reach, whatever its policy. Every target is a server that the test made."""

import socket
import subprocess

import dns.message
import pytest

from aenv_core import guest as constants
from aenv_nodelet.network import plumbing, rules
from tests.framework.internet import API, CLOSED, ECHO_PORT, EXAMPLE, HOST, METADATA, OTHER, PRIVATE, ip
from tests.framework.waiting import eventually
from tests.network.guests import echoes, receive, tracked

UDP = socket.SOCK_DGRAM


@pytest.fixture
def host_port(host):
    with socket.create_server(("", 0)) as listener:
        yield listener.getsockname()[1]


def udp_listener(namespace):
    with namespace.entered():
        listener = socket.socket(socket.AF_INET, UDP | socket.SOCK_NONBLOCK)
    listener.bind(("", 9000))
    return listener


async def test_private_ranges_are_refused_even_if_the_policy_allows_them(internet, node):
    for guest in (await node.guest(), await node.guest(allow=["0.0.0.0/0", *CLOSED])):
        for address in CLOSED:
            socket.create_connection((address, ECHO_PORT)).close()
            assert not await guest.reaches(address)
            assert not await guest.reaches(address, kind=UDP)
        assert await guest.reaches(EXAMPLE)


async def test_the_host_is_refused_at_its_public_address(internet, node, host_port):
    guest = await node.guest(allow=[HOST])
    assert not await guest.reaches(HOST, host_port)
    assert not await guest.reaches(constants.ROUTER_ADDRESS, host_port)
    ip("address add 192.0.2.99/32 dev wan")
    assert not await guest.reaches("192.0.2.99", host_port)


async def test_the_hosts_own_nat_opens_no_way_in(internet, node, host_port):
    guest = await node.guest()
    table = f"""table ip other {{
      chain published {{
        type nat hook prerouting priority dstnat;
        ip daddr {HOST} tcp dport 8080 dnat to {EXAMPLE}:80
        ip daddr {OTHER} tcp dport 80 dnat to {PRIVATE}
        ip daddr {OTHER} tcp dport 81 dnat to {HOST}:{host_port}
      }}
    }}"""
    subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)
    assert not await guest.reaches(HOST, 8080)
    assert not await guest.reaches(OTHER, 80)
    assert not await guest.reaches(OTHER, 81)
    assert await guest.reaches(OTHER)


async def test_the_operator_opens_ranges_for_one_node_and_the_host_only_by_name(
    internet, start_node, host_port
):
    ranges = await start_node(allow=["10.0.0.0/8", "198.51.100.0/24"])
    guest = await ranges.guest()
    assert await guest.reaches(PRIVATE)
    assert not await guest.reaches(METADATA)
    assert not await guest.reaches(HOST, host_port)
    await guest.set_policy(deny_all=True)
    assert not await guest.reaches(PRIVATE)

    guest = await (await start_node(allow=[HOST])).guest()
    assert await guest.reaches(HOST, host_port)
    assert not await guest.reaches(PRIVATE)


async def test_the_operator_closes_further_ranges_and_opens_only_what_lies_within(internet, start_node):
    node = await start_node(deny=["203.0.113.0/24", PRIVATE], allow=[API, "10.0.0.0/8"])
    guest = await node.guest(allow=[EXAMPLE])
    assert not await guest.reaches(EXAMPLE)
    assert not await guest.reaches(PRIVATE)
    assert await guest.reaches(API)
    assert await guest.reaches(OTHER)


async def test_neighbours_are_refused_whatever_is_allowed(internet, start_node):
    one = await start_node(allow=["0.0.0.0/0"])
    two = await start_node(pool="10.214.0.0/24")
    guest = await one.guest()
    for neighbour in (await one.guest(), await two.guest()):
        neighbour.listen(8000)
        assert not await guest.reaches(neighbour.slot.address, 8000)
        assert not await guest.reaches(neighbour.slot.address, 53)


async def test_nothing_outside_opens_a_connection_into_a_slot(internet, node):
    guest = await node.guest()
    link = f"aenv{socket.inet_aton(guest.slot.address).hex()}"
    ip(f"route add {constants.ADDRESS} via {guest.slot.address} dev {link} onlink")
    with udp_listener(guest) as listener, socket.socket(type=UDP) as host:
        with internet.namespace.entered(), socket.socket(type=UDP) as stranger:
            ip(f"route add default via {HOST}")
            for address in (constants.ADDRESS, guest.slot.address):
                stranger.sendto(b"from the internet", (address, 9000))
                host.sendto(b"from the host", (address, 9000))
            host.sendto(dns.message.make_query("other.test", "A").to_wire(), (guest.slot.address, 53))
        # What was let in would have arrived before this echo.
        listener.sendto(b"echo", (EXAMPLE, ECHO_PORT))
        assert await receive(listener) == b"echo"
    await guest.resolve("example.test")
    assert internet.queries == ["example.test"]


async def test_a_guest_cannot_send_from_another_address(internet, node):
    guest, neighbour = await node.guest(), await node.guest()
    with udp_listener(internet.namespace) as listener:
        for source in (neighbour.slot.address, OTHER, "169.254.0.99"):
            guest.run("ip", "address", "add", f"{source}/32", "dev", "lo")
            forger = guest.open(UDP)
            forger.bind((source, 0))
            forger.sendto(b"forged", (EXAMPLE, 9000))
        guest.open(UDP).sendto(b"honest", (EXAMPLE, 9000))
        assert await receive(listener) == b"honest"


async def test_arp_from_other_addresses_fills_no_neighbour_table(node):
    guest = await node.guest()
    link = guest.open(UDP, socket.AF_PACKET)
    mac, router = bytes.fromhex(constants.MAC.replace(":", "")), socket.inet_aton(constants.ROUTER_ADDRESS)
    for number in range(1, 20):
        request = bytes.fromhex("0001 0800 06 04 0001") + mac + bytes([192, 0, 2, number]) + bytes(6) + router
        link.sendto(request, ("eth0", 0x0806, 0, 0, b"\xff" * 6))
    assert await guest.resolve("example.test") == "SERVFAIL"
    with plumbing.inside(guest.slot.namespace):
        assert "192.0.2." not in subprocess.check_output(["ip", "neighbour"], text=True)


async def test_no_link_speaks_ipv6_but_the_guests_loopback(node):
    guest = await node.guest()
    with plumbing.inside(guest.slot.namespace):
        for link in (rules.UPLINK, rules.DOWNLINK):
            setting = f"/proc/sys/net/ipv6/conf/{link}/disable_ipv6"
            assert subprocess.check_output(["cat", setting]) == b"1\n"
    assert b"aenv" not in subprocess.check_output(["ip", "-6", "address"])
    guest.open(family=socket.AF_INET6).bind(("::1", 8000))
    with pytest.raises(OSError, match="unreachable"):
        guest.open(family=socket.AF_INET6).connect(("2001:db8::1", 80))


async def test_a_vmm_in_the_slot_has_no_way_out_of_its_own(internet, node):
    guest = await node.guest()
    with (
        plumbing.inside(guest.slot.namespace),
        socket.socket(type=UDP) as vmm,
        pytest.raises(PermissionError),
    ):
        vmm.sendto(b"out", (EXAMPLE, ECHO_PORT))


async def test_a_host_with_no_route_out_refuses_at_once(node):
    guest = await node.guest()
    for _ in range(20):
        assert not await guest.reaches(EXAMPLE)


async def test_a_guest_at_its_connection_limit_starves_nobody(internet, start_node, monkeypatch):
    monkeypatch.setattr(rules, "MAX_CONNECTIONS", 50)
    node = await start_node()
    greedy, neighbour = await node.guest(), await node.guest()
    connections = [await greedy.connect(EXAMPLE) for _ in range(50)]
    assert not await greedy.reaches(EXAMPLE)

    assert await neighbour.reaches(EXAMPLE)
    assert await echoes(connections[0])
    assert await greedy.resolve("example.test") == [EXAMPLE]
    greedy.listen(8000)
    (await greedy.slot.connect(8000)).close()

    for connection in connections:
        connection.close()
    await eventually(lambda: greedy.reaches(EXAMPLE), "closed connections no longer count")


async def test_a_flood_of_flows_takes_a_bounded_share_of_the_hosts_table(internet, node):
    flooder, neighbour = await node.guest(), await node.guest()
    sender = flooder.open(UDP)
    for port in range(10_000, 10_000 + rules.MAX_CONNECTIONS + 1000):
        sender.sendto(b"", (EXAMPLE, port))
    assert rules.MAX_CONNECTIONS // 2 < tracked(flooder.slot.address) <= rules.MAX_CONNECTIONS
    assert await neighbour.reaches(EXAMPLE)


async def test_the_nodes_table_returns_after_the_hosts_firewall_is_flushed(internet, node, host_port):
    guest = await node.guest()
    for _ in range(2):
        subprocess.run(["nft", "flush ruleset"], check=True)
        assert not await guest.reaches(PRIVATE)
        await eventually(lambda: subprocess.check_output(["nft", "list tables"]), "the table is back")
        assert not await guest.reaches(HOST, host_port)
        assert await guest.reaches(EXAMPLE)
