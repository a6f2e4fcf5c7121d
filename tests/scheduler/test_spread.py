"""Forks whose children go to any node."""

from collections import Counter

from e2b import Sandbox

from aenv_core.errors import AenvError, NoCapacity
from aenv_core.rpc import from_failure
from aenv_core.v1.sandbox_pb2 import RuntimeInfo
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create


async def test_128_children_of_one_capture_fill_the_fitting_nodes_evenly(plane, scheduler, node):
    parent = await scheduler.create()
    node.copies[parent.id].data = "state"
    others = [await plane.node() for _ in range(3)]
    await plane.node(runtime=RuntimeInfo(name="other", version="1.0", cpu="x"))
    reply = await scheduler.fork(parent, 128, spread=True, idempotency_key="key")

    children = [child.sandbox for child in reply]
    assert {(plane.data(child), child.parent_id) for child in children} == {("state", parent.id)}
    counts = Counter(child.node_id for child in children)
    assert counts.keys() == {one.id for one in (node, *others)}
    assert min(counts.values()) >= 16
    assert await scheduler.fork(parent, 128, spread=True, idempotency_key="key") == reply
    assert (len(node.calls["Capture"]), len(await scheduler.listed())) == (1, 129)


async def test_each_child_fails_on_its_own_and_holds_no_room(plane):
    scheduler = await plane.scheduler(queue_seconds=0.5)
    await plane.node(sandboxes=2)
    parent = await scheduler.create()
    (await plane.node(sandboxes=2)).before["Start"].append(AenvError("it did not boot"))
    results = await scheduler.fork(parent, 5, spread=True)
    failures = [type(from_failure(child.failure)) for child in results if child.HasField("failure")]
    assert Counter(failures) == {AenvError: 1, NoCapacity: 2}
    assert (
        len(await scheduler.listed())
        == sum(node.promised.sandboxes for node in (await scheduler.nodes()).values())
        == 3
    )


def test_a_child_on_another_real_node_has_its_parents_memory(own_cluster):
    cluster = own_cluster(nodes=2)
    start_rememberer(parent := create())
    remember(parent, "kept")
    children = cluster.aenv("fork", parent.sandbox_id, "-n", "3", "--spread").stdout.split()
    assert {cluster.detail(child)["nodeID"] for child in children} == {"node-1", "node-2"}
    for child in children:
        assert remember(Sandbox.connect(child), child) == ["kept", child]
