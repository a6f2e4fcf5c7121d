"""Snapshots and forks."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, SandboxException

from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import PATIENCE, create, fork, resume, sh, store


@pytest.mark.core
def test_a_snapshot_outlives_its_source(cluster, sandbox):
    start_rememberer(sandbox)
    remember(sandbox, "before")
    sandbox.files.write("note", "before")
    snapshot = sandbox.create_snapshot()
    assert remember(sandbox, "after") == ["before", "after"]
    sandbox.files.write("note", "after")
    sandbox.kill()

    first, second = create(snapshot.snapshot_id), create(snapshot.snapshot_id)

    assert remember(first, "first") == ["before", "first"]
    assert (remember(second), second.files.read("note")) == (["before"], "before")
    assert sh(second, "echo $E2B_SANDBOX_ID") == second.sandbox_id


def test_a_sandbox_outlives_the_snapshot_that_it_came_from(sandbox):
    sandbox.files.write("note", "kept")
    snapshot = sandbox.create_snapshot()
    copy = create(snapshot.snapshot_id)
    sandbox.kill()

    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    store(copy)

    assert resume(copy).files.read("note") == "kept"
    with pytest.raises(SandboxException, match="404"):
        create(snapshot.snapshot_id)


@pytest.mark.core
def test_sixteen_children_inherit_everything_and_are_then_independent(cluster):
    body = {"templateID": "base", "timeout": 3600, "memoryMB": 256, "envVars": {"TASK": "7"}}
    parent_id = cluster.api.post("/v2/sandboxes", json=body).raise_for_status().json()["sandboxID"]
    parent = Sandbox.connect(parent_id, request_timeout=PATIENCE)
    start_rememberer(parent)
    remember(parent, "shared")
    parent.files.write("note", "shared\n")

    children = fork(parent, 16)
    remember(parent, "parent")
    sh(parent, "echo parent >>note")

    def diverge(child):
        random = sh(child, f"head -c 16 /dev/urandom | base64; echo {child.sandbox_id} >>note")
        remember(child, child.sandbox_id)
        return random

    def look(child):
        return remember(child), sh(child, "cat note; echo $TASK $E2B_SANDBOX_ID").split()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(diverge, children))) == 16
        assert (remember(parent), parent.files.read("note")) == (["shared", "parent"], "shared\nparent\n")
        parent.kill()
        for child, seen in zip(children, pool.map(look, children), strict=True):
            own = child.sandbox_id
            assert seen == (["shared", own], ["shared", own, "7", own])
            assert (child.get_info().cpu_count, child.get_info().memory_mb) == (1, 256)


def test_a_child_inherits_more_than_one_cpu(cluster):
    body = {"templateID": "base", "timeout": 3600, "cpuCount": 2}
    parent_id = cluster.api.post("/v2/sandboxes", json=body).raise_for_status().json()["sandboxID"]

    [child] = fork(Sandbox.connect(parent_id, request_timeout=PATIENCE), 1)

    assert (child.get_info().cpu_count, sh(child, "nproc")) == (2, "2")


def test_a_child_refuses_its_parents_token(cluster, sandbox):
    [child] = fork(sandbox, 1)

    def status(owner):
        token = cluster.detail(owner.sandbox_id)["envdAccessToken"]
        headers = {"E2b-Sandbox-Id": child.sandbox_id, "E2b-Sandbox-Port": "49983", "X-Access-Token": token}
        return httpx.get(
            f"{cluster.url}/files?path=/etc/hostname", headers=headers, timeout=PATIENCE
        ).status_code

    assert (status(child), status(sandbox)) == (200, 401)


@pytest.mark.core
def test_forks_of_forks_keep_every_generations_work(sandbox):
    start_rememberer(sandbox)
    for generation in "abc":
        remember(sandbox, generation)
        sh(sandbox, f"echo {generation} >>note")
        [child] = fork(sandbox, 1)
        sandbox.kill()
        sandbox = child
    store(sandbox)
    resume(sandbox)

    assert remember(sandbox) == sandbox.files.read("note").split() == ["a", "b", "c"]


@pytest.mark.core
def test_a_streaming_command_runs_on_across_a_snapshot_and_a_fork(sandbox):
    script = "n=0; until [ -e stop ]; do echo $((n++)); sleep 0.01; done"
    command = sandbox.commands.run(script, background=True, timeout=0)

    sandbox.create_snapshot()
    fork(sandbox, 1)
    sandbox.files.write("stop", "")

    lines = command.wait().stdout.split()
    assert lines
    assert lines == [str(n) for n in range(len(lines))]


def test_the_rollout_example(cluster):
    example = Path(__file__).parents[2] / "examples" / "rollouts.py"

    done = subprocess.run([sys.executable, example], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    rewards = re.findall(r"^  reward (\S+)", done.stdout, re.MULTILINE)
    assert (len(rewards), [n for n, reward in enumerate(rewards) if reward == "1.0"]) == (16, [3, 7, 11])
    before, after, later = map(int, re.findall(r"\d+", re.search("still counting.*", done.stdout)[0]))
    assert 0 < before <= after < later
    assert "files changed in the parent: 0" in done.stdout
    assert cluster.api.get("/v2/sandboxes").json() == []
