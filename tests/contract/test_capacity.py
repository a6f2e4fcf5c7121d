"""A cluster that is asked for more than it holds, a client that gives up, and a node that is drained."""

import contextlib
import re
import socket
from concurrent.futures import ThreadPoolExecutor

from tests.framework import leaks
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create
from tests.framework.waiting import SCALE, until


@contextlib.contextmanager
def frozen_nodelet(cluster):
    pid = cluster.services()["node-1"]["pid"]
    cluster.host.sh(f"kill -STOP {pid}")
    try:
        yield
    finally:
        cluster.host.sh(f"kill -CONT {pid}")


def post_create(cluster):
    return cluster.api.post("/sandboxes", json={"templateID": "base", "timeout": 3600})


def test_creates_beyond_a_nodes_limit_or_its_disk_are_told_why_and_may_try_again(own_cluster):
    cluster = own_cluster(AENV_NODE_MAX_SANDBOXES="3", AENV_SCHEDULER_QUEUE_SECONDS=str(1 / SCALE))

    with ThreadPoolExecutor(100) as pool:
        replies = list(pool.map(post_create, [cluster] * 100))

    refused = [reply for reply in replies if not reply.is_success]
    assert len(refused) == 97
    for reply in refused:
        assert (reply.status_code, int(reply.headers["retry-after"]) > 0) == (429, True)
        assert re.search(r"maximum number of concurrent.*node\.max_sandboxes", reply.json()["message"])
    cluster.kill_all()

    records = cluster.host.node_folder(cluster) / "sandboxes"
    cluster.host.sh(f"mount -t tmpfs -o size=32m full {records}; head -c 30M /dev/zero >{records}/.filler")
    try:
        until(lambda: cluster.kill_all() or "of its disk are free" in post_create(cluster).text, "it refuses")
    finally:
        cluster.host.sh(f"umount -l {records}")
    until(lambda: post_create(cluster).is_success, "the node has room again")


def test_a_client_that_hangs_up_during_a_create_leaves_nothing(cluster):
    until(lambda: not leaks.guests(cluster), "earlier guests are cleared")
    body = '{"templateID": "base", "timeout": 3600}'
    head = f"POST /sandboxes HTTP/1.1\r\nHost: aenv\r\nX-API-Key: {cluster.api_key}\r\n"

    def starting():
        return cluster.api.get("/nodes/node-1").json()["sandboxStartingCount"]

    with socket.create_connection(("127.0.0.1", cluster.port)) as client, frozen_nodelet(cluster):
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        until(starting, "the node has been asked")
        hang_ups = cluster.log("gateway").count("the client hung up")
        client.close()
        until(lambda: cluster.log("gateway").count("the client hung up") > hang_ups, "the gateway knows")

    until(lambda: not starting() and not cluster.api.get("/v2/sandboxes").json(), "it is started and ended")
    until(lambda: not leaks.guests(cluster), "its cell is cleared")


def test_a_drain_moves_a_sandbox_under_its_users_hands(own_cluster):
    cluster = own_cluster(nodes=2)
    sandbox = create()
    start_rememberer(sandbox)
    remember(sandbox, "kept")
    sandbox.files.write("note", "written")
    before = cluster.detail(sandbox.sandbox_id)
    path = f"/nodes/{before['nodeID']}/drain"

    with ThreadPoolExecutor(1) as pool:
        draining = pool.submit(cluster.api.post, path, timeout=None)
        while not draining.done():
            assert cluster.detail(sandbox.sandbox_id)["state"] == "running"

    node = draining.result().raise_for_status().json()
    assert (node["status"], node["sandboxCount"]) == ("draining", 0)
    assert cluster.detail(sandbox.sandbox_id)["nodeID"] != before["nodeID"]
    assert (remember(sandbox), sandbox.files.read("note")) == (["kept"], "written")
    assert cluster.detail(create().sandbox_id)["nodeID"] != before["nodeID"]
    assert cluster.api.delete(path).json()["status"] == "ready"
    assert cluster.api.post("/nodes/nowhere/drain").status_code == 404
