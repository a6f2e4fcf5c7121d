"""Traffic finds its sandbox with as little help from the scheduler as can be, and never finds another."""

import asyncio

from aenv_core.errors import Unavailable
from aenv_core.v1 import sandbox_pb2
from tests.framework.waiting import eventually
from tests.gateway.fakes import FakeNode, answering, saying, to


async def test_requests_share_one_look_up_and_reuse_their_tunnels(client, scheduler, node):
    sandbox = scheduler.add(node)
    node.guests[sandbox.id] = saying("hello")
    await asyncio.gather(*(client.get("/x", headers=to(sandbox)) for _ in range(8)))
    opened = node.tunnels_opened
    for _ in range(50):
        assert (await client.get("/x", headers=to(sandbox))).text == "hello"
    assert (scheduler.calls["get"], node.tunnels_opened) == (1, opened)


async def test_traffic_flows_while_the_scheduler_is_down_but_a_doubt_is_not_called_a_death(
    client, scheduler, node
):
    sandbox = scheduler.add(node)
    node.guests[sandbox.id] = answering(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
    await client.get("/health", headers=to(sandbox))
    scheduler.failure = Unavailable("down")
    assert (await client.get("/health", headers=to(sandbox))).status_code == 204
    node.stop(sandbox.id)
    assert (await client.get("/health", headers=to(sandbox))).status_code == 503


async def test_traffic_follows_a_sandbox_to_another_node_though_the_scheduler_lags(client, scheduler, node):
    sandbox = scheduler.add(node)
    node.guests[sandbox.id] = saying("first")
    assert (await client.get("/x", headers=to(sandbox))).text == "first"
    async with FakeNode() as other:
        node.stop(sandbox.id)
        other.guests[sandbox.id] = saying("second")
        request = asyncio.create_task(client.post("/x", headers=to(sandbox)))
        await eventually(lambda: scheduler.calls["get"] > 2, "the gateway has asked twice more")
        sandbox.traffic_address, sandbox.status.epoch = other.address, 2
        assert (await request).text == "second"


async def test_a_paused_ended_or_unknown_sandbox_was_not_found(client, scheduler, node):
    paused, ended = scheduler.add(node), scheduler.add(node)
    for sandbox in (paused, ended):
        node.guests[sandbox.id] = saying("up")
        await client.get("/health", headers=to(sandbox))
        node.stop(sandbox.id)
    paused.status.state = sandbox_pb2.SANDBOX_STATE_PAUSED
    del scheduler.sandboxes[ended.id]
    for sandbox in (paused, ended, sandbox_pb2.Sandbox(id="unknown"), sandbox_pb2.Sandbox(id="a:1 b")):
        response = await client.get("/health", headers=to(sandbox))
        assert response.status_code == 502
        assert response.json() == {
            "code": 502,
            "message": "The sandbox was not found",
            "sandboxId": sandbox.id,
        }


async def test_a_request_that_changes_something_is_never_sent_twice(client, scheduler, node):
    seen = []

    async def answers_once(reader, writer):
        seen.append((await reader.readuntil(b"\r\n\r\n")).split()[1])
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        seen.append((await reader.readuntil(b"\r\n\r\n")).split()[1])

    sandbox = scheduler.add(node)
    node.guests[sandbox.id] = answers_once
    await client.get("/first", headers=to(sandbox))
    assert (await client.get("/read", headers=to(sandbox))).status_code == 204
    assert "was cut off" in (await client.post("/write", headers=to(sandbox))).json()["message"]
    assert seen == [b"/first", b"/read", b"/read", b"/write"]


async def test_open_requests_are_limited_for_a_sandbox_and_in_all(client, scheduler, node):
    waiting = []
    one, other = scheduler.add(node), scheduler.add(node)
    node.guests[one.id] = node.guests[other.id] = answering(b"", heads=waiting)
    held = [asyncio.create_task(client.get("/x", headers=to(one))) for _ in range(20)]
    await eventually(lambda: len(waiting) == 20, "one sandbox has all that it may")
    refused = await client.get("/x", headers=to(one))
    assert (refused.status_code, "max_sandbox_streams" in refused.text) == (429, True)

    held += [asyncio.create_task(client.get("/x", headers=to(other))) for _ in range(10)]
    await eventually(lambda: len(waiting) == 30, "the gateway is full")
    refused = await client.get("/x", headers=to(other))
    assert (refused.status_code, "gateway.max_streams" in refused.text) == (429, True)

    node.guests[one.id] = saying("room")
    for request in held:
        request.cancel()

    async def has_room():
        return (await client.get("/x", headers=to(one))).text == "room"

    await eventually(has_room, "those that hung up count no more")
