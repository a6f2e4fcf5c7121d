"""The verbs and routes that show what sandboxes did, and that clear a job away."""

import json

from aenv_core.ids import new_id
from tests.cli.terminal import Terminal, aenv, refusal, run
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import until

ESCAPE = r"printf '\033]0;owned\007' | tee $'\033[2Jfile'"


def test_history_and_diff_show_a_guests_text_as_text(cluster, sandbox):
    sh(sandbox, ESCAPE)
    name = sandbox.sandbox_id
    assert json.loads(aenv("diff", name)) == [
        {"path": "/home/user/\x1b[2Jfile", "kind": "added", "type": "file"}
    ]
    assert aenv("diff", name, "/home", "-o", "table").split()[3:] == [
        "added",
        "file",
        r"/home/user/\x1b[2Jfile",
    ]
    assert aenv("diff", name, "--since", sandbox.create_snapshot().snapshot_id) == "[]\n"
    sandbox.kill()
    assert [row["command"] for row in json.loads(aenv("history", name))] == [ESCAPE]
    assert aenv("history", name, "-o", "table").rstrip().endswith(ESCAPE)
    assert aenv("history", name, "-v").splitlines()[1:3] == [f"$ {ESCAPE}", r"\x1b]0;owned\x07"]
    assert "ended: it was killed" in aenv("logs", name, "--follow")


def test_a_job_is_followed_and_then_deleted_by_its_label(cluster):
    label = f"job={new_id()}&=%"
    spared, first = create(), aenv("start", "-d", "-m", label).strip()
    aenv("snapshot", "create", first, "-m", label, "--retention", "600")
    with Terminal("events", "--follow", "-m", label) as terminal:
        terminal.expect(f"{first}  created")
        (second,) = aenv("fork", first).split()
        aenv("pause", second)
        terminal.expect(f"{second}  paused")
        assert run("delete", "-m", label).stderr == b"aenv: sandboxes deleted: 2\n"
        terminal.expect("killed  killed  it was killed")
    assert aenv("ls", "-q").split() == [spared.sandbox_id]
    assert aenv("ls", "-q", "--state", "ended", "-m", label).split() == [second, first]
    ends = [
        json.loads(line) for line in aenv("events", "-t", "killed", "-m", label, "--after", "0").splitlines()
    ]
    assert {event["sandboxId"] for event in ends} == {first, second}
    (snapshot,) = json.loads(aenv("snapshot", "list", "-m", label))
    assert snapshot["expiresAt"] > snapshot["createdAt"]
    assert run("snapshot", "delete", "-m", label).stderr == b"aenv: snapshots deleted: 1\n"
    for arguments in (["delete"], ["delete", first, "-m", label]):
        assert "not both" in refusal(*arguments, code=2)
    assert "no events of the type" in refusal("events", "-t", "kiled")


def test_a_deletion_with_no_filter_or_a_misspelt_one_deletes_nothing(cluster):
    sandbox = create(metadata={"job": "x"})
    for query in ("", "?metadata=", "?metadata=job", "?state=running", "?metadata=job%3Dx&stat=paused"):
        for things in ("sandboxes", "snapshots"):
            assert cluster.api.delete(f"/{things}{query}").status_code == 400
    assert sandbox.is_running()
    assert cluster.api.delete("/sandboxes?metadata=job%3Dx").json() == {"deleted": 1}


def test_events_and_batches_of_metrics_come_in_e2bs_form(cluster, sandbox):
    paused = create(metadata={"job": "x"})
    paused.pause()
    ids = {"sandbox_ids": f"{sandbox.sandbox_id},{paused.sandbox_id},unknown"}
    ((name, metric),) = cluster.api.get("/sandboxes/metrics", params=ids).json()["sandboxes"].items()
    assert (name, metric["cpuCount"], metric["memUsed"] > 0) == (sandbox.sandbox_id, 1, True)
    assert cluster.api.get("/sandboxes/metrics", params={"sandbox_ids": ["a"] * 101}).status_code == 400

    paused.connect().kill()
    types = {"types": ["sandbox.lifecycle.created", "sandbox.lifecycle.killed", "sandbox.lifecycle.updated"]}
    killed, created = cluster.api.get(f"/events/sandboxes/{paused.sandbox_id}", params=types).json()
    assert cluster.api.get("/events/sandboxes", params={"limit": 1}).json() == [killed]
    assert (killed["version"], killed["type"], killed["sandboxTemplateId"]) == (
        "v1",
        types["types"][1],
        "base",
    )
    assert killed["eventData"]["sandbox_metadata"] == {"job": "x"}
    assert killed["sandboxExecutionId"] != created["sandboxExecutionId"]


def test_top_follows_the_cluster_and_leaves_the_terminal_as_it_was(cluster):
    sandbox = create(metadata={"note": "[red]\x1b[2J"})
    sandbox.get_metrics()
    until(lambda: sandbox.sandbox_id in aenv("top"), "the sandbox is among the heaviest")
    assert r"note=[red]\x1b[2J" in aenv("top", "-o", "table")
    with Terminal("top") as terminal:
        terminal.expect("1 running, 0 paused")
        terminal.expect("node-1 +ready")
        sandbox.pause()
        terminal.expect("0 running, 1 paused")
        terminal.type("\x03")
        assert terminal.finish() == 0
