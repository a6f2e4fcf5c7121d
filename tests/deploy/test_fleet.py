"""The manifests at work on two hosts, with kube-proxy and cluster DNS. `make test-kubernetes` runs this."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.deploy import kubernetes
from tests.deploy.example import run_the_example
from tests.deploy.kubernetes import HOSTS, SERVICES
from tests.framework.internet import EXAMPLE, Internet
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import until

KEY = "e2b_0123abcd"
WORKLOADS = ["deployment/gateway", "deployment/scheduler", "deployment/snapshot-store", "daemonset/nodelet"]


class Fleet:
    """aenv, deployed as the manual says."""

    def __init__(self, control, docker, source):
        self.control, self.kubectl = control, control.kubectl
        self._folder = shutil.copytree(source / "k8s", control.folder / "overlay/k8s").parent
        (self._folder / "k8s/secrets.env").write_text(f"AENV_API_KEY={KEY}\nAENV_CLUSTER_TOKEN=0123456789\n")
        self.kubectl("label", "nodes", *HOSTS, "aenv/sandboxes=true")
        for claim, host in zip(("scheduler", "snapshot-store"), HOSTS, strict=True):
            docker("exec", host, "mkdir", "-p", f"/var/lib/{claim}/lost+found")
            here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [host]}
            volume = {
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "1Ti"},
                "claimRef": {"namespace": "aenv", "name": claim},
                "local": {"path": f"/var/lib/{claim}"},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
            }
            control.create("PersistentVolume", claim, spec=volume)
        self.apply()
        self.address = control.get("services")["gateway"]["spec"]["clusterIP"]
        self.url = f"http://{self.address}:8080"
        # A connection for each request, as one that is kept may outlive its gateway.
        self.api = httpx.Client(
            base_url=self.url, headers={"X-API-Key": KEY, "Connection": "close"}, timeout=300
        )

    def apply(self, *settings):
        """The hosts are small and have no KVM, so the manifests' runtime and demand for cores are changed."""
        literals = ["AENV_NODE_RUNTIME=container", "AENV_NODE_POOL_SIZE=1", *settings]
        literals.append(f"CLUSTER_RANGES={SERVICES}")
        cores = {
            "op": "add",
            "path": "/spec/template/spec/containers/0/resources/requests/cpu",
            "value": "250m",
        }
        overlay = {
            "resources": ["k8s"],
            "configMapGenerator": [{"name": "aenv", "behavior": "merge", "literals": literals}],
            "patches": [{"target": {"kind": "Deployment|DaemonSet"}, "patch": json.dumps([cores])}],
        }
        (self._folder / "kustomization.yaml").write_text(json.dumps(overlay))
        self.kubectl("apply", "--kustomize", self._folder)

    def settle(self):
        for workload in WORKLOADS:
            self.kubectl("rollout", "status", "--timeout=15m", workload)

        def both_are_ready():
            return [node["status"] for node in self.api.get("/nodes").json()] == ["ready"] * 2

        until(both_are_ready, "both nodes take sandboxes", 120)

    def nodelet_on(self, host):
        [name] = self.control.get("pods", "--selector=app=nodelet", f"--field-selector=spec.nodeName={host}")
        return name

    def place_of(self, sandbox):
        detail = self.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()
        assert detail["state"] == "running"
        return detail["nodeID"]


@pytest.fixture(scope="module")
def deployed(docker, image, source, scratch, new_cache):
    (folder := scratch / "kubernetes").mkdir()
    with Internet(), kubernetes.cluster(docker, folder, new_cache) as control:
        yield Fleet(control, docker, source)
        control.kubectl("delete", "--cascade=foreground", "--timeout=5m", "daemonset/nodelet")


@pytest.fixture
def fleet(deployed, monkeypatch):
    for name, value in {"API_URL": deployed.url, "SANDBOX_URL": deployed.url, "API_KEY": KEY}.items():
        monkeypatch.setenv(f"E2B_{name}", value)
    try:
        deployed.settle()
        yield deployed
    finally:
        print(deployed.kubectl("get", "pods,events", "--output=wide"))
        print(deployed.kubectl("logs", "--selector=app", "--prefix", "--tail=30", "--ignore-errors"))


@pytest.fixture
def sandbox(fleet):
    with create() as sandbox:
        start_rememberer(sandbox)
        remember(sandbox, "kept")
        yield sandbox


def test_pods_that_start_in_any_order_run_the_example(fleet):
    run_the_example(fleet.url, KEY)
    for pod in fleet.control.get("pods").values():
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


def test_a_sandbox_reaches_the_internet_by_name_but_no_service_and_not_its_host(fleet, sandbox):
    assert sh(sandbox, "curl -sS http://example.test") == EXAMPLE
    scheduler = fleet.control.get("pods", "--selector=app=scheduler").popitem()[1]["status"]["podIP"]
    closed = ["scheduler.aenv.svc.cluster.local/9090", f"{scheduler}/9090"]
    closed.append(f"{HOSTS[fleet.place_of(sandbox)]}/10250")
    said = {target: sh(sandbox, f"(: </dev/tcp/{target}) 2>&1 || true") for target in closed}
    assert [target for target in closed if "Connection refused" not in said[target]] == []
    for target in closed:
        fleet.kubectl("exec", "daemonset/nodelet", "--", "bash", "-c", f": </dev/tcp/{target}")


def test_a_drain_moves_a_sandbox_with_its_memory(fleet, sandbox):
    first = fleet.place_of(sandbox)
    fleet.api.post(f"/nodes/{first}/drain").raise_for_status()
    assert {first, fleet.place_of(sandbox)} == HOSTS.keys()
    assert remember(sandbox) == ["kept"]
    fleet.api.delete(f"/nodes/{first}/drain").raise_for_status()


def test_deleting_a_nodelets_pod_moves_its_sandbox_and_the_next_pod_takes_it_back(fleet, sandbox):
    for _ in HOSTS:
        first = fleet.place_of(sandbox)
        fleet.kubectl("delete", "pod", fleet.nodelet_on(first))
        assert {first, fleet.place_of(sandbox)} == HOSTS.keys()
        assert remember(sandbox) == ["kept"]
        fleet.settle()


def test_a_change_of_settings_replaces_every_pod_but_pauses_no_sandbox_and_refuses_no_client(fleet):
    sandboxes = [create()]
    while len(set(map(fleet.place_of, sandboxes))) < 2 and len(sandboxes) < 20:
        sandboxes.append(create())
    assert set(map(fleet.place_of, sandboxes)) == HOSTS.keys()
    for sandbox in sandboxes:
        start_rememberer(sandbox)
        remember(sandbox, "kept")
    old = fleet.control.get("pods").keys()

    def roll_out():
        fleet.apply("AENV_NODE_MAX_SANDBOXES=50")
        fleet.settle()
        until(lambda: not old & fleet.control.get("pods").keys(), "the old pods are gone", 120)

    def has_ended():
        socket.create_connection((fleet.address, 8080), timeout=30).close()
        return rollout.done()

    with ThreadPoolExecutor() as pool:
        rollout = pool.submit(roll_out)
        until(has_ended, "the rollout ends", 900)
        rollout.result()
    for sandbox in sandboxes:
        assert sandbox.get_info().state == "running"
        assert remember(sandbox) == ["kept"]
        sandbox.kill()
