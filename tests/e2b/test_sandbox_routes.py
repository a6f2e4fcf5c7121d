"""The REST routes beyond the basic lifecycle, as the newest Python SDK calls them."""

import json
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
)

from aenv_core.ids import new_id
from aenv_core.tables import ImageSettings
from tests.framework.sandboxes import PATIENCE, create, resume, sh
from tests.framework.waiting import until

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def listed(order=None, limit=None, **query):
    pages, found = Sandbox.list(SandboxQuery(**query), limit=limit, order=order), []
    while pages.has_next:
        found.append([info.sandbox_id for info in pages.next_items()])
    return found if limit else found[0]


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_listing_filters_orders_and_pages(cluster):
    odd = {"a b&c=%41": "é/+ %25"}
    first, second, third = (create(metadata={"run": "7", **more}) for more in (odd, {"n": "2"}, {"n": "3"}))
    one, two, three = (each.sandbox_id for each in (first, second, third))
    second.pause()

    assert listed() == listed(template="base") == listed(metadata={"run": "7"}) == [three, two, one]
    assert listed(order="asc", limit=2) == [[one, two], [three]]
    assert listed(metadata=odd) == [one]
    assert listed(metadata={"run": "7", "n": "3"}) == [three]
    assert listed(state=[SandboxState.PAUSED]) == [two]
    assert listed(state=[SandboxState.RUNNING], limit=1) == [[three], [one]]
    assert listed(started_after=third.get_info().started_at - timedelta(milliseconds=1)) == [three]
    assert listed(template="no-such-template") == listed(metadata={"run": "8"}) == []
    assert [each["sandboxID"] for each in cluster.api.get("/sandboxes").json()] == [three, one]
    assert cluster.api.get("/v2/sandboxes?nextToken=nonsense").status_code == 400


def test_the_detail_shows_what_was_asked_for(cluster):
    network = {
        "deny_out": ["192.0.2.0/24"],
        "allow_public_traffic": False,
        "mask_request_host": "app:${PORT}",
    }
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = create(metadata={"k": "v"}, envs={"A": "b c"}, network=network, lifecycle=lifecycle)
    info = sandbox.get_info()
    assert (info.name, info.metadata, info.cpu_count, info.memory_mb) == ("base", {"k": "v"}, 1, 512)
    assert network.items() <= info.network.items()
    assert lifecycle.items() <= info.lifecycle.items()
    assert info.sandbox_domain == sandbox.sandbox_domain == f"aenv.localhost:{cluster.port}"
    assert sh(sandbox, "echo $A") == "b c"

    detail = cluster.detail(sandbox.sandbox_id)
    node = cluster.api.get(f"/nodes/{detail['nodeID']}").json()
    assert (node["status"], node["runtime"], node["sandboxCount"]) == ("ready", detail["runtime"], 1)
    assert node["id"] in [each["id"] for each in cluster.api.get("/nodes").json()]
    assert cluster.api.get("/nodes/none").status_code == 404


def test_errors_become_the_sdks_exceptions(cluster, sandbox):
    with pytest.raises(AuthenticationException):
        create(api_key="e2b_00000000")
    with pytest.raises(SandboxException, match=r"404.*no-such-template"):
        create("no-such-template")
    with pytest.raises(SandboxException, match="does not offer volumeMounts"):
        create(volume_mounts={"/data": "data"})
    with pytest.raises(SandboxException, match=r"400.*metadata"):
        create(metadata={"k": "v" * 100_000})
    with pytest.raises(SandboxException, match=r"400.*variable"):
        create(envs={"K": "v" * 200_000})
    assert (sandbox.pause(strict=True), sandbox.pause(strict=True)) == (True, False)
    assert (sandbox.kill(), sandbox.kill(), Sandbox.kill("nonexistingsandbox")) == (True, False, False)
    for call in (sandbox.get_info, sandbox.connect, sandbox.pause, sandbox.fork, sandbox.get_metrics):
        with pytest.raises(SandboxNotFoundException):
            call()
    assert not sandbox.is_running()
    with pytest.raises(SandboxNotRunningException):
        sandbox.files.exists("/")
    assert listed() == []


def test_set_timeout_moves_the_deadline_and_connect_and_refresh_only_extend_it(cluster, sandbox):
    refreshes = f"/sandboxes/{sandbox.sandbox_id}/refreshes"
    sandbox.set_timeout(1000)
    sandbox.connect(timeout=10)
    assert cluster.api.post(refreshes).status_code == 204
    assert 500 < seconds_left(sandbox) <= 1001
    cluster.api.post(refreshes, json={"duration": 2000})
    assert 1500 < seconds_left(sandbox) <= 2001
    sandbox.connect(timeout=86400)
    assert seconds_left(sandbox) > 85000


def test_the_first_generation_of_routes(cluster, web):
    made = cluster.api.post("/sandboxes", json={"templateID": "base", "timeout": 3600})
    path = f"/sandboxes/{made.json()['sandboxID']}"
    assert made.status_code == 201
    envd = {"E2b-Sandbox-Id": made.headers["x-agentenv-sandbox-id"], "E2b-Sandbox-Port": "49983"}
    envd["X-Access-Token"] = made.json()["envdAccessToken"]
    assert "Debian" in web.get(f"{cluster.url}/files?path=/etc/os-release", headers=envd).text

    def post(verb, **body):
        timeout = {} if verb == "pause" else {"timeout": 3600}
        return cluster.api.post(f"{path}/{verb}", json=timeout | body).status_code

    assert [post("resume"), post("connect"), post("pause"), post("pause")] == [409, 200, 204, 409]
    assert [post("connect"), post("pause"), post("resume", autoPause=False)] == [201, 204, 201]
    assert cluster.api.get(f"{path}-{made.json()['clientID']}").json()["lifecycle"]["onTimeout"] == "kill"
    assert [post("connect", memoryMB=512), post("connect", memoryMB=1024)] == [200, 400]


def test_a_sandbox_has_the_size_that_was_asked_for(cluster):
    sandbox = create(cpu_count=2, memory_mb=768)
    info = sandbox.get_info()
    assert (info.cpu_count, info.memory_mb) == (2, 768)
    metric = until(sandbox.get_metrics, "there is a metric")[-1]
    assert metric.cpu_count == 2
    assert 0 < metric.mem_used < 640 << 20 < metric.mem_total <= 768 << 20
    assert 0 < metric.disk_used < metric.disk_total
    assert metric in sandbox.get_metrics(start=metric.timestamp, end=metric.timestamp)
    assert sandbox.get_metrics(end=info.started_at - timedelta(hours=1)) == []


def test_more_cpus_than_firecracker_has_are_refused_on_every_route(cluster, sandbox):
    for path, body in {
        "/v2/sandboxes": {"templateID": "base"},
        "/sandboxes": {"templateID": "base"},
        "/sandboxes-cold": {"image": "127.0.0.1:1/never-pulled"},
        "/v3/templates": {"name": "too-wide"},
    }.items():
        reply = cluster.api.post(path, json=body | {"cpuCount": 33})
        assert (reply.status_code, "the most is 32" in reply.text) == (400, True), path
    for verb in ("connect", "resume", "fork"):
        reply = cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/{verb}", json={"cpuCount": 33})
        assert (reply.status_code, "cpuCount" in reply.text) == (400, True), verb


def test_a_fork_lays_its_metadata_and_variables_over_its_parents(cluster):
    parent = create(metadata={"run": "7", "role": "parent"}, envs={"KEPT": "a", "SEED": "0"})
    path = f"/sandboxes/{parent.sandbox_id}/fork"
    for spread in (False, True):
        order = {"metadata": {"role": "child"}, "envVars": {"SEED": "1", "NEW": "b"}, "spread": spread}
        [made] = cluster.api.post(path, json=order).json()
        child = Sandbox.connect(made["sandbox"]["sandboxID"], request_timeout=PATIENCE)
        assert listed(metadata={"run": "7", "role": "child"}) == [child.sandbox_id]
        assert sh(child, "echo $KEPT $SEED $NEW") == "a 1 b"
        child.pause()
        assert sh(resume(child), "echo $KEPT $SEED $NEW") == "a 1 b"
        child.kill()
    assert (sh(parent, "echo $SEED$NEW"), parent.get_info().metadata["role"]) == ("0", "parent")

    for order, cause in [
        ({"envVars": {"A=B": ""}}, "variable name"),
        ({"metadata": {str(n): "" for n in range(255)}}, "257 pairs"),
        ({"metadata": {ImageSettings().metadata_key: "python:3"}}, "its parent's image"),
    ]:
        reply = cluster.api.post(path, json=order)
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert listed() == [parent.sandbox_id]


def test_logs_tell_of_commands_and_changes_of_state(cluster, sandbox):
    sh(sandbox, "echo needle")
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"
    logs = cluster.api.get(path).json()
    lines = [json.loads(entry["line"]) for entry in logs["logs"]]
    assert {line["logger"] for line in lines} == {"nodelet", "envd"}
    assert [line["message"] for line in lines] == [entry["message"] for entry in logs["logEntries"]]
    assert cluster.api.get(path, params={"limit": 1}).json()["logs"] == logs["logs"][:1]
    assert cluster.api.get(path, params={"start": 4 * 10**12}).json()["logs"] == []


def test_events_tell_why_a_sandbox_ended(cluster, sandbox):
    sandbox.pause()
    resume(sandbox).kill()
    events = cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/events").json()
    assert [event["type"] for event in events] == ["created", "paused", "resumed", "ended"]
    assert (events[-1]["reason"], events[-1]["platformFault"]) == ("killed", False)


def test_a_request_sent_again_with_its_idempotency_key_makes_nothing_new(cluster):
    key = new_id()
    sandbox = create(idempotency_key=key)
    assert create(idempotency_key=key).sandbox_id == sandbox.sandbox_id
    with pytest.raises(SandboxException, match="409"):
        create(idempotency_key=key, metadata={"another": "body"})
    for verb in ("fork", "snapshots"):
        path, headers = f"/sandboxes/{sandbox.sandbox_id}/{verb}", {"Idempotency-Key": new_id()}
        first, second = (cluster.api.post(path, headers=headers).raise_for_status().json() for _ in range(2))
        assert first == second
    assert len(listed()) == 2
    assert Sandbox.delete_snapshot(first["snapshotID"])


def test_retention_sets_when_a_paused_sandbox_is_deleted(cluster):
    sandbox = create(lifecycle={"on_timeout": "pause", "paused_retention": 7200})
    assert sandbox.get_info().paused_expires_at is None
    sandbox.pause()
    info = sandbox.get_info()
    assert info.paused_expires_at - info.end_at == timedelta(hours=2)
    sandbox.set_paused_retention(86400)
    assert sandbox.get_info().paused_expires_at - info.end_at == timedelta(days=1)
    sandbox.set_paused_retention(None)
    detail = cluster.detail(sandbox.sandbox_id)
    assert (detail["pausedRetentionSeconds"], detail["expiresAt"]) == (None, None)


def test_a_disk_only_pause_or_snapshot_keeps_files_and_boots_afresh(cluster, sandbox):
    sh(sandbox, "echo kept > file; sleep 999 >/dev/null 2>&1 &")
    boots = [sh(sandbox, BOOT_ID)]
    snapshot = sandbox.create_snapshot(mode="filesystem")
    assert sh(sandbox, BOOT_ID) == boots[0]
    sandbox.pause(mode="filesystem")
    assert cluster.detail(sandbox.sandbox_id)["pauseMode"] == "filesystem"
    for fresh in (create(snapshot.snapshot_id), resume(sandbox)):
        assert sh(fresh, "cat file; cat /proc/[0-9]*/comm | grep -c ^sleep || true") == "kept\n0"
        boots.append(sh(fresh, BOOT_ID))
    sandbox.pause()
    assert cluster.detail(sandbox.sandbox_id)["pauseMode"] == "full"
    boots.append(sh(resume(sandbox, on_resume="reboot"), BOOT_ID))
    assert len(set(boots)) == 4
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_snapshots_are_found_by_name_and_sandbox_and_deleted_once(cluster, sandbox):
    older, named = sandbox.create_snapshot(), sandbox.create_snapshot("prepared:v1.0")
    pages = sandbox.list_snapshots(limit=1)
    assert [pages.next_items(), pages.next_items(), pages.has_next] == [[named], [older], False]
    assert Sandbox.list_snapshots(name="prepared:v1.0").next_items() == [named]
    detail = cluster.api.get(f"/snapshots/{quote('prepared:v1.0')}").json()
    assert (detail["snapshotID"], detail["memoryMB"], detail["memory"]) == (named.snapshot_id, 512, True)
    assert create("prepared:v1.0").get_info().template_id == named.snapshot_id

    names = (older.snapshot_id, "prepared:v1.0", older.snapshot_id, "team/none:default")
    assert [Sandbox.delete_snapshot(name) for name in names] == [True, True, False, False]


def test_traffic_resumes_a_sandbox_that_allows_it_if_the_caller_has_its_token(cluster, web):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sh(sandbox, "echo 1 > /dev/shm/state")
    sandbox.set_timeout(0)
    until(lambda: sandbox.get_info().state == SandboxState.PAUSED, "it has expired")
    stranger = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49983"}
    assert web.get(f"{cluster.url}/envs", headers=stranger).status_code == 401
    assert sandbox.get_info().state == SandboxState.PAUSED

    assert sh(sandbox, "cat /dev/shm/state", request_timeout=PATIENCE) == "1"
    info = sandbox.get_info()
    assert info.end_at - info.started_at > timedelta(seconds=290)

    sandbox.pause(mode="filesystem")
    assert not sandbox.is_running()
