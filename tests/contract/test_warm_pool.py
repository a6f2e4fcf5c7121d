"""Creates that find a guest restored ahead of them."""

import time

import pytest
from e2b import Sandbox

from aenv_core import timings
from tests.framework import leaks
from tests.framework.internet import EXAMPLE, Internet
from tests.framework.sandboxes import PATIENCE, sh
from tests.framework.waiting import SCALE, until


def timed_create(cluster, template="base", **fields):
    body = {"templateID": template, "timeout": 3600, **fields}
    reply = cluster.api.post("/v2/sandboxes", json=body, headers={"X-Aenv-Timing": "1"}).raise_for_status()
    sandbox = Sandbox.connect(reply.json()["sandboxID"], timeout=3600, request_timeout=PATIENCE)
    return sandbox, timings.parse(reply.headers["Server-Timing"])


def create_from_the_pool(cluster, **fields):
    def attempt():
        # The node refills only while no create keeps it busy.
        time.sleep(0.3 * SCALE)
        sandbox, stages = timed_create(cluster, **fields)
        if "warm" in stages and "restore" not in stages:
            return sandbox
        sandbox.kill()
        return None

    return until(attempt, "a create finds a guest waiting")


@pytest.mark.core
def test_a_guest_from_the_pool_is_like_any_other_and_none_outlives_its_node(own_cluster):
    cluster = own_cluster(AENV_NODE_WARM_POOL_SIZE="2")
    first, stages = timed_create(cluster)
    assert stages["gateway"] > stages["scheduler"] > stages["nodelet"] > stages["restore"] > 0

    one = create_from_the_pool(cluster, envVars={"WHO": "one"}, allow_internet_access=False)
    two = create_from_the_pool(cluster)

    assert sh(one, "echo $WHO $E2B_SANDBOX_ID; touch mark") == f"one {one.sandbox_id}"
    assert sh(two, "echo $WHO $E2B_SANDBOX_ID; ls") == two.sandbox_id
    assert abs(int(sh(two, "date +%s")) - time.time()) < 5 * SCALE
    assert len({sh(sandbox, "head -c 16 /dev/urandom | cksum") for sandbox in (first, one, two)}) == 3
    with Internet():
        assert [sh(it, f"curl -so /dev/null {EXAMPLE} && echo open || true") for it in (one, two)] == [
            "",
            "open",
        ]
    cluster.down()
    assert leaks.traces(cluster, leaks.tag(cluster)) == []


def test_a_held_guest_that_has_died_is_passed_over_and_snapshots_are_never_held(own_cluster):
    cluster = own_cluster(AENV_NODE_WARM_POOL_SIZE="1", AENV_NODE_POOL_SIZE="0")
    snapshot = create_from_the_pool(cluster).create_snapshot().snapshot_id
    cluster.kill_all()
    until(lambda: not leaks.guests(cluster), "the guests are cleared")

    def held():
        cells = cluster.host.sh(f"ls /run/aenv/{leaks.tag(cluster)}/cells").split()
        return [pid for cell in cells for pid in leaks.processes(cluster, cell)]

    cluster.host.sh(f"kill -9 {' '.join(map(str, until(held, 'a guest is held')))} || true")

    assert sh(timed_create(cluster)[0], "echo fine") == "fine"
    for _ in range(3):
        time.sleep(0.3 * SCALE)
        assert "warm" not in timed_create(cluster, snapshot)[1]
