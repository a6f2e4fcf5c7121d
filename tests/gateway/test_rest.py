"""The REST API's refusals, and what it answers when the scheduler fails."""

import asyncio
import json
import re

import pytest

from aenv_core import errors
from tests.framework.waiting import eventually
from tests.gateway.fakes import KEY

BASE = {"templateID": "base"}


def message(response, status):
    body = response.json()
    assert (response.status_code, body["code"]) == (status, status), body
    return body["message"]


async def test_only_health_the_description_and_signed_uploads_need_no_key(client, scheduler):
    del client.headers["X-API-Key"]
    assert (await client.get("/health")).status_code == 204
    description = (await client.get("/openapi.json")).json()
    keyless = [
        (method, path)
        for path, methods in description["paths"].items()
        for method, entry in methods.items()
        if entry.get("security") == []
    ]
    assert keyless == [("put", "/templates/{templateID}/files/{hash}"), ("get", "/health")]
    for path, methods in description["paths"].items():
        for method in (method for method in methods if (method, path) not in keyless):
            url = re.sub(r"\{\w+\}", "x", path)
            assert "missing" in message(await client.request(method, url), 401)
            assert "wrong" in message(
                await client.request(method, url, headers={"X-API-Key": b"e2b_\xff"}), 401
            )
    assert not scheduler.calls
    assert (
        await client.post("/v2/sandboxes", json=BASE, headers={"Authorization": f"Bearer {KEY}"})
    ).is_success


async def test_the_description_is_whole(client):
    response = await client.get("/openapi.json")
    description = response.json()
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) == set(
        description["components"]["schemas"]
    )
    operations = [
        entry
        for path, methods in description["paths"].items()
        if path != "/health"
        for entry in methods.values()
    ]
    assert len({entry["operationId"] for entry in operations if entry["description"]}) == len(operations)
    assert description["components"]["schemas"]["NewSandbox"]["required"] == ["templateID"]
    assert {"expiresAt", "nodeID", "memoryMB"} <= set(
        description["components"]["schemas"]["SandboxDetail"]["required"]
    )


BAD_BODIES = {
    b"{": "invalid JSON",
    b'{"templateID": "caf\xe9"}': "invalid JSON",
    b"[" * 100_000: "invalid JSON",
    b"[]": "should be an object",
    b"": "templateID is required",
    b'{"templateID": "\\ud800"}': "invalid JSON",
    b'{"templateID": 7}': "templateID is wrong",
    b'{"templateID": "base", "timeout": -1}': "timeout is wrong",
    b'{"templateID": "base", "timeout": 1e99}': "timeout is wrong",
    b'{"templateID": "base", "timeout": NaN}': "timeout is wrong",
    b'{"templateID": "base", "timeout": true}': "timeout is wrong",
    b'{"templateID": "base", "cpuCount": 0}': "cpuCount is wrong",
    b'{"templateID": "base", "autoPause": "no"}': "autoPause is wrong",
    b'{"templateID": "base", "metadata": {"a": 1}}': "metadata.a is wrong",
    b'{"templateID": "base", "network": {"allowOut": "x"}}': "network.allowOut is wrong",
    b'{"templateID": "base", "autoPauseMemory": false, "autoResume": {"enabled": true}}': "autoResume",
    b'{"templateID": "base", "secure": false, "network": {"allowPublicTraffic": false}}': "secure=false",
}


async def test_a_bad_request_names_its_fault_and_does_nothing(client, scheduler):
    for body, cause in BAD_BODIES.items():
        assert cause in message(await client.post("/sandboxes", content=body), 400), body[:80]
    for query in ("limit=0", "limit=101", "state=dead", "order=up", "startedAfter=today", "metadata=a"):
        assert query.partition("=")[0] in message(await client.get(f"/v2/sandboxes?{query}"), 400)
    assert "start" in message(await client.get(f"/sandboxes/x/metrics?start={10**20}"), 400)
    assert "no route" in message(await client.get("/nothing"), 404)
    assert "takes POST" in message(await client.get("/sandboxes/x/pause"), 405)
    assert not scheduler.calls


async def test_what_is_not_offered_is_refused_by_name(client, scheduler):
    options = {
        "volumeMounts": {"volumeMounts": [{"name": "v", "path": "/v"}]},
        "iam": {"iam": {"tokens": {"aws": {"audience": "x"}}}},
        "customExtensionParams": {"customExtensionParams": {"a": 1}},
        "rules": {"network": {"rules": {"example.test": [{"transform": {}}]}}},
        "egressProxy": {"network": {"egressProxy": {"address": "proxy.test:1080"}}},
        "dnsServers": {"network": {"dnsServers": ["192.0.2.1"]}},
        "httpsPorts": {"network": {"httpsPorts": [8443]}},
        "exposeLocalhostPorts": {"network": {"exposeLocalhostPorts": False}},
    }
    for name, option in options.items():
        assert name in message(await client.post("/v2/sandboxes", json=BASE | option), 400)
    for name in ("rules", "egressProxy", "dnsServers"):
        assert name in message(await client.put("/sandboxes/x/network", json=options[name]["network"]), 400)
    for path in ("/volumes", "/secrets"):
        response = await client.post(path, json={})
        assert message(response, 400).startswith("aenv ")
        assert response.json()["error_code"] == "unsupported"
    assert not scheduler.calls


async def test_empty_options_unknown_fields_and_a_bom_are_accepted(client, scheduler):
    empty = {"volumeMounts": [], "iam": {"tokens": {}}, "network": {"rules": {}, "egressProxy": None}}
    body = json.dumps(BASE | empty | {"timeout": 60.0, "metadata": None, "mcp": {"exa": {}}, "novel": 1})
    assert (await client.post("/v2/sandboxes", content=body.encode("utf-8-sig") + b"\r\n")).status_code == 201


async def test_a_large_body_is_refused_with_or_without_a_length(client):
    async def chunks():
        for _ in range(5):
            yield b" " * (1 << 20)

    for content in (b" " * (5 << 20), chunks()):
        assert "4 MiB" in message(await client.post("/v2/sandboxes", content=content), 413)


@pytest.mark.parametrize("failure", [errors.Unavailable("cannot reach node-1"), errors.TimedOut("no answer")])
async def test_a_call_that_may_have_made_something_is_never_retried(client, scheduler, failure):
    sandbox = scheduler.add()
    scheduler.failure = failure
    for path in ("/sandboxes", "/v2/sandboxes"):
        assert str(failure) in message(await client.post(path, json=BASE), 500)
    for verb in ("fork", "snapshots"):
        assert str(failure) in message(await client.post(f"/sandboxes/{sandbox.id}/{verb}"), 500)
    assert (await client.get(f"/sandboxes/{sandbox.id}")).status_code in (503, 504)


async def test_a_create_that_never_left_the_gateway_may_be_retried(client):
    async def refused():
        return (await client.post("/v2/sandboxes", json=BASE)).status_code == 503

    await eventually(refused, "the gateway knows that no scheduler listens")


async def test_a_full_cluster_is_a_retryable_error_that_names_the_limit(client, scheduler):
    sandbox = scheduler.add()
    made, refused = (await client.post(f"/sandboxes/{sandbox.id}/fork", json={"count": 2})).json()
    assert list(made) == ["sandbox"]
    assert refused == {"error": {"code": 429, "message": "the node is full"}}

    scheduler.failure = errors.NoCapacity("no node has 512 MiB free")
    response = await client.post("/v2/sandboxes", json=BASE)
    assert message(response, 429) == "no node has 512 MiB free"
    assert response.headers["retry-after"].isdigit()


async def test_the_scheduler_learns_that_a_creator_has_hung_up(client, scheduler):
    scheduler.gate.clear()
    creating = asyncio.create_task(client.post("/v2/sandboxes", json=BASE))
    await eventually(lambda: scheduler.calls["create"], "the create has begun")
    creating.cancel()
    await eventually(lambda: scheduler.calls["cancelled"], "the call is cancelled")


async def test_a_request_id_reaches_the_reply_the_log_and_the_scheduler(client, scheduler, gateway):
    sandbox = scheduler.add()
    response = await client.get(f"/sandboxes/{sandbox.id}", headers={"X-Request-Id": "rollout-7"})
    assert response.headers["x-request-id"] == scheduler.request_ids[-1] == "rollout-7"
    [line] = await eventually(
        lambda: [x for x in gateway.lines() if x.get("request_id") == "rollout-7"], "it is logged"
    )
    assert (line["sandbox_id"], line["status"]) == (sandbox.id, 200)

    response = await client.get(f"/sandboxes/{sandbox.id}", headers={"X-Request-Id": b"\xff bad"})
    assert response.headers["x-request-id"] == scheduler.request_ids[-1] != "rollout-7"
    assert KEY not in gateway.log.read_text()
    assert sandbox.access_token not in gateway.log.read_text()


async def test_notices_and_memory_trouble_reach_rest(client, scheduler):
    path = f"/sandboxes/{scheduler.add().id}"
    (metric,) = (await client.get(f"{path}/metrics")).json()
    assert (metric["oomKills"], metric["thrashing"]) == (2, True)
    (event,) = (await client.get(f"{path}/events")).json()
    assert (event["type"], event["platformFault"], event["detail"]) == ("starved", True, "it waited")
