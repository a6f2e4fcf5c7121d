from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery

from tests.framework import leaks
from tests.framework.cluster import RUNTIME
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, resume, sh
from tests.framework.waiting import SCALE, until


def state(cluster, sandbox):
    reply = cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}")
    return "gone" if reply.status_code == 404 else reply.json()["state"]


@pytest.mark.smoke
def test_a_new_sandbox_runs_commands_and_describes_itself(cluster):
    sandbox = create(metadata={"task": "ünï 1"}, envs={"GREETING": "it's $HOME"})

    assert sh(sandbox, 'echo "$(whoami) $PWD $GREETING $E2B_SANDBOX_ID"') == (
        f"user /home/user it's $HOME {sandbox.sandbox_id}"
    )
    assert sh(sandbox, "sudo id -u") == "0"
    detail = cluster.detail(sandbox.sandbox_id)
    assert (detail["state"], detail["runtime"], detail["nodeID"]) == ("running", RUNTIME, "node-1")
    assert (detail["cpuCount"], detail["memoryMB"], detail["diskSizeMB"]) == (1, 512, 8192)
    found = Sandbox.list(SandboxQuery(metadata={"task": "ünï 1"})).next_items()
    assert [info.sandbox_id for info in found] == [sandbox.sandbox_id]


@pytest.mark.smoke
def test_a_killed_sandbox_leaves_nothing(cluster, sandbox):
    until(lambda: len(leaks.guests(cluster)) == 1, "earlier guests are cleared")
    [cell] = leaks.guests(cluster)
    assert leaks.processes(cluster, cell)
    assert leaks.traces(cluster, cell)

    assert sandbox.kill()

    assert not leaks.processes(cluster, cell)
    assert not sandbox.is_running()
    assert not sandbox.kill()
    until(lambda: not leaks.traces(cluster, cell), "the cell is cleared")


def test_sandboxes_of_one_template_share_nothing(cluster):
    first, second = create(), create()
    sh(first, "echo mine > note; echo mine > /dev/shm/note")

    assert sh(second, "ls -A /dev/shm; test ! -e note") == ""
    assert sh(first, "cat /proc/sys/kernel/random/uuid") != sh(second, "cat /proc/sys/kernel/random/uuid")


@pytest.mark.core
def test_expiry_pauses_and_goes_on_pausing(cluster, sandbox):
    start_rememberer(sandbox)
    for round_ in range(2):
        remember(sandbox, f"value-{round_}")
        sandbox.set_timeout(1)
        until(lambda: state(cluster, sandbox) == "paused", "it expires")
        resume(sandbox)

    assert remember(sandbox) == ["value-0", "value-1"]


def test_expiry_kills_when_asked_to(cluster):
    sandbox = create(timeout=1, lifecycle={"on_timeout": "kill"})

    until(lambda: state(cluster, sandbox) == "gone", "it expires")
    with pytest.raises(SandboxNotFoundException):
        resume(sandbox)


def test_connect_only_extends_a_deadline_and_set_timeout_moves_it(sandbox):
    def left():
        return sandbox.get_info().end_at - datetime.now(UTC)

    resume(sandbox, timeout=10)
    assert left() > timedelta(minutes=30)
    resume(sandbox, timeout=86400)
    assert left() > timedelta(hours=23)
    sandbox.set_timeout(1200)
    assert left() <= timedelta(minutes=20)


def test_an_extension_that_is_accepted_at_the_deadline_holds(cluster):
    sandboxes = [create(lifecycle={"on_timeout": "kill"}) for _ in range(6)]

    def race(sandbox, lateness):
        sandbox.set_timeout(1)
        due = sandbox.get_info().end_at + timedelta(seconds=lateness)
        while datetime.now(UTC) < due:
            sandbox.is_running()
        try:
            sandbox.set_timeout(3600)
        except SandboxNotFoundException:
            return False
        return True

    with ThreadPoolExecutor(6) as pool:
        accepted = list(pool.map(race, sandboxes, [-0.5, -0.03, -0.02, -0.01, 0, 0.01]))
    last = create(timeout=1, lifecycle={"on_timeout": "kill"})
    until(lambda: state(cluster, last) == "gone", "every first deadline has passed")

    assert [sandbox.is_running() for sandbox in sandboxes] == accepted


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"templateID": "no-such-template"}', 404, "no-such-template"),
        (b'{"templateID": "base"', 400, "JSON"),
        (b'{"templateID": "base", "timeout": -1}', 400, "timeout"),
        (b'{"templateID": "base", "memoryMB": 1}', 400, "memory"),
        (b"{}", 400, "templateID"),
    ],
)
def test_a_bad_create_names_its_cause_and_makes_nothing(cluster, body, status, cause):
    reply = cluster.api.post("/v2/sandboxes", content=body, headers={"Content-Type": "application/json"})

    assert (reply.status_code, reply.json()["code"]) == (status, status)
    assert cause in reply.json()["message"]
    assert cluster.api.get("/v2/sandboxes").json() == []


def test_an_operation_in_the_wrong_state_is_refused_and_changes_nothing(cluster, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert cluster.api.post(f"{path}/resume", json={}).status_code == 409
    sandbox.pause()

    for verb in ("pause", "fork", "snapshots"):
        reply = cluster.api.post(f"{path}/{verb}", json={})
        assert (reply.status_code, "paused" in reply.json()["message"]) == (409, True), verb
    assert sh(resume(sandbox), "echo fine") == "fine"


@pytest.mark.core
def test_a_guest_that_dies_is_never_listed_as_running(cluster, sandbox):
    neighbour_cells = set(leaks.guests(cluster))
    doomed = create()
    [cell] = set(leaks.guests(cluster)) - neighbour_cells

    cluster.host.sh(f"kill -9 {' '.join(map(str, leaks.processes(cluster, cell)))}")

    until(lambda: state(cluster, doomed) == "gone", "its end is reported")
    with pytest.raises(SandboxException):
        doomed.commands.run("true", timeout=10 * SCALE)
    assert sh(sandbox, "echo fine") == "fine"
    until(lambda: not leaks.traces(cluster, cell), "the cell is cleared")
