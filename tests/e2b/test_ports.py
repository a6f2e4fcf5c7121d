"""Reaching a server inside a sandbox."""

import os
import socket

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.framework.sandboxes import PATIENCE, create, resume


def routing(sandbox, port=8000):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def ways(sandbox):
    """Each way to name port 8000: a prefix for the path, and headers."""
    agentenv = {"x-agentenv-sandbox-id": sandbox.sandbox_id, "x-agentenv-target-port": "8000"}
    return [("", routing(sandbox)), ("/proxy", agentenv), ("", {"Host": sandbox.get_host(8000)})]


def websocket(cluster, path, headers):
    headers = dict(headers)
    return connect(
        f"ws://{headers.pop('Host', 'gateway')}{path}",
        sock=socket.create_connection(("127.0.0.1", cluster.port)),
        additional_headers=headers,
        subprotocols=["chat"],
        open_timeout=PATIENCE,
        max_size=None,
    )


@pytest.mark.core
def test_http_events_and_websockets_work_by_header_prefix_and_host(cluster, sandbox, serve, web):
    serve(sandbox)
    for prefix, headers in ways(sandbox):
        url = cluster.url + prefix
        response = web.put(f"{url}/sandboxes/a%2Fb?q=%26+é", headers=headers, content="body")
        seen = response.json()
        assert (seen["method"], seen["path"], seen["body"]) == (
            "PUT",
            "/sandboxes/a%2Fb?q=%26+%C3%A9",
            "body",
        )
        assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]

        with web.stream("GET", f"{url}/events", headers=headers) as events:
            lines = filter(None, events.iter_lines())
            assert next(lines) == "data: first"
            web.get(f"{url}/release", headers=headers)
            assert list(lines) == ["data: second"]

        with websocket(cluster, f"{prefix}/ws?room=1", headers) as talk:
            assert (talk.subprotocol, talk.recv(PATIENCE)) == ("chat", "/ws?room=1")
            for message in ("héllo", os.urandom(2 << 20)):
                talk.send(message)
                assert talk.recv(PATIENCE) == message
        assert talk.close_code == 1000


def test_a_server_on_the_guests_loopback_is_reached_and_a_closed_port_is_named(cluster, sandbox, serve, web):
    for host, port in (("127.0.0.1", 8001), ("::1", 8002)):
        closed = web.get(cluster.url, headers=routing(sandbox, port))
        assert (closed.status_code, "port is not open" in closed.json()["message"]) == (502, True)
        serve(sandbox, host, port)
        assert web.post(cluster.url, headers=routing(sandbox, port), content="hi").json()["body"] == "hi"


def test_a_private_sandbox_needs_its_token_and_its_app_sees_none_of_ours(cluster, serve, web):
    sandbox = create(network={"allow_public_traffic": False, "mask_request_host": "localhost:${PORT}"})
    serve(sandbox)
    host = {"Host": sandbox.get_host(8000)}
    assert web.get(cluster.url, headers=host).status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        websocket(cluster, "/", host)

    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    ours = {
        "X-API-Key": cluster.api_key,
        "Authorization": f"Bearer {cluster.api_key}",
        "X-Access-Token": cluster.detail(sandbox.sandbox_id)["envdAccessToken"],
    }
    web.get(cluster.url, headers=host | token)  # for its cookies
    plain = web.get(cluster.url, headers=host | token).json()["headers"]
    assert (plain["host"], plain["x-forwarded-host"]) == ("localhost:8000", host["Host"])
    assert "e2b-traffic-access-token" not in plain
    assert web.get(cluster.url, headers=host | token | ours | routing(sandbox)).json()["headers"] == plain
    its_own = {name.lower(): "the-apps-secret" for name in ours}
    assert web.get(cluster.url, headers=host | token | its_own).json()["headers"] == plain | its_own

    [child] = sandbox.fork(count=1)
    assert web.get(cluster.url, headers=routing(child) | token).status_code == 403
    token = {"E2B-Traffic-Access-Token": child.traffic_access_token}
    assert web.get(cluster.url, headers=routing(child) | token).status_code == 200


def test_a_pause_ends_connections_and_the_server_answers_after_the_resume(cluster, sandbox, serve, web):
    serve(sandbox)
    with (
        websocket(cluster, "/", routing(sandbox)) as talk,
        web.stream("GET", f"{cluster.url}/events", headers=routing(sandbox)) as events,
    ):
        talk.recv(PATIENCE)
        sandbox.pause()
        with pytest.raises(ConnectionClosed):
            talk.recv(PATIENCE)
        with pytest.raises(httpx.RemoteProtocolError):
            events.read()
    assert web.get(cluster.url, headers=routing(sandbox)).json()["message"] == "The sandbox was not found"
    resume(sandbox)
    assert web.get(cluster.url, headers=routing(sandbox)).status_code == 200
