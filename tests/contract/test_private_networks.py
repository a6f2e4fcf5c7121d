"""Sandboxes that reach each other by name, and are paused, forked and moved as one."""

import json
import signal

import pytest
from e2b import CommandExitException

from aenv import AsyncNetwork, Network, PlatformFault
from tests.framework import leaks
from tests.framework.hibernation import await_sleep, story
from tests.framework.sandboxes import create, sh, store
from tests.framework.waiting import SCALE, until

# Counts the lines that it gets over TCP, and the datagrams. It sleeps in `select`, with no timer.
SERVER = """
import select, socket
listener, udp = socket.create_server(("", 5432)), socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("", 5432))
open("listening", "w").close()
watched, total = {listener: None, udp: None}, 0
while True:
    for it in select.select(watched, [], [])[0]:
        if it is listener:
            watched[listener.accept()[0]] = None
        elif it is udp:
            data, sender = udp.recvfrom(99)
            udp.sendto(data + b" from " + sender[0].encode(), sender)
        elif data := it.recv(1 << 16):
            total += data.count(b"\\n")
            it.sendall(b"%d\\n" % total)
        else:
            del watched[it]
"""
# Holds one connection to the server for good, and sends a line on it for each of its own clients.
APP = """
import socket
database = socket.create_connection(("db", 5432)).makefile("rwb", 0)
listener = socket.create_server(("127.0.0.1", 80))
open("listening", "w").close()
while True:
    with listener.accept()[0] as client:
        database.write(b"one more\\n")
        client.sendall(database.readline())
"""
# Never rests. It stops for good at the first reply that is not the next number.
BUSY_APP = """
import itertools, socket, threading
database, count = socket.create_connection(("db", 5432)).makefile("rwb", 0), 0
def work():
    global count
    for expected in itertools.count(1):
        database.write(b"x" * 3000 + b"\\n")
        while (reply := int(database.readline())) != expected:
            assert reply == expected - 1
        count = expected
threading.Thread(target=work).start()
listener = socket.create_server(("127.0.0.1", 80))
open("listening", "w").close()
while True:
    with listener.accept()[0] as client:
        client.sendall(b"%d\\n" % count)
"""
DATAGRAM = """python -c 'import socket
it = socket.socket(type=socket.SOCK_DGRAM); it.sendto(b"once", ("db", 5432)); print(it.recv(99).decode())'"""


def serve(sandbox, program):
    sandbox.files.write("program.py", program)
    sh(sandbox, "setsid python program.py &>log & until [ -e listening ]; do sleep 0.05; done")
    return sandbox


def member(network, *aliases, **fields):
    return network.create("base", aliases, timeout=3600, **fields)


def shop(app=APP, **fields):
    network = Network(request_timeout=120 * SCALE)
    serve(member(network, "db", **fields), SERVER)
    serve(member(network, "app", **fields), app)
    return network


def order(network):
    return int(sh(network["app"], "cat </dev/tcp/127.0.0.1/80"))


def refusal(sandbox, host, port=5432):
    with pytest.raises(CommandExitException) as failure:
        sh(sandbox, f"true </dev/tcp/{host}/{port}")
    return failure.value.stderr.splitlines()[0].rpartition(": ")[2]


def joined(cluster, network, **place):
    body = {"templateID": "base", "timeout": 3600, "privateNetwork": {"name": network.name, **place}}
    return cluster.api.post("/v2/sandboxes", json=body)


def copies(network, count, **options):
    made = network.fork(count, timeout=3600, **options)
    assert [it for it in made if isinstance(it, Exception)] == []
    return made


def nodes_of(cluster, network):
    return {it["nodeID"] for it in cluster.api.get(f"/networks/{network.name}").json()["members"]}


def hubs(cluster):
    return cluster.host.sh(f"ls /run/aenv/{leaks.tag(cluster)}/hubs").split()


@pytest.mark.core
def test_members_reach_each_other_by_name_and_nobody_else_does(cluster):
    network, other = Network(), Network()
    serve(member(network, "db", "Store.Internal"), SERVER)
    app, stranger, loner = member(network, "app", allow_internet_access=False), member(other), create()
    member(other)

    assert sh(app, "echo >/dev/tcp/store.internal/5432; getent hosts db").split() == ["172.30.0.2", "db"]
    assert sh(app, DATAGRAM) == "once from 172.30.0.3"
    assert sh(app, "getent hosts 172.30.0.2").split() == ["172.30.0.2", "db"]
    assert sh(app, """python -c 'import socket; socket.create_server(("app", 1))' && echo bound""") == "bound"
    assert refusal(app, "db", 1) == "Connection refused"
    assert refusal(app, "172.30.0.9") == "No route to host"
    assert refusal(loner, "172.30.0.2") == "Connection refused"
    assert refusal(stranger, "172.30.0.3") == "Connection refused"
    assert sh(stranger, "getent hosts db || echo unknown") == "unknown"

    network["db"].kill()
    assert refusal(app, "172.30.0.2") == "No route to host"
    assert sh(app, "getent hosts db || echo unknown") == "unknown"
    network.kill()
    other.kill()
    until(lambda: not hubs(cluster), "the hubs are removed")
    assert cluster.api.get("/networks").json() == []


def test_only_members_with_a_subnet_in_common_meet(cluster):
    network = Network()
    back, front = {"subnet": "10.1.0.0/24"}, {"subnet": "192.168.7.0/24"}
    for interfaces in (
        [back | {"aliases": ["db"], "address": "10.1.0.77"}],
        [back | {"aliases": ["app"]}, front | {"aliases": ["app"]}],
        [front | {"aliases": ["web"]}],
    ):
        joined(cluster, network, interfaces=interfaces).raise_for_status()
    serve(network.resume()["db"], SERVER)

    assert sh(network["app"], DATAGRAM) == "once from 10.1.0.2"
    assert sh(network["web"], "getent hosts app db || true").split() == ["192.168.7.2", "app"]
    assert refusal(network["web"], "10.1.0.77") == "Connection refused"
    for place, status, cause in (
        (back | {"address": "10.1.0.77"}, 409, "10.1.0.77 is taken"),
        ({"subnet": "10.1.0.0/16"}, 409, "overlaps a member's"),
        ({"subnet": "8.8.8.0/24"}, 400, "the subnet '8.8.8.0/24' is wrong"),
        ({"subnet": "10.213.5.0/24"}, 400, "network.pool"),
        ({"aliases": ["a b"]}, 400, "the alias 'a b' is no host name"),
    ):
        reply = joined(cluster, network, **place)
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    assert len(network.resume().members) == 3


@pytest.mark.smoke
def test_a_network_is_paused_and_forked_with_its_connections(cluster):
    network = shop()
    assert order(network) == 1
    network.pause()
    assert {it["state"] for it in cluster.api.get(f"/networks/{network.name}").json()["members"]} == {
        "paused"
    }
    assert order(network.resume(3600)) == 2

    (copy,) = copies(network, 1, metadata={"rollout": "1"})

    assert [order(it) for it in (copy, copy, network)] == [3, 4, 3]
    detail = cluster.detail(copy["db"].sandbox_id)
    assert (detail["parentID"], detail["metadata"]) == (network["db"].sandbox_id, {"rollout": "1"})
    assert detail["privateNetwork"]["interfaces"][0]["address"] == "172.30.0.2"


@pytest.mark.core
def test_a_fork_in_the_middle_of_traffic_loses_and_repeats_nothing(cluster):
    network = shop(BUSY_APP)

    def goes_on(it):
        before = order(it)
        until(lambda: order(it) > before + 20, "the requests go on", 60)
        assert sh(it["app"], "cat log") == ""

    for _ in range(3):
        goes_on(network)
        parent, (network,) = network, copies(network, 1)
        goes_on(parent)
        parent.kill()
    network.pause(durable=True)
    goes_on(network.resume(3600))


@pytest.mark.core
def test_a_packet_wakes_a_member_and_is_not_lost(hibernating_cluster):
    cluster, network = hibernating_cluster, shop()
    assert order(network) == 1

    for expected in (2, 3):
        await_sleep(cluster, network["db"])
        await_sleep(cluster, network["app"])
        assert order(network) == expected
    await_sleep(cluster, network["db"])
    assert sh(network["app"], DATAGRAM) == "once from 172.30.0.3"
    await_sleep(cluster, network["db"])
    assert order(copies(network, 1)[0]) == 4
    assert story(cluster, network["db"]).count("woke") >= 4


def test_a_packet_resumes_only_a_member_that_asked_for_it(cluster):
    network = shop(autoResume={"enabled": True})
    store(network["db"])
    assert order(network) == 1
    network.pause(durable=True)
    assert order(network) == 2

    network = shop()
    store(network["db"])
    waiting = network["app"].commands.run(DATAGRAM, background=True)
    assert sh(network["app"], "sleep 1; getent hosts db").split() == ["172.30.0.2", "db"]
    assert cluster.detail(network["db"].sandbox_id)["state"] == "paused"
    network.resume(3600)
    assert waiting.wait().stdout == "once from 172.30.0.3\n"


@pytest.mark.core
def test_a_running_sandbox_joins_and_leaves_and_a_members_snapshot_starts_alone(cluster):
    network, late = shop(), create(metadata={"kept": "1"})
    path = f"/sandboxes/{late.sandbox_id}"
    change = {"privateNetwork": {"name": network.name, "aliases": ["late"]}, "metadata": {"added": "2"}}

    for _ in range(2):
        detail = cluster.api.patch(path, json=change).raise_for_status().json()
        assert sh(late, DATAGRAM) == "once from 172.30.0.4"
        cluster.api.patch(path, json={"privateNetwork": None}).raise_for_status()
        assert refusal(late, "172.30.0.2") == "Connection refused"
        assert refusal(network["app"], "172.30.0.4") == "No route to host"

    assert detail["metadata"] == {"kept": "1", "added": "2"}
    listed = cluster.api.get("/v2/sandboxes", params={"metadata": "added=2"}).json()
    assert [it["sandboxID"] for it in listed] == [late.sandbox_id]
    refused = cluster.api.post(f"/sandboxes/{network['app'].sandbox_id}/fork", json={})
    assert (refused.status_code, "fork its private network" in refused.text) == (400, True)
    alone = create(network["app"].create_snapshot().snapshot_id)
    assert refusal(alone, "172.30.0.2") == "Connection refused"
    assert order(network) == 1


@pytest.mark.core
def test_a_network_outlasts_its_nodelet(hibernating_cluster):
    cluster, network = hibernating_cluster, shop(metadata={"aenv.hibernate": "false"})
    sleeper = serve(member(network, "sleeper"), SERVER)
    await_sleep(cluster, sleeper)

    cluster.host.restart_nodelet(cluster, signal.SIGKILL)

    until(lambda: cluster.api.get(f"/sandboxes/{sleeper.sandbox_id}/metrics").is_success, "the node is back")
    assert order(network) == 1
    assert sh(network["app"], DATAGRAM.replace('"db"', '"sleeper"')) == "once from 172.30.0.3"


def test_the_loss_of_one_member_masks_the_others(cluster):
    before = set(leaks.guests(cluster))
    network = Network()
    member(network, "db")
    (cell,) = set(leaks.guests(cluster)) - before
    app = member(network, "app")

    cluster.host.sh(f"kill -9 {' '.join(map(str, leaks.processes(cluster, cell)))}")

    with pytest.raises(PlatformFault, match=f"peer_fault.*{network['db'].sandbox_id}"):
        sh(app, "timeout 1 bash -c 'true </dev/tcp/db/5432'")


async def test_the_asynchronous_client_and_the_verbs_do_the_same(cluster):
    async with AsyncNetwork("shop") as network:
        await network.create("base", "db")
        cluster.aenv("start", "--detach", "--network=shop", "--alias=app", "--alias=web")
        await network.pause()
        cluster.aenv("network", "resume", "shop")
        (copy,) = await network.fork()
        assert (await copy["web"].commands.run("getent hosts db")).stdout.split() == ["172.30.0.2", "db"]
        other = cluster.aenv("network", "fork", "shop").stdout.strip()
        cluster.aenv("network", "pause", other)
        cluster.aenv("network", "delete", copy.name)
        assert len((await network.resume()).members) == 2

    listed = json.loads(cluster.aenv("network", "list", "--output=json").stdout)
    assert [(it["privateNetwork"]["name"], it["state"]) for it in listed] == [(other, "paused")] * 2
    assert "app web" in cluster.aenv("network", "list", other, "--output=table").stdout


@pytest.mark.timeout(600 * SCALE)
def test_members_stay_together_through_spread_forks_and_a_drain(own_cluster):
    cluster, network = own_cluster(nodes=2), shop()
    asleep = serve(member(network, "asleep", autoResume={"enabled": True}), SERVER)
    spread = copies(network, 4, spread=True)
    assert [order(it) for it in spread] == [1] * 4
    homes = [nodes_of(cluster, it) for it in spread]
    assert (max(map(len, homes)), len(set().union(*homes))) == (1, 2)
    for it in spread:
        it.kill()
    asleep.pause()
    (home,) = nodes_of(cluster, network)

    cluster.api.post(f"/nodes/{home}/drain", timeout=300 * SCALE).raise_for_status()

    assert order(network) == 1
    assert sh(network["app"], DATAGRAM.replace('"db"', '"asleep"')) == "once from 172.30.0.3"
    assert len(nodes_of(cluster, network) - {home}) == len(nodes_of(cluster, network)) == 1
    cluster.lose_database()
    assert order(copies(network, 1)[0]) == 2
