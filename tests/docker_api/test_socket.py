"""What `aenv docker` does that Docker has no counterpart for. tests/beside_docker has the rest."""

import re
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from docker.errors import APIError

from aenv import Network, Sandbox
from aenv_cli.docker import server
from tests.cli.terminal import COMMAND, refusal, run
from tests.framework.faults import guest_pid
from tests.framework.hibernation import await_sleep
from tests.framework.sandboxes import PATIENCE, sh
from tests.framework.waiting import until

# Any template with its tag is an image.
BASE = "base:default"
WAITS = "tail -f /dev/null"
SERVES = ["sh", "-c", "cd /tmp; echo $SECRET >index.html; echo began; exec python3 -m http.server 8000"]
# It waits with no timer.
LISTENS = """
import socket
listener = socket.create_server(("", 8000))
while True:
    with listener.accept()[0] as client:
        client.recv(999)
        client.send(b"HTTP/1.0 200 OK\\r\\n\\r\\nup")
"""
MAKES_ONE = (
    f"import docker; docker.from_env().containers.run('{BASE}', '{WAITS}', detach=True, mem_limit='256m')"
)


def sandbox_of(container):
    return SimpleNamespace(sandbox_id=container.attrs["GraphDriver"]["Data"]["SandboxID"])


def page_of(container):
    container.reload()
    try:
        return httpx.get(
            f"http://127.0.0.1:{container.ports['8000/tcp'][0]['HostPort']}", timeout=PATIENCE
        ).text
    except httpx.TransportError:
        return None


def refused(call, *arguments, **options):
    with pytest.raises(APIError) as caught:
        call(*arguments, **options)
    return caught.value.status_code, caught.value.explanation


def test_a_programs_exit_code_is_passed_on_and_its_containers_are_removed(cluster):
    assert run("docker", "--", sys.executable, "-Pc", f"{MAKES_ONE}; exit(7)").returncode == 7
    assert cluster.api.get("/v2/sandboxes").json() == []

    waiting = f"{MAKES_ONE}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "docker", "--", sys.executable, "-Pc", waiting], **pipes) as process:
        process.stdout.readline()
        assert len(cluster.api.get("/v2/sandboxes").json()) == 1
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert cluster.api.get("/v2/sandboxes").json() == []


def test_only_its_user_can_open_a_socket_and_it_replaces_nothing_in_use(cluster, serve, tmp_path):
    socket = serve()
    assert stat.S_IMODE(socket.path.stat().st_mode) == 0o600
    (notes := tmp_path / "notes").write_text("kept")
    for path in (socket.path, notes):
        assert "it is in use, or is no socket" in refusal("docker", "--socket", path)
    assert (socket.client.ping(), notes.read_text()) == (True, "kept")
    assert "give a command" in refusal("docker")
    assert "cannot run missing" in refusal("docker", "--", "missing")


def test_what_has_no_meaning_in_a_sandbox_is_refused_by_name(cluster, serve):
    client = serve().client
    for options, name in [
        ({"volumes": ["/etc:/host"]}, "the bind mount of /etc"),
        ({"devices": ["/dev/kvm"]}, "Devices"),
        ({"device_requests": [{"Count": -1, "Capabilities": [["gpu"]]}]}, "DeviceRequests"),
        ({"network_mode": "host"}, "the network mode host"),
        ({"pid_mode": "host"}, "PidMode"),
        ({"read_only": True}, "ReadonlyRootfs"),
        ({"cap_drop": ["ALL"]}, "CapDrop"),
        ({"security_opt": ["no-new-privileges"]}, "SecurityOpt=no-new-privileges"),
        ({"ports": {"53/udp": None}}, "publishing the port 53/udp"),
        ({"platform": "linux/s390x"}, "the platform linux/s390x"),
    ]:
        status, message = refused(client.containers.create, BASE, "true", **options)
        assert (status, message.partition(":")[0]) == (400, f"aenv does not offer {name}")
    assert refused(client.secrets.list) == (501, "GET /v1.45/secrets is not supported by aenv")
    assert refused(client.images.remove, BASE)[0] == 409
    assert cluster.api.get("/v2/sandboxes").json() == []


@pytest.mark.core
def test_limits_are_the_sandboxs_size_and_no_pid_is_one_of_this_host(cluster, serve):
    client = serve().client
    box = client.containers.run(BASE, WAITS, detach=True, mem_limit="200m", nano_cpus=1_500_000_000)
    detail = cluster.detail(sandbox_of(box).sandbox_id)
    assert (detail["cpuCount"], detail["memoryMB"]) == (2, 200)
    assert box.exec_run(["python3", "-c", "bytearray(b'x') * (400 << 20)"]).exit_code in (1, 137)

    client.api.exec_start(made := client.api.exec_create(box.id, "sleep 100")["Id"], detach=True)
    box.reload()
    for pid in (box.attrs["State"]["Pid"], client.api.exec_inspect(made)["Pid"]):
        assert pid > int(Path("/proc/sys/kernel/pid_max").read_text())


@pytest.mark.core
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_of_the_socket_loses_no_container(cluster, serve, ending):
    socket = serve()
    client, options = socket.client, {"detach": True, "network": socket.client.networks.create("inner").name}
    web = client.containers.run(
        BASE, SERVES, name="web", ports={8000: None}, environment={"SECRET": "s3cr3t"}, **options
    )
    client.containers.run(BASE, "sh -c 'touch /tmp/kept; exit 3'", name="ended", **options).wait()
    client.containers.run(BASE, WAITS, name="paused", detach=True).pause()
    client.containers.create(BASE, "curl -s web:8000", name="new", network="inner")
    ends = client.containers.run(
        BASE, ["sh", "-c", "until [ -e /tmp/go ]; do sleep 0.1; done; exit 4"], name="ends", detach=True
    )
    until(lambda: page_of(web), "it serves")
    until(
        lambda: "ports" in cluster.detail(sandbox_of(web).sandbox_id)["metadata"]["docker.state"].lower(),
        "its port is stored",
    )
    assert "s3cr3t" not in cluster.api.get("/v2/sandboxes").text

    socket.stop(ending)
    sh(Sandbox.connect(sandbox_of(ends).sandbox_id), "touch /tmp/go")
    socket.start()

    get = socket.client.containers.get
    assert [get(name).wait()["StatusCode"] for name in ("ended", "ends")] == [3, 4]
    states = {it.name: it.status for it in socket.client.containers.list(all=True)}
    assert states == {
        "web": "running",
        "ended": "exited",
        "ends": "exited",
        "paused": "paused",
        "new": "created",
    }
    assert (page_of(get("web")), get("web").ports) == ("s3cr3t\n", web.ports)
    assert "SECRET=s3cr3t" in get("web").attrs["Config"]["Env"]
    assert get("web").logs(stderr=False) == b"began\n"
    assert get("ended").get_archive("/tmp/kept")[1]["name"] == "kept"
    get("paused").unpause()
    assert get("paused").exec_run("true").exit_code == 0
    get("new").start()
    assert (get("new").wait()["StatusCode"], get("new").logs()) == (0, b"s3cr3t\n")
    assert serve().client.containers.list(all=True) == []


@pytest.mark.core
def test_a_platform_fault_is_an_error_and_never_an_exit_code(cluster, serve):
    socket = serve()
    client, says = socket.client, ["sh", "-c", "echo began; sleep 1000"]
    attached = socket.docker("run", "--name", "box", BASE, *says)
    assert attached.stdout.readline() == "began\n"
    box = client.containers.get("box")
    execed, waiting = socket.docker("exec", "box", *says), socket.docker("wait", "box")
    assert execed.stdout.readline() == "began\n"
    output = client.api.exec_start(made := client.api.exec_create(box.id, says)["Id"], stream=True)
    assert next(output) == b"began\n"

    cluster.host.sh(f"kill -KILL {guest_pid(cluster, sandbox_of(box))}")

    assert b"platform fault" in b"".join(output)
    for call in (lambda: client.api.exec_inspect(made), box.reload, box.wait, box.logs, box.start):
        status, message = refused(call)
        assert (status, message.partition(":")[0]) == (500, "platform fault")
    for command in (attached, execed):
        assert "platform fault" in command.communicate()[1]
        assert command.returncode
    assert (waiting.communicate()[0], waiting.returncode) == ("", 1)
    assert [it["State"] for it in client.api.containers(all=True)] == ["dead"]
    box.stop()
    box.remove()


def test_a_command_outlasts_a_pause_and_a_container_a_restart_of_the_cluster(own_cluster, serve):
    cluster, socket = own_cluster(), serve()
    counts = "echo began; for i in $(seq 30); do echo $i; sleep 0.05; done; exit 6"
    expected = "".join(f"{number}\n" for number in range(1, 31))
    box = socket.client.containers.run(BASE, WAITS, detach=True)

    execed = socket.docker("exec", box.id, "sh", "-c", counts)
    assert execed.stdout.readline() == "began\n"
    box.pause()
    box.unpause()
    assert (execed.stdout.read(), execed.communicate()[1], execed.returncode) == (expected, "", 6)

    box.exec_run("touch /dev/shm/kept")
    cluster.down()
    cluster.up()
    assert box.exec_run("ls /dev/shm") == (0, b"kept\n")


@pytest.mark.core
def test_a_container_that_is_larger_than_any_host_is_an_error_and_does_not_wait(cluster, serve):
    host_mib = int(cluster.host.sh("grep MemTotal /proc/meminfo").split()[1]) >> 10
    status, message = refused(serve().client.containers.create, BASE, "true", mem_limit=f"{host_mib + 1}m")
    assert status == 500
    assert message.endswith(f"would pass the {host_mib} MiB of memory that its host has")


def test_a_container_waits_for_room_and_a_stopped_one_takes_none(own_cluster, serve):
    own_cluster(AENV_NODE_MAX_SANDBOXES="1", AENV_SCHEDULER_QUEUE_SECONDS="0")
    containers = serve().client.containers
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda it: containers.run(BASE, f"echo {it}"), "ab")) == [b"a\n", b"b\n"]
    assert [it.status for it in containers.list(all=True)] == ["exited"] * 2


@pytest.mark.core
def test_an_idle_container_hibernates_and_any_use_wakes_it(hibernating_cluster, serve):
    client = serve().client
    idle = client.containers.run(BASE, WAITS, detach=True)
    web = client.containers.run(BASE, ["python3", "-c", LISTENS], ports={8000: None}, detach=True)
    for it in (idle, web):
        await_sleep(hibernating_cluster, sandbox_of(it))
    assert (idle.exec_run("echo awake").output, page_of(web)) == (b"awake\n", "up")
    await_sleep(hibernating_cluster, sandbox_of(idle))
    idle.stop()
    assert idle.wait()["StatusCode"] == 137


@pytest.mark.core
def test_a_network_that_docker_set_up_can_be_forked(cluster, serve):
    client = serve().client
    inner = client.networks.create("inner")
    options = {"detach": True, "network": "inner"}
    client.containers.run(BASE, SERVES, name="web", environment={"SECRET": "seeded"}, **options)
    client.containers.run(BASE, "true", name="seed", **options).wait()
    app = client.containers.run(BASE, WAITS, name="app", **options)
    until(lambda: not app.exec_run("curl -s web:8000").exit_code, "it serves")
    seed = sandbox_of(client.containers.get("seed")).sandbox_id
    until(lambda: cluster.detail(seed)["state"] == "paused", "the stopped one is paused")
    inner.reload()

    [copy] = Network(inner.attrs["Options"]["aenv.network"]).fork(count=1)
    sh(copy["web"], "echo changed >/tmp/index.html")
    assert sh(copy["app"], "curl -s web:8000") == "changed"
    assert app.exec_run("curl -s web:8000").output == b"seeded\n"


def test_the_manual_lists_every_route():
    page = (Path(__file__).parents[2] / "docs/reference/docker.md").read_text()
    listed = set(re.findall(r"`((?:GET|POST|PUT|DELETE) /\S*)`", page.partition("\n## Routes")[2]))
    served = {f"{it.method} {it.path.replace(':.+', '')}" for table in server.TABLES for it in table}
    assert listed == served
