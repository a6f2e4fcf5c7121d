"""Metrics and probes."""

import os
import signal

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.framework.waiting import until


def get(services, name, path):
    return httpx.get(f"http://{services[name]['metrics']}{path}")


def scrape(services, name):
    families = text_string_to_metric_families(get(services, name, "/metrics").text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_every_service_shows_what_it_has_done(cluster, sandbox):
    services = cluster.services()
    assert cluster.api.get("/sandboxes/unknown").status_code == 404
    gateway, scheduler, store, node = (scrape(services, name) for name in services)

    assert gateway["aenv_call_seconds_count", "GET /sandboxes/{sandboxID}", "404"] >= 1
    assert scheduler["aenv_call_seconds_count", "Scheduler/GetSandbox", "NOT_FOUND"] >= 1
    assert (scheduler["aenv_nodes", "ready"], scheduler["aenv_cluster_sandboxes", "running"]) == (1, 1)
    assert store["aenv_call_seconds_count", "Store/GetRef", "OK"] >= 1
    assert node["aenv_stage_seconds_sum", "take_cell"] > 0
    assert (node["aenv_node_sandboxes", "running"], node["aenv_node_promised", "memory_mib"]) == (1, 512)
    assert node["aenv_node_free_bytes", "disk"] > 0
    for name in services:
        assert [get(services, name, path).status_code for path in ("/livez", "/readyz", "/")] == [
            200,
            200,
            404,
        ]


def test_a_node_that_cannot_report_is_alive_but_not_ready(cluster):
    services = cluster.services()
    supervisor = os.getsid(services["scheduler"]["pid"])
    os.kill(supervisor, signal.SIGSTOP)
    try:
        os.kill(services["scheduler"]["pid"], signal.SIGKILL)
        until(lambda: "cannot report" in get(services, "node-1", "/readyz").text, "the node is not ready")
        assert get(services, "node-1", "/readyz").status_code == 503
        assert get(services, "node-1", "/livez").is_success
        assert get(services, "gateway", "/readyz").is_success
    finally:
        os.kill(supervisor, signal.SIGCONT)
    until(lambda: get(services, "node-1", "/readyz").is_success, "it is ready again", seconds=60)
    until(lambda: cluster.api.get("/nodes").is_success, "the gateway has found the scheduler")
