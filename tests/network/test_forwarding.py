"""What `aenv up` changes on the host for outbound traffic, and `aenv down` puts back."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess
from pathlib import Path

import pytest

from aenv_cli import forwarding
from aenv_core.config import Settings
from aenv_core.tables import NetworkSettings
from tests.framework.internet import EXAMPLE, HOST, PRIVATE, Namespace, ip
from tests.framework.waiting import eventually
from tests.network.guests import receive

ONE, TWO = Settings(home="/one"), Settings(home="/two")


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setattr(forwarding, "RECORDS", tmp_path / "records")
    monkeypatch.setattr(forwarding, "LOOK_SECONDS", 0.02)
    monkeypatch.setattr(forwarding, "THOROUGH_LOOKS", 10**9)
    return tmp_path / "records"


@pytest.fixture
def host(host):
    forwarding.IP_FORWARD.write_text("0")


@pytest.fixture
def internet(internet):
    forwarding.IP_FORWARD.write_text("0")
    return internet


class Machine(Namespace):
    """On a link of the host, which is its gateway."""

    def __init__(self, link, network, number=2, bridge=None):
        super().__init__()
        self.address = f"{network}.{number}"
        ip(f"link add {link} up type veth peer name eth0 netns {self.pid}")
        ip(f"link set {link} master {bridge}" if bridge else f"address add {network}.1/24 dev {link}")
        with self.entered():
            ip("link set eth0 up", f"address add {self.address}/24 dev eth0")
            ip(f"route add default via {network}.1")
            self.socket = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            self.socket.bind(("", 9))

    def close(self):
        self.socket.close()
        super().close()

    async def reaches(self, other):
        """The host forwards in order, so a datagram that it sends itself afterwards marks the end."""
        with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as host:
            for machine in (other, self):
                host.sendto(b"hello", (machine.address, 9))
                await receive(machine.socket)
            self.socket.sendto(b"through", (other.address, 9))
            self.socket.sendto(b"sent", (self.address.rpartition(".")[0] + ".1", host.getsockname()[1]))
            await receive(host)
            host.sendto(b"end", (other.address, 9))
        return await receive(other.socket) == b"through" and await receive(other.socket) == b"end"


@pytest.fixture
def machine(host):
    with contextlib.ExitStack() as stack:
        yield lambda *args: stack.enter_context(contextlib.closing(Machine(*args)))


@contextlib.asynccontextmanager
async def maintained(settings):
    task = asyncio.create_task(forwarding.maintain(settings))
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def run(command):
    return subprocess.check_output(command, shell=True, text=True)


def switches():
    return {path.parent.name: path.read_text() for path in forwarding.LINKS.glob("*/forwarding")}


def is_guarded():
    return forwarding.GUARD in run("nft list tables")


def cures(problem):
    return [command for command in re.findall("`(.*?)`", problem) if command.startswith(("nft", "iptables"))]


async def test_sandboxes_are_forwarded_and_the_hosts_neighbours_are_not(internet, machine, node):
    office, storage = machine("office", "10.1.0"), machine("storage", "10.2.0")
    assert "IP forwarding is off" in forwarding.problems(ONE)[0]
    assert "for sandboxes alone, through office, storage, wan" in forwarding.enable(ONE)[0]
    assert forwarding.problems(ONE) == []
    guest = await node.guest()
    assert await guest.reaches(EXAMPLE)
    assert not await office.reaches(storage)

    await node.network.detach()
    forwarding.undo(ONE)
    assert await guest.reaches(EXAMPLE)
    assert not await office.reaches(storage)
    await node.start()


def test_forwarding_stays_on_until_the_last_cluster_goes(machine, records):
    machine("office", "10.1.0")
    before = switches()
    assert forwarding.enable(ONE)
    assert forwarding.enable(ONE) == forwarding.enable(TWO) == []
    forwarding.undo(ONE)
    forwarding.undo(ONE)
    assert switches() == before | {"office": "1\n"}
    assert is_guarded()
    forwarding.undo(TWO)
    assert (switches(), run("nft list ruleset"), list(records.iterdir())) == (before, "", [])


@pytest.mark.parametrize("switch", ["all", "office"])
async def test_a_host_that_forwarded_goes_on_as_it_did(machine, switch):
    office, storage = machine("office", "10.1.0"), machine("storage", "10.2.0")
    (forwarding.LINKS / switch / "forwarding").write_text("1")
    before = switches()
    forwarding.enable(ONE)
    assert await office.reaches(storage)
    forwarding.undo(ONE)
    assert switches() == before


async def test_a_bridge_goes_on_switching_and_does_not_start_routing(machine):
    ip("link add br0 up address 02:00:00:00:00:01 type bridge")
    ip("address add 10.1.0.1/24 dev br0", "address add 10.2.0.1/24 dev br0")
    one, two = machine("one", "10.1.0", 2, "br0"), machine("two", "10.1.0", 3, "br0")
    apart = machine("apart", "10.2.0", 2, "br0")
    with contextlib.suppress(FileNotFoundError):
        Path("/proc/sys/net/bridge/bridge-nf-call-iptables").write_text("1")
    forwarding.enable(ONE)
    one.socket.sendto(b"switched", (two.address, 9))
    assert await receive(two.socket) == b"switched"
    assert not await one.reaches(apart)


async def test_docker_works_when_it_starts_later_even_with_nobody_to_make_way(machine):
    office = machine("office", "10.1.0")
    forwarding.enable(ONE)
    assert forwarding.IP_FORWARD.read_text() == "0\n"
    forwarding.IP_FORWARD.write_text("1")
    container = machine("docker0", "172.17.0")
    run(f"iptables-nft -t nat -A PREROUTING -p udp --dport 8000 -j DNAT --to {container.address}:9")
    office.socket.sendto(b"to a published port", ("10.1.0.1", 8000))
    assert await receive(container.socket) == b"to a published port"
    with container.entered():
        outbound = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    with outbound:
        outbound.bind(("", 9000))
        outbound.sendto(b"outbound", (office.address, 9))
        assert await receive(office.socket) == b"outbound"
        office.socket.sendto(b"a reply", (container.address, 9000))
        assert await receive(outbound) == b"a reply"

    forwarding.undo(ONE)
    assert set(switches().values()) == {"1\n"}
    assert not is_guarded()


async def test_the_host_routes_once_something_else_asks_it_to_and_sandboxes_go_on(internet, machine, node):
    office, storage = machine("office", "10.1.0"), machine("storage", "10.2.0")
    forwarding.enable(ONE)
    guest = await node.guest()
    async with maintained(ONE):
        forwarding.IP_FORWARD.write_text("1")
        await eventually(lambda: not is_guarded(), "the guard is lifted")
        assert await office.reaches(storage)

        run("iptables-nft -P FORWARD DROP")
        await eventually(lambda: not forwarding.problems(ONE), "sandboxes are excepted")
        assert await guest.reaches(EXAMPLE)

        forwarding.IP_FORWARD.write_text("0")
        await eventually(lambda: switches()["wan"] == "1\n", "the uplink forwards again")
        assert await guest.reaches(EXAMPLE)


async def test_a_new_link_and_a_firewall_reload_make_no_router(machine):
    office = machine("office", "10.1.0")
    forwarding.enable(ONE)
    async with maintained(ONE):
        vpn = machine("vpn", "10.2.0")
        await eventually(lambda: switches()["vpn"] == "1\n", "replies can come by the new link")
        assert not await vpn.reaches(office)
        run("nft flush ruleset")
        await eventually(is_guarded, "the guard is back")
        assert not await office.reaches(vpn)

        forwarding.undo(ONE)
        assert forwarding._repair(ONE) == []
        assert not is_guarded()


async def test_a_host_that_the_last_release_made_a_router_stops_being_one(internet, machine, node, records):
    office, storage = machine("office", "10.1.0"), machine("storage", "10.2.0")
    links = [name for _, name in socket.if_nameindex()]
    records.mkdir()
    forwarding._record_path().write_text(json.dumps({"version": 1, "homes": [], "links": links, "rules": []}))
    forwarding.IP_FORWARD.write_text("1")
    guest = await node.guest()
    forwarding.enable(ONE)
    assert not await office.reaches(storage)
    assert await guest.reaches(EXAMPLE)


@pytest.mark.parametrize("program", ["iptables-nft", "iptables-legacy"])
def test_only_the_rules_that_were_added_are_removed(host, program):
    run(f"{program} -P FORWARD DROP")
    run(f"{program} -A FORWARD -i aenv+ -j ACCEPT")
    before = run(f"{program} -S")
    assert f"{program} refuses forwarded traffic" in forwarding.problems(ONE)[-1]
    assert program in forwarding.enable(ONE)[-1]
    assert forwarding.enable(ONE) == forwarding.problems(ONE) == []
    forwarding.undo(ONE)
    assert run(f"{program} -S") == before


REJECT = "-j REJECT --reject-with icmp-host-prohibited"


@pytest.mark.parametrize(
    ("program", "rules"),
    [
        ("iptables-nft", ["-P FORWARD DROP"]),
        ("iptables-legacy", [f"-A FORWARD {REJECT}", f"-A INPUT -i aenv+ {REJECT}"]),
        (
            "iptables-nft",
            [f"-A FORWARD -m comment --comment 'the end' {REJECT}", "-A FORWARD -i aenv+ -j ACCEPT"],
        ),
        ("iptables-nft", ["-N last", "-A FORWARD -j last", f"-A last {REJECT}"]),
    ],
)
async def test_sandboxes_connect_out_past_iptables_and_its_other_rules_hold(internet, node, program, rules):
    for rule in ["-A FORWARD -p tcp --dport 80 -j REJECT", *rules]:
        run(f"{program} {rule}")
    assert program in forwarding.enable(ONE)[1]
    assert forwarding.problems(ONE) == []
    guest = await node.guest()
    assert await guest.resolve("example.test") == [EXAMPLE]
    assert await guest.reaches(EXAMPLE)
    assert not await guest.reaches(EXAMPLE, 80)
    assert not await guest.reaches(PRIVATE)


@pytest.mark.parametrize(
    "ending", ["policy drop;", "counter reject with icmpx admin-prohibited;", "jump last;", "log drop;"]
)
async def test_an_nftables_firewall_is_named_with_commands_that_mend_it(internet, node, ending):
    forward = f"chain forward {{ type filter hook forward priority 0; {ending} }}"
    run(f"nft 'table inet filter {{ chain last {{ reject; }}; {forward}; }}'")
    assert "cannot connect out: the nftables chain `inet filter forward`" in forwarding.enable(ONE)[-1]
    (problem,) = forwarding.problems(ONE)
    for command in cures(problem):
        run(command)
    assert forwarding.problems(ONE) == []
    assert await (await node.guest()).reaches(EXAMPLE)


def test_firewalld_is_named_with_its_own_command(host):
    zones = "chain public { reject; }; chain trusted { accept; }; chain zones { goto public; }"
    forward = "chain filter_FORWARD { type filter hook forward priority 10; jump zones; }"
    run(f"nft 'table inet firewalld {{ {zones}; {forward}; }}'")
    assert "firewall-cmd --permanent --zone=trusted" in forwarding.problems(ONE)[-1]
    run("""nft 'insert rule inet firewalld zones iifname "aenv*" goto trusted'""")
    assert not any("firewalld" in problem for problem in forwarding.problems(ONE))


@pytest.mark.parametrize(
    "firewall",
    [
        f"iptables-nft -A INPUT {REJECT}",
        "nft 'table inet filter { chain input { type filter hook input priority 0; reject; }; }'",
    ],
)
async def test_an_input_chain_is_named_where_the_host_itself_is_allowed(internet, start_node, firewall):
    run(firewall)
    forwarding.enable(ONE)
    assert forwarding.problems(ONE) == []
    settings = Settings(network=NetworkSettings(allow=[f"{HOST}/32"]))
    guest = await (await start_node(allow=[f"{HOST}/32"])).guest()
    with socket.create_server((HOST, 8000)):
        assert not await guest.reaches(HOST, 8000)
        (problem,) = forwarding.problems(settings)
        for command in cures(problem):
            run(command)
        assert await guest.reaches(HOST, 8000)
    assert forwarding.problems(settings) == []


def test_a_route_that_clashes_with_the_pool_is_named(host):
    ip("route add 10.213.4.0/24 dev lo", "route add 10.9.0.0/16 dev lo")
    forwarding.enable(ONE)
    (route,) = forwarding.problems(ONE)
    assert "overlaps the host's route to 10.213.4.0/24" in route
