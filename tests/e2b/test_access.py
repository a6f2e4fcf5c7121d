"""What somebody who knows a sandbox's id, and holds no token, can do to it."""

from e2b import Sandbox, SandboxState

from aenv_core.guest import ENVD_PORT, INTERPRETER_PORT
from tests.framework.hibernation import await_sleep, story
from tests.framework.sandboxes import PATIENCE, create, fork

RESUMES = {"on_timeout": "pause", "auto_resume": True}


def routing(sandbox_id, port=ENVD_PORT):
    return {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": str(port)}


def test_a_sandbox_is_closed_however_it_comes_to_be_unless_secure_is_false(cluster, registry, web):
    def post(path, **body):
        return cluster.api.post(path, json={"timeout": 3600, **body}).raise_for_status().json()

    def is_open(made):
        url, headers = f"{cluster.url}/envs", routing(made["sandboxID"])
        token = {"X-Access-Token": made.get("envdAccessToken", "")}
        assert web.get(url, headers=headers | token).status_code == 200
        return {200: True, 401: False}[web.get(url, headers=headers).status_code]

    base = {"templateID": "base"}
    for path, source in {"/sandboxes-cold": {"image": registry.tiny}, "/v2/sandboxes": base}.items():
        assert (is_open(post(path, **source)), is_open(post(path, **source, secure=False))) == (False, True)

    for secure in (None, False):
        made = post("/sandboxes", **base, secure=secure)
        path = f"/sandboxes/{made['sandboxID']}"
        [child] = post(f"{path}/fork")
        cluster.api.post(f"{path}/pause").raise_for_status()
        found = [is_open(child["sandbox"]), is_open(post(f"{path}/resume")), is_open(made)]
        assert found == [secure is False] * 3

    of_an_open_one = cluster.api.post(f"{path}/snapshots").json()["snapshotID"]
    assert not is_open(post("/sandboxes", templateID=of_an_open_one))
    assert Sandbox.delete_snapshot(of_an_open_one)


def knock(cluster, web, sandbox):
    """Every way in, with no token and with a wrong one. Returns what /health said."""
    said = set()
    for token in ({}, {"X-Access-Token": "wrong", "E2B-Traffic-Access-Token": "wrong"}):
        envd = routing(sandbox.sandbox_id) | token
        for method, path, headers in [
            ("OPTIONS", "/health", envd | {"Origin": "null", "Access-Control-Request-Method": "GET"}),
            ("POST", "/health", envd),
            ("GET", "/files?path=/etc/hostname&signature=v1_wrong", envd),
            ("GET", "/files?path=/etc/hostname&signature=v1_wrong", {}),
            ("POST", "/process.Process/List", envd),
            ("GET", "/health", routing(sandbox.sandbox_id, INTERPRETER_PORT) | token),
            ("GET", "/health", routing(sandbox.sandbox_id, 8000) | token),
            ("OPTIONS", "/", routing(sandbox.sandbox_id, 8000) | token),
        ]:
            assert web.request(method, cluster.url + path, headers=headers).status_code in (401, 403), path
        for method in ("GET", "HEAD"):
            for headers in (envd, {"Host": sandbox.get_host(ENVD_PORT)} | token):
                said.add(web.request(method, f"{cluster.url}/health", headers=headers).status_code)
    return said


def test_only_a_caller_with_a_token_resumes_a_private_sandbox(cluster, web):
    sandbox = create(lifecycle=RESUMES, network={"allow_public_traffic": False})
    assert knock(cluster, web, sandbox) == {204}
    sandbox.pause()
    assert knock(cluster, web, sandbox) == {502}
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert sandbox.is_running(request_timeout=PATIENCE)
    sandbox.kill()
    assert web.get(f"{cluster.url}/health", headers=routing(sandbox.sandbox_id)).status_code == 502


def test_only_a_caller_with_a_token_wakes_a_private_sandbox(hibernating_cluster, web):
    sandbox = create(network={"allow_public_traffic": False})
    await_sleep(hibernating_cluster, sandbox)
    before = story(hibernating_cluster, sandbox)
    assert knock(hibernating_cluster, web, sandbox) == {204}
    assert story(hibernating_cluster, sandbox) == before
    assert sandbox.is_running(request_timeout=PATIENCE)
    assert "woke" in story(hibernating_cluster, sandbox)[len(before) :]


def test_a_visitor_to_a_public_port_resumes_a_sandbox_that_allows_it(cluster, serve, web):
    sandbox = create(lifecycle=RESUMES)
    serve(sandbox)
    sandbox.pause()
    assert web.get(f"{cluster.url}/health", headers=routing(sandbox.sandbox_id)).status_code == 502
    assert web.get(cluster.url, headers=routing(sandbox.sandbox_id, 8000)).status_code == 200


def test_the_code_interpreters_port_takes_only_the_tokens_of_its_own_sandbox(cluster, serve, web):
    parent = create()
    serve(parent, port=INTERPRETER_PORT)
    [child] = fork(parent, 1)

    def statuses(sandbox, holder):
        """As the interpreter's SDK calls: the access token with code, and the traffic token for contexts."""
        headers, url = routing(sandbox.sandbox_id, INTERPRETER_PORT), cluster.url
        tokens = cluster.detail(holder.sandbox_id) if holder else {}
        access = {"X-Access-Token": tokens.get("envdAccessToken", "")}
        traffic = {"E2B-Traffic-Access-Token": tokens.get("trafficAccessToken", "")}
        calls = [("/execute", access), ("/contexts/python/restart", traffic), ("/execute", traffic)]
        return [web.post(url + path, headers=headers | token).status_code for path, token in calls]

    assert statuses(parent, parent) == statuses(child, child) == [200, 200, 401]
    assert statuses(parent, None) == statuses(child, None) == statuses(child, parent) == [401] * 3
