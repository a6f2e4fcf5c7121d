"""The manifests, on a real API server. No kubelet runs them."""

import base64
import contextlib
import json
import shutil
import subprocess

import pytest

from aenv_core.config import load_settings
from tests.deploy.engine import run
from tests.deploy.prepare import PROGRAMS
from tests.framework.waiting import until

BIN = PROGRAMS / "bin"


@pytest.fixture
def kubectl(tmp_path):
    run("openssl", "genrsa", "-out", tmp_path / "key", "2048")
    (tmp_path / "tokens").write_text("secret,test,1,system:masters\n")
    etcd = "http://127.0.0.1:2379"
    servers = {
        "etcd": [
            f"--data-dir={tmp_path}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
        ],
        "kube-apiserver": [
            f"--etcd-servers={etcd}",
            f"--cert-dir={tmp_path}",
            f"--token-auth-file={tmp_path}/tokens",
            f"--service-account-key-file={tmp_path}/key",
            f"--service-account-signing-key-file={tmp_path}/key",
            "--service-account-issuer=test",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--allow-privileged",
        ],
    }
    client = [BIN / "kubectl", "--server=https://127.0.0.1:6443", "--token=secret", "--kubeconfig=/dev/null"]
    client += ["--insecure-skip-tls-verify", f"--cache-dir={tmp_path}/cache"]
    with contextlib.ExitStack() as stack:
        for name, options in servers.items():
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            server = stack.enter_context(subprocess.Popen([BIN / name, *options], stdout=log, stderr=log))
            stack.callback(server.kill)

        def ready():
            assert server.poll() is None, (tmp_path / "kube-apiserver.log").read_text()[-2000:]
            return subprocess.run([*client, "get", "--raw=/readyz"], capture_output=True).returncode == 0

        until(ready, "the API server is ready", 300)
        yield lambda *arguments, **options: run(*client, *arguments, **options)


def test_the_api_server_takes_the_manifests_and_their_parts_fit(kubectl, source, tmp_path):
    folder = shutil.copytree(source / "k8s", tmp_path / "k8s")
    (folder / "secrets.env").write_bytes(b"AENV_API_KEY=e2b_0123abcd\r\nAENV_CLUSTER_TOKEN=0123456789\r\n")
    kubectl("apply", "--server-side", "--validate=strict", "--warnings-as-errors", "-k", folder)

    def get(kinds):
        items = json.loads(kubectl("get", "-n", "aenv", "-o", "json", kinds))["items"]
        return {item["metadata"]["name"]: item for item in items}

    pods = {name: item["spec"]["template"] for name, item in get("deployments,daemonsets").items()}
    assert pods.keys() == {"gateway", "scheduler", "snapshot-store", "nodelet"}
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
