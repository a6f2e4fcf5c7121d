import contextlib
import hashlib
import os
import socket
import ssl
import threading

import pytest

from aenv_core.guest import CONTROL_PORT, ENVD_PORT
from aenv_core.v1.scheduler_pb2 import SandboxId
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from tests.framework.faults import stopped
from tests.framework.hibernation import await_sleep, story
from tests.framework.sandboxes import PATIENCE, create, sh
from tests.framework.tunnels import dial_node
from tests.framework.waiting import until

# Greets first, as many servers do, and answers only once its client has finished sending.
SERVER = """
import hashlib, socket, sys
server = socket.create_server((sys.argv[1], 7000))
open("ready", "w").close()
while True:
    with server.accept()[0] as client:
        client.sendall(b"hello\\n")
        client.sendall(hashlib.file_digest(client.makefile("rb"), "md5").digest())
"""


@pytest.fixture
async def dial(cluster, sandbox):
    async with dialling(cluster, sandbox) as dial:
        yield dial


@contextlib.asynccontextmanager
async def dialling(cluster, sandbox):
    async with cluster.connect("scheduler") as connection:
        found = await connection.stub(SchedulerStub).GetSandbox(SandboxId(sandbox_id=sandbox.sandbox_id))
    opened = []

    def dial(port, sandbox_id=sandbox.sandbox_id, token=cluster.token):
        client = dial_node(cluster, found.traffic_address)
        opened.append(client)
        head = f"CONNECT {sandbox_id}:{port} HTTP/1.1\r\nProxy-Authorization: Bearer {token}\r\n\r\n"
        client.sendall(head.encode())
        reader = client.makefile("rb")
        status = int(reader.readline().split()[1])
        while reader.readline().strip():
            pass
        return status, client, reader

    yield dial
    for client in opened:
        client.close()


@pytest.mark.parametrize("bound_to", ["0.0.0.0", "127.0.0.1"])
def test_bytes_pass_both_ways_with_half_close(sandbox, dial, bound_to):
    sandbox.files.write("server.py", SERVER)
    sandbox.commands.run(f"python server.py {bound_to}", background=True, timeout=0)
    sh(sandbox, "until [ -e ready ]; do sleep 0.02; done")
    data = os.urandom(16 << 20)

    status, client, reader = dial(7000)
    sender = threading.Thread(target=lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR)))
    sender.start()

    assert (status, reader.read()) == (200, b"hello\n" + hashlib.md5(data).digest())
    sender.join()


def test_each_refusal_has_its_status(dial):
    assert dial(ENVD_PORT, token="wrong")[0] == 407
    assert dial(ENVD_PORT, sandbox_id="unknown")[0] == 404
    assert dial(CONTROL_PORT)[0] == 403
    assert dial(7001)[0] == 502
    assert dial(70000)[0] == 400
    assert dial(ENVD_PORT, token="x" * 5000)[0] == 400


def test_a_pause_closes_the_tunnels(sandbox, dial):
    status, _, reader = dial(ENVD_PORT)

    sandbox.pause()

    assert (status, reader.read(), dial(ENVD_PORT)[0]) == (200, b"", 404)


async def test_a_request_that_has_yet_to_reach_envd_keeps_its_sandbox_awake(hibernating_cluster):
    """As when the guest's kernel, short of memory, has dropped a packet of it."""
    cluster, sandbox = hibernating_cluster, create()
    async with dialling(cluster, sandbox) as dial:
        _, client, reader = dial(ENVD_PORT)
        client.sendall(b"GET /health HTTP/1.1\r\n")
        for _ in range(2):
            await_sleep(cluster, create())
        assert story(cluster, sandbox)[-1:] != ["hibernated"]

        client.sendall(b"Host: guest\r\n\r\n")

        assert reader.readline().split()[1] == b"204"
        await_sleep(cluster, sandbox)


async def test_a_request_that_was_only_sent_off_reaches_a_sandbox_that_hibernates(hibernating_cluster):
    cluster, sandbox = hibernating_cluster, create()
    token = cluster.detail(sandbox.sandbox_id)["envdAccessToken"]
    async with dialling(cluster, sandbox) as dial:
        _, client, _ = dial(ENVD_PORT)
        await_sleep(cluster, sandbox)

        head = f"POST /files?path=note&username=user HTTP/1.1\r\nX-Access-Token: {token}\r\n"
        request = f"{head}Content-Type: application/octet-stream\r\nContent-Length: 2\r\n\r\nhi"
        # The node reads the request and its end together, so no reply can come between them.
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with stopped(cluster, cluster.services()["node-1"]["pid"]):
            client.sendall(request.encode())
            client.setblocking(False)
            with pytest.raises(ssl.SSLWantReadError):
                client.unwrap()
        client.settimeout(PATIENCE)
        client.unwrap().close()

        until(lambda: "woke" in story(cluster, sandbox), "it wakes")
        until(lambda: sh(sandbox, "cat note || true") == "hi", "the file is written")
