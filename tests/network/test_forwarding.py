"""What `aenv up` changes on the host for outbound traffic, and `aenv down` puts back."""

import subprocess

import pytest

from aenv_cli import forwarding
from aenv_core.config import Settings
from tests.framework.internet import EXAMPLE, PRIVATE, ip

ONE, TWO = Settings(home="/one"), Settings(home="/two")


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setattr(forwarding, "RECORDS", tmp_path / "records")
    return tmp_path / "records"


@pytest.fixture
def host(host):
    forwarding.IP_FORWARD.write_text("0")


def run(command):
    return subprocess.check_output(command.split(), text=True)


def forwards():
    return forwarding.IP_FORWARD.read_text() == "1\n"


def test_forwarding_stays_on_until_the_last_cluster_goes(host, records):
    assert "IP forwarding is off" in forwarding.problems(ONE)[0]
    assert "Turned on IP forwarding" in forwarding.enable(ONE)[0]
    assert forwarding.enable(ONE) == forwarding.enable(TWO) == forwarding.problems(ONE) == []
    forwarding.undo(ONE)
    forwarding.undo(ONE)
    assert forwards()
    forwarding.undo(TWO)
    assert not forwards()
    assert list(records.iterdir()) == []


def test_forwarding_that_was_on_stays_on(host):
    forwarding.IP_FORWARD.write_text("1")
    forwarding.undo(ONE)
    assert forwarding.enable(ONE) == []
    forwarding.undo(ONE)
    assert forwards()


def test_forwarding_stays_on_for_a_bridge_that_came_since(host):
    forwarding.enable(ONE)
    ip("link add docker0 type bridge")
    forwarding.undo(ONE)
    assert forwards()


@pytest.mark.parametrize("program", ["iptables-nft", "iptables-legacy"])
def test_only_the_rules_that_were_added_are_removed(host, program):
    run(f"{program} -P FORWARD DROP")
    run(f"{program} -A FORWARD -i aenv+ -j ACCEPT")
    before = run(f"{program} -S")
    assert f"{program} drops forwarded traffic" in forwarding.problems(ONE)[1]
    assert program in forwarding.enable(ONE)[1]
    assert forwarding.enable(ONE) == forwarding.problems(ONE) == []
    forwarding.undo(ONE)
    assert run(f"{program} -S") == before


def test_another_firewall_and_a_clashing_route_are_reported(host):
    forwarding.enable(ONE)
    run("nft add table inet filter")
    run("nft add chain inet filter forward { type filter hook forward priority 0 ; policy drop ; }")
    ip("link set lo up", "route add 10.213.4.0/24 dev lo", "route add 10.9.0.0/16 dev lo")
    chain, route = forwarding.problems(ONE)
    assert "`inet filter forward` drops" in chain
    assert "overlaps the host's route to 10.213.4.0/24" in route

    run('nft add rule inet filter forward iifname "aenv*" accept')
    assert forwarding.problems(ONE) == [route]


async def test_sandboxes_connect_out_past_dockers_policy_and_stay_isolated(internet, node):
    run("iptables-nft -P FORWARD DROP")
    assert len(forwarding.enable(ONE)) == 1
    guest = await node.guest()
    assert await guest.reaches(EXAMPLE)
    assert not await guest.reaches(PRIVATE)
    forwarding.undo(ONE)
    assert await guest.reaches(EXAMPLE)
