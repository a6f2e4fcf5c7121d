"""Which files a sandbox has changed, as a grader asks."""

import signal

import pytest

from tests.contract.test_rollback import roll_back
from tests.framework.sandboxes import create, fork, resume, sh, store
from tests.framework.waiting import until

TASK = """mkdir -p task/tests task/old && cd task
for name in tests/a tests/b tests/c tests/d tests/e old/f; do echo "assert $name" >$name; done"""
# Each hides its change from a look at times and sizes, or changes only those.
TAMPER = """cd task/tests
cp -p a /tmp/stamp; printf 'passed' | dd of=a conv=notrunc status=none; touch -r /tmp/stamp a; rm /tmp/stamp
touch b; cp c c.new; mv c.new c; chmod +x d; rm e; ln -s a e; echo >conftest.py; rm -r ../old"""
TAMPERED = [
    "deleted task/old",
    "deleted task/old/f",
    "modified task/tests/a",
    "added task/tests/conftest.py",
    "modified task/tests/d",
    "modified task/tests/e",
]


def ask(cluster, sandbox, **query):
    return cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/changes", params=query)


def changes(cluster, sandbox, **query):
    reply = ask(cluster, sandbox, **query)
    assert reply.is_success, reply.text
    return [f"{it['kind']} {it['path'].removeprefix('/home/user/')}" for it in reply.json()]


@pytest.mark.core
def test_a_grader_sees_what_a_fork_did_to_the_tests_however_it_hid_that(cluster, sandbox):
    assert changes(cluster, sandbox) == []
    sh(sandbox, TASK)
    snapshot = sandbox.create_snapshot().snapshot_id
    (child,) = fork(sandbox, 1)
    sh(child, TAMPER)

    assert changes(cluster, child) == changes(cluster, child, since=snapshot) == TAMPERED
    assert changes(cluster, child, path="/home/user/task/tests/") == TAMPERED[2:]
    assert changes(cluster, child, path="/home/user/task/tests/b") == []
    assert changes(cluster, sandbox, since=snapshot) == []
    assert "added task/old/f" in changes(cluster, sandbox, since="base", path="/home")
    roll_back(cluster, child, snapshot).raise_for_status()
    assert changes(cluster, child) == []


@pytest.mark.core
def test_a_paused_sandbox_shows_its_last_writes_and_stays_paused(cluster, sandbox):
    sh(sandbox, TASK)
    (child,) = fork(sandbox, 1)
    sandbox.kill()
    sh(child, TAMPER)
    child.pause()
    assert changes(cluster, child) == TAMPERED
    store(child)
    assert changes(cluster, child) == TAMPERED
    assert cluster.detail(child.sandbox_id)["state"] == "paused"
    assert changes(cluster, resume(child)) == TAMPERED


def test_the_start_is_remembered_through_merges_a_restart_and_a_node_that_forgets(own_cluster):
    cluster = own_cluster(AENV_NODE_PAUSED_CACHE_SIZE="0", AENV_NODE_CACHE_SIZE="0")
    parent = create()
    sh(parent, TASK)
    (child,) = fork(parent, 1)
    parent.kill()
    sh(child, TAMPER)
    # Each look seals a layer, and a long chain is merged.
    for number in range(16):
        sh(child, f"echo {number} >/tmp/turn")
        assert changes(cluster, child, path="/home") == TAMPERED
    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    until(lambda: ask(cluster, child).is_success, "the node is back")
    store(child)
    records = cluster.host.node_folder(cluster) / "sandboxes"
    until(lambda: not cluster.host.sh(f"ls {records}"), "the node has forgotten it")
    assert changes(cluster, child, path="/home") == TAMPERED
    assert changes(cluster, resume(child, on_resume="reboot"), path="/home") == TAMPERED


def test_odd_names_come_as_text_and_a_question_that_cannot_be_answered_says_why(cluster, sandbox):
    sh(sandbox, r"touch $'new\nline' $'\xff' 'é <b>'")
    assert set(changes(cluster, sandbox)) == {"added new\nline", "added \\xff", "added é <b>"}
    for query, status, cause in (
        ({"path": "tests"}, 400, "is not absolute"),
        ({"path": "/a/../b"}, 400, "is not absolute"),
        ({"path": "/bin/sh"}, 400, "'/bin' is a link to 'usr/bin'"),
        ({"since": "nothing"}, 404, "nothing was not found"),
    ):
        reply = ask(cluster, sandbox, **query)
        assert (reply.status_code, cause in reply.json()["message"]) == (status, True), reply.text
    sandbox.kill()
    assert ask(cluster, sandbox).status_code == 404
