"""A server in a sandbox that ends its connection in each way, as its client sees it."""

import socket
import time

import httpx
import pytest

from tests.framework.sandboxes import PATIENCE, create, sh

pytestmark = pytest.mark.core

# The path is /<ending>/<bytes of body>/<milliseconds before the ending>.
SERVER = r"""
import fcntl, socket, struct, sys, termios, time
servers = socket.create_server((sys.argv[1], 7000))
open("ready", "w").close()
while True:
    with servers.accept()[0] as client:
        request = client.recv(65536)
        ending, size, wait = request.split()[1].decode().split("/")[1:]
        if b"websocket" in request:
            head = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        elif ending == "whole":
            head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % int(size)
        else:
            head = b"HTTP/1.0 200 OK\r\n\r\n"
        client.sendall(head + bytes(int(size)))
        if ending != "close":
            while int(size) > 1000 and any(fcntl.ioctl(client, termios.TIOCOUTQ, bytes(4))):
                time.sleep(0.01)
            time.sleep(int(wait) / 1000)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
"""


@pytest.fixture(params=["cluster", "hibernating_cluster"], ids=["plain", "tls"])
def any_cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["0.0.0.0", "127.0.0.1"])
def routing(request, any_cluster):
    sandbox = create()
    sandbox.files.write("server.py", SERVER)
    sandbox.commands.run(f"python server.py {request.param}", background=True, timeout=0).disconnect()
    sh(sandbox, "until [ -e ready ]; do sleep 0.02; done")
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "7000"}


def test_a_reset_arrives_as_an_error_and_a_close_does_not(any_cluster, routing, web):
    def get(path):
        return web.get(any_cluster.url + path, headers=routing | {"Connection": "close"}).content

    def read_websocket(path):
        fields = routing | {"Host": "gateway", "Connection": "Upgrade", "Upgrade": "websocket"}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        with socket.create_connection(("127.0.0.1", any_cluster.port), timeout=PATIENCE) as client:
            client.sendall(f"GET {path} HTTP/1.1\r\n{head}\r\n".encode())
            return client.makefile("rb").read()

    for size, wait in [(5, 0)] * 5 + [(5, 50), (2 << 20, 0)]:
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            get(f"/reset/{size}/{wait}")
        with pytest.raises(ConnectionResetError):
            read_websocket(f"/reset/{size}/{wait}")
        assert get(f"/close/{size}/{wait}") == bytes(size)
        assert read_websocket(f"/close/{size}/{wait}").endswith(b"\r\n\r\n" + bytes(size))
    # The reply was whole before the reset.
    assert get("/whole/5/0") == bytes(5)

    with web.stream("GET", f"{any_cluster.url}/close/{32 << 20}/0", headers=routing) as slowly_read:
        assert sum(time.sleep(0.002) or len(part) for part in slowly_read.iter_raw()) == 32 << 20
