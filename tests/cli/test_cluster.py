import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from google.protobuf.empty_pb2 import Empty

from aenv_core.errors import Unauthenticated
from aenv_core.rpc import Connection
from aenv_core.v1.nodelet_pb2 import Target
from aenv_core.v1.nodelet_pb2_grpc import NodeletStub
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_core.v1.store_pb2 import RefName
from aenv_core.v1.store_pb2_grpc import StoreStub
from tests.framework import faults, leaks
from tests.framework.cluster import Cluster
from tests.framework.sandboxes import create, resume, sh
from tests.framework.waiting import until


@pytest.fixture
def stopped():
    cluster = Cluster()
    yield cluster
    cluster.aenv("down", "--force")
    cluster.destroy()


def test_status_lists_four_live_processes(cluster):
    services = cluster.services()

    assert list(services) == ["gateway", "scheduler", "store", "node-1"]
    assert len({service["pid"] for service in services.values() if leaks.is_alive(service["pid"])}) == 4
    assert services["gateway"]["address"] == f"127.0.0.1:{cluster.port}"
    assert "node-1" in cluster.aenv("status").stdout


async def test_every_service_wants_the_credential(cluster):
    services = cluster.services()
    calls = {
        "scheduler": lambda connection: connection.stub(SchedulerStub).ListNodes(Empty()),
        "store": lambda connection: connection.stub(StoreStub).GetRef(RefName(name="templates/base:default")),
        "node-1": lambda connection: connection.stub(NodeletStub).Kill(Target(sandbox_id="any")),
    }
    for name, call in calls.items():
        async with Connection(name, services[name]["address"], cluster.api_key) as connection:
            with pytest.raises(Unauthenticated):
                await call(connection)
    assert cluster.api.get("/v2/sandboxes", headers={"X-API-Key": cluster.token}).json()["code"] == 401


def test_logs_follow_a_request_across_services_and_hold_no_secret(cluster, sandbox):
    sandbox.pause()

    logs = {name: cluster.log(name) for name in cluster.services()}
    lines = {name: [json.loads(line) for line in log.splitlines()] for name, log in logs.items()}
    [paused] = [
        line
        for line in lines["node-1"]
        if (line["event"], line.get("sandbox_id")) == ("paused", sandbox.sandbox_id)
    ]
    assert paused["request_id"] in logs["gateway"]
    for secret in (cluster.api_key, cluster.token, cluster.detail(sandbox.sandbox_id)["envdAccessToken"]):
        assert secret not in "".join(logs.values())


def test_a_second_up_is_refused(cluster):
    done = cluster.aenv("up", "--detach", check=False)

    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "already running" in done.stderr


def test_without_a_cluster_the_commands_say_so(stopped):
    for verb in ("env", "status", "bench"):
        done = stopped.aenv(verb, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert "start one with `aenv up`" in done.stderr
    assert "No cluster is running" in stopped.aenv("down").stdout


def test_a_port_in_use_is_named(stopped):
    with socket.create_server(("127.0.0.1", stopped.port)):
        done = stopped.aenv("up", "--detach", "--port", str(stopped.port), check=False)

    assert done.returncode == 1
    assert f"127.0.0.1:{stopped.port}: address already in use" in done.stderr


def test_a_service_that_cannot_start_is_quoted_and_nothing_is_left(stopped):
    stopped.variables["AENV_FIRECRACKER_BINARY"] = "/no/such/firecracker"

    done = stopped.aenv(
        "up", "--detach", "--port", str(stopped.port), "--runtime", "firecracker", check=False
    )

    assert done.returncode == 1
    assert "node-1 did not start" in done.stderr
    assert not (stopped.home / "cluster.json").exists()
    assert not leaks.traces(stopped, leaks.tag(stopped))


def test_up_in_the_foreground_stops_the_cluster_on_ctrl_c(stopped):
    command = [sys.executable, "-m", "aenv_cli", "up", "--port", str(stopped.port), "--runtime", "container"]
    with subprocess.Popen(
        command, env=os.environ | stopped.variables, stdout=subprocess.PIPE, text=True
    ) as up:
        said = ""
        while "aenv is at" not in said and (line := up.stdout.readline()):
            said += line
        pids = [service["pid"] for service in stopped.services().values()]
        up.send_signal(signal.SIGINT)

    assert up.returncode == 0
    assert "share this host's kernel" in said
    assert not [pid for pid in pids if leaks.is_alive(pid)]


def test_two_nodes_share_the_work_and_down_copes_with_a_killed_supervisor_and_a_broken_nodelet(own_cluster):
    cluster = own_cluster(nodes=2, AENV_NODE_MAX_SANDBOXES="1")
    sandboxes = [create(), create()]
    assert {cluster.detail(sandbox.sandbox_id)["nodeID"] for sandbox in sandboxes} == {"node-1", "node-2"}
    for sandbox in sandboxes:
        sh(sandbox, "echo kept >/dev/shm/note")
    supervisor = json.loads((cluster.home / "cluster.json").read_text())["supervisor"]["pid"]
    os.kill(supervisor, signal.SIGKILL)
    until(lambda: not leaks.is_alive(supervisor), "the supervisor is dead")

    (record := cluster.home / "nodes/node-2/sandboxes/newer").write_bytes(b"\x08\x63")  # of format 99
    refused = cluster.aenv("down", check=False)
    assert refused.returncode == 1
    assert f"node-2 cannot start: {record} has format 99" in refused.stderr
    assert "its running sandboxes (1)" in refused.stderr
    record.unlink()

    cluster.down()

    assert not leaks.traces(cluster, leaks.tag(cluster))
    cluster.up()
    assert [sh(resume(sandbox), "cat /dev/shm/note") for sandbox in sandboxes] == ["kept"] * 2


def test_down_by_force_leaves_nothing_of_a_node_whose_nodelet_and_block_servers_hang(own_cluster):
    cluster = own_cluster()
    sh(create(), "head -c 8M /dev/urandom >unflushed")
    node = leaks.tag(cluster)

    with contextlib.ExitStack() as stack:
        for pid in (leaks.nodelet_pid(cluster), *faults.block_servers(cluster)):
            stack.enter_context(faults.hung(pid))
        cluster.down("--force")

        assert not leaks.traces(cluster, node)


def test_bench_times_each_step_and_cleans_up(cluster, tmp_path):
    chart = tmp_path / "chart.svg"
    done = cluster.aenv(
        "bench", "--rounds", "1", "--output", "json", "--chart", chart, "--check", check=False
    )

    alone, crowded = (json.loads(done.stdout)[section] for section in ("alone", "crowded"))
    assert alone.keys() > {"first command", "pause", "resume", "snapshot", "rollback", "fork of 16"}
    assert alone.keys() > {"turn", "resume by thawing", "durable pause", "checkpoint", "repeated rollback"}
    assert json.loads(done.stdout)["starts_per_second"] > 0
    assert all(step["p99"] >= step["p50"] > 0 for step in (*alone.values(), *crowded.values()))
    assert alone["resume"]["p50"] > alone["resume"]["stages"]["restore"] > 0
    assert sum(step["samples"] for name, step in crowded.items() if name.startswith("create, pool")) == 16
    figures = {"resume": 50, "pause": 100, "stall of a snapshot": 100}
    missed = [name for name, most in figures.items() if alone[name]["p50"] >= most]
    assert [name for name in figures if f"{name} took" in done.stderr] == missed
    assert done.returncode == bool(missed)
    assert {*alone, "16 at once"} <= {text.strip() for text in ElementTree.parse(chart).getroot().itertext()}
    assert cluster.api.get("/v2/sandboxes").json() == []
