"""The image, alone and under Compose."""

import json
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

from tests.deploy.example import run_the_example
from tests.deploy.prepare import PROGRAMS
from tests.framework.docker import run
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, resume
from tests.framework.waiting import until

URL = "http://127.0.0.1:8080"


@pytest.fixture
def compose(docker, image, source, cache):
    (source / "aenv.env").write_bytes(b"\xef\xbb\xbfAENV_NODE_RUNTIME=container\r\nAENV_NODE_POOL_SIZE=1\r\n")
    bind = {"driver_opts": {"type": "none", "o": "bind", "device": str(cache)}}
    # One node stops as a pod does.
    draining = {"node-1": {"command": ["serve", "nodelet", "--on-stop", "drain"]}}
    override = {"volumes": {"cache": bind}, "services": draining}
    (source / "compose.override.yaml").write_text(json.dumps(override))
    [program] = (
        path for path in PROGRAMS.rglob("docker-compose") if path.is_file() and not path.is_symlink()
    )

    def compose(*arguments):
        return run(program, *arguments, cwd=source, env=docker.variables)

    yield compose
    print(compose("logs", "--tail=25"))
    compose("down", "--volumes", "--timeout=120")


def point_the_sdk(monkeypatch, key):
    for name, value in {"E2B_API_URL": URL, "E2B_SANDBOX_URL": URL, "E2B_API_KEY": key}.items():
        monkeypatch.setenv(name, value)
    return httpx.Client(base_url=URL, headers={"X-API-Key": key}, timeout=60)


def test_compose_runs_the_example_and_keeps_sandboxes_through_a_crash_and_a_restart(compose, monkeypatch):
    compose("up", "--detach", "--wait", "--no-build")
    key = compose("exec", "-T", "gateway", "cat", "/var/lib/aenv/api-key").strip()
    api = point_the_sdk(monkeypatch, key)

    def both_are_ready():
        return [node["status"] for node in api.get("/nodes").json()] == ["ready"] * 2

    until(both_are_ready, "both nodes report")
    run_the_example(URL, key)

    api.post("/nodes/node-2/drain").raise_for_status()
    sandbox = create()
    api.delete("/nodes/node-2/drain").raise_for_status()
    start_rememberer(sandbox)
    remember(sandbox, "kept")
    node = "node-1"
    instance = api.get(f"/nodes/{node}").json()["serviceInstanceID"]
    pid = "$(grep -lxz aenv_nodelet /proc/[0-9]*/cmdline | cut -d/ -f3)"
    compose("exec", "-T", node, "sh", "-c", f"for p in {pid}; do [ -e /proc/$p ] && kill -9 $p; done; true")
    until(lambda: api.get(f"/nodes/{node}").json()["serviceInstanceID"] != instance, "it is restarted", 120)
    assert remember(sandbox) == ["kept"]

    compose("stop", node)
    detail = api.get(f"/sandboxes/{sandbox.sandbox_id}").json()
    assert (detail["nodeID"], detail["state"]) == ("node-2", "running")

    compose("down")
    compose("up", "--detach", "--wait", "--no-build")
    until(both_are_ready, "the drain has been undone", 120)
    assert Sandbox.get_info(sandbox.sandbox_id).state == "paused"
    assert remember(resume(sandbox)) == ["kept"]


def test_one_container_runs_every_service(docker, compose, cache):
    node = json.loads(compose("config", "--format=json"))["services"]["node-1"]
    options = [f"--cap-add={name}" for name in node["cap_add"]]
    options += [f"--security-opt={option}" for option in node["security_opt"]]
    options += [f"--device-cgroup-rule={rule}" for rule in node["device_cgroup_rules"]]
    # Under cgroup v1, Kubernetes gives a pod no cgroup namespace.
    unified = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    options += [f"--cgroupns={'private' if unified else 'host'}"]
    options += ["--tmpfs=/run:exec", "-v/dev:/dev", f"-v{cache}:/var/cache/aenv"]
    options += ["-eAENV_NODE_RUNTIME=container", "-eAENV_NODE_DISK_TRANSPORT=fuse"]
    docker("run", "--detach", "--name=all", *options, "aenv")
    try:

        def is_up():
            assert docker("inspect", "--format={{.State.Running}}", "all") == "true\n"
            return "aenv is at" in docker("logs", "all")

        until(is_up, "the cluster is up", 300)
        sandbox_id = docker("exec", "all", "aenv", "start", "--detach").strip()
        assert docker("exec", "all", "aenv", "exec", sandbox_id, "whoami") == "user\n"
    finally:
        docker("stop", "--time=120", "all")
    assert docker("inspect", "--format={{.State.ExitCode}}", "all") == "0\n"
