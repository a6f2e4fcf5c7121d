"""The manifests, on a real API server. No kubelet runs them."""

import base64
import contextlib
import shutil

import pytest

from aenv_core.config import load_settings
from tests.deploy.kubernetes import ControlPlane


@pytest.fixture
def control(tmp_path):
    with contextlib.ExitStack() as stack:
        yield ControlPlane(tmp_path, stack)


def test_the_api_server_takes_the_manifests_and_their_parts_fit(control, source, tmp_path):
    folder = shutil.copytree(source / "k8s", tmp_path / "k8s")
    (folder / "secrets.env").write_bytes(b"AENV_API_KEY=e2b_0123abcd\r\nAENV_CLUSTER_TOKEN=0123456789\r\n")
    control.kubectl("apply", "--server-side", "--validate=strict", "--warnings-as-errors", "-k", folder)

    get = control.get
    pods = {name: item["spec"]["template"] for name, item in get("deployments,daemonsets").items()}
    assert pods.keys() == {"gateway", "scheduler", "snapshot-store", "nodelet"}
    # The first would end a node's sandboxes, and the second would have a rollout stop all nodes at once.
    assert not {"livenessProbe", "readinessProbe"} & pods["nodelet"]["spec"]["containers"][0].keys()
    for name, budget in get("poddisruptionbudgets").items():
        assert budget["spec"]["selector"]["matchLabels"] == pods[name]["metadata"]["labels"]
    ports = {}
    for name, service in get("services").items():
        assert service["spec"]["selector"] == pods[name]["metadata"]["labels"]
        ports[name] = service["spec"]["ports"][0]["targetPort"]

    maps, secrets = get("configmaps"), get("secrets")
    for name, pod in pods.items():
        [container] = pod["spec"]["containers"]
        public, private = container["envFrom"]
        secret = secrets[private["secretRef"]["name"]]["data"]
        variables = maps[public["configMapRef"]["name"]]["data"] | {"AENV_HOME": str(tmp_path)}
        settings = load_settings(variables | {k: base64.b64decode(v).decode() for k, v in secret.items()})
        table = getattr(settings, container["args"][1].replace("nodelet", "node"))
        assert (
            table.listen.port == container["ports"][0]["containerPort"] == ports.get(name, table.listen.port)
        )
        assert {"name": "metrics", "containerPort": settings.metrics_listen.port}.items() <= container[
            "ports"
        ][-1].items()
        assert {settings.scheduler_address, settings.store_address} < set(ports.items())
