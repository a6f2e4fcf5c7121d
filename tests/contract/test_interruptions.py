"""A request that the platform cuts off is the platform's fault, and no other request is."""

import signal

import pytest

from aenv_core.errors import AenvError
from tests.contract.test_blame import assert_gives_no_result, start
from tests.contract.test_grpc import reach
from tests.framework import faults
from tests.framework.sandboxes import create, resume, sh
from tests.framework.waiting import SCALE

SIGNALS = [signal.SIGKILL, signal.SIGTERM]
WAITS = "echo ready; sleep 600"


def blame(cluster, sandbox):
    return [(it["type"], it["detail"]) for it in faults.events(cluster, sandbox) if it["platformFault"]]


def cut_because(cause):
    return [("interrupted", f"a request to it was cut off, because {cause}")]


@pytest.mark.core
@pytest.mark.parametrize("number", SIGNALS, ids=lambda it: it.name)
@pytest.mark.parametrize("service", ["nodelet", "gateway"])
def test_a_restart_masks_only_the_sandboxes_whose_requests_it_cuts(cluster, service, number):
    busy, idle, left = create(), create(), create()
    start(left, WAITS).disconnect()
    command = start(busy, WAITS)
    # A gateway that dies just after a client has hung up gets the blame for that request too.
    sh(idle, f"sleep {2 * SCALE}")

    if service == "nodelet":
        cluster.host.restart_nodelet(cluster, number)
    else:
        cluster.restart(service, number)

    assert_gives_no_result(command)
    cause = "its nodelet was restarted" if service == "nodelet" else "a gateway stopped"
    assert [blame(cluster, it) for it in (busy, idle, left)] == [cut_because(cause), [], []]
    assert sh(busy, "pgrep -cx sleep") == "1"


@pytest.mark.parametrize("number", SIGNALS, ids=lambda it: it.name)
async def test_over_grpc_too_a_restart_that_cuts_a_call_is_the_platforms_fault(cluster, sandbox, number):
    async with reach(cluster, sandbox) as tool:
        events = tool.start("sleep", "600")
        assert (await anext(events)).pid
        cluster.host.restart_nodelet(cluster, number)
        with pytest.raises(AenvError):
            await anext(events)

    assert blame(cluster, sandbox) == cut_because("its nodelet was restarted")


def test_a_stream_that_its_user_cuts_by_a_pause_blames_nobody_then_or_later(cluster, sandbox):
    command = start(sandbox, WAITS)

    sandbox.pause()

    assert_gives_no_result(command)
    resume(sandbox)
    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    assert blame(cluster, sandbox) == []


def test_a_drain_masks_only_the_sandboxes_whose_requests_it_cuts(own_cluster):
    cluster = own_cluster(nodes=2)
    cluster.api.post("/nodes/node-2/drain", timeout=None).raise_for_status()
    busy, idle = create(), create()
    sh(idle, "true")
    command = start(busy, WAITS)
    cluster.api.delete("/nodes/node-2/drain").raise_for_status()

    cluster.api.post("/nodes/node-1/drain", timeout=None).raise_for_status()

    assert_gives_no_result(command)
    assert [blame(cluster, it) for it in (busy, idle)] == [cut_because("its node was drained"), []]


def test_stopping_the_cluster_masks_only_the_sandboxes_whose_requests_it_cuts(own_cluster):
    cluster, busy, idle = own_cluster(), create(), create()
    sh(idle, "true")
    command = start(busy, WAITS)

    cluster.down()
    cluster.up()

    assert_gives_no_result(command)
    assert {kind for kind, _ in blame(cluster, busy)} == {"interrupted"}
    assert blame(cluster, idle) == []
