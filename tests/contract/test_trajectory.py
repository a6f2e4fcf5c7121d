"""The record of a sandbox's commands, and its log: both are kept outside the guest."""

import signal

import pytest
from e2b import CommandExitException, PtySize, Sandbox, TimeoutException

from aenv_core.rpc import Connection
from aenv_core.v1 import guest_pb2, history_pb2, scheduler_pb2
from aenv_core.v1.guest_pb2_grpc import GuestStub
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from tests.contract.test_rollback import roll_back
from tests.framework.sandboxes import create, fork, resume, sh, store
from tests.framework.waiting import SCALE, until


def commands(cluster, sandbox, **query):
    return (
        cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/commands", params=query).raise_for_status().json()
    )


def log(cluster, sandbox):
    reply = cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/logs").raise_for_status()
    return [entry["message"] for entry in reply.json()["logEntries"]]


@pytest.mark.core
def test_a_trajectory_outlives_a_rollback_a_restore_and_the_sandboxs_end(cluster):
    sandbox = create(envs={"TOKEN": "sandbox-secret"})
    snapshot = sandbox.create_snapshot().snapshot_id
    script = "echo 'é \"quoted\"' $TOKEN $OWN\necho oops >&2; exit 3"
    with pytest.raises(CommandExitException):
        sh(sandbox, script, envs={"OWN": "command-secret"}, cwd="/tmp", user="root")
    sandbox.commands.run("sleep 9999", background=True, timeout=0)
    roll_back(cluster, sandbox, snapshot).raise_for_status()
    store(sandbox)
    sh(resume(sandbox), "seq 100000")
    sandbox.kill()

    failed, undone, long = found = commands(cluster, sandbox)
    assert (failed["command"], failed["user"], failed["cwd"], failed["exitCode"]) == (
        script,
        "root",
        "/tmp",
        3,
    )
    assert (failed["stdout"], failed["stderr"]) == ('é "quoted" ${TOKEN} ${OWN}\n', "oops\n")
    assert (undone["exitCode"], undone["error"]) == (None, "its sandbox was rolled back")
    assert (long["user"], long["exitCode"], long["truncated"], failed["truncated"]) == (
        "user",
        0,
        True,
        False,
    )
    assert long["stdout"] == "".join(f"{n}\n" for n in range(1, 100001))[-2048:]
    times = [it[field] for it in found for field in ("startedAt", "endedAt")]
    assert times == sorted(times)
    assert not any(b"command-secret" in path.read_bytes() for path in cluster.home.glob("scheduler.db*"))

    lines = log(cluster, sandbox)
    assert (lines[0], lines[-1]) == ("started", "ended: it was killed")
    assert {"rolled back", "resumed", f"process {failed['pid']} ended: exit status 3"} <= set(lines)


@pytest.mark.core
def test_a_command_whose_client_left_still_gets_its_outcome_and_keeps_its_output(cluster, sandbox):
    waiting = sandbox.commands.run("mkfifo gate; echo before; cat gate; exit 7", background=True, timeout=0)
    waiting.disconnect()
    until(lambda: commands(cluster, sandbox)[0]["stdout"] == "before\n", "its first line is recorded")
    assert commands(cluster, sandbox)[0]["endedAt"] is None
    sh(sandbox, "echo after >gate")
    until(lambda: commands(cluster, sandbox)[0]["exitCode"] == 7, "its end is recorded")
    with pytest.raises(CommandExitException) as ended:
        sandbox.commands.connect(waiting.pid).wait()
    assert ended.value.stdout.endswith("after\n")

    with pytest.raises(TimeoutException):
        sh(sandbox, "sleep 9999", timeout=SCALE)
    with pytest.raises(Exception, match="does not exist"):
        sh(sandbox, "true", cwd="/nowhere")
    shell = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
    sandbox.pty.send_stdin(shell.pid, b"echo $((6 * 7)); exit\n")
    shell.wait()
    sandbox.kill()
    left, _, slow, refused, terminal = commands(cluster, sandbox)
    assert left["stdout"] == "before\nafter\n"
    assert (slow["exitCode"], "timed out" in slow["error"]) == (-1, True)
    assert (refused["pid"], refused["error"]) == (None, "the working directory /nowhere does not exist")
    assert (terminal["terminal"], terminal["exitCode"], "42" in terminal["stdout"]) == (True, 0, True)


def test_a_fork_refers_to_what_its_ancestors_had_run_by_then(cluster, sandbox):
    sh(sandbox, "echo 1")
    (child,) = fork(sandbox, 1)
    sh(sandbox, "echo later")
    sh(child, "echo 2")
    order = {"spread": True, "timeout": 3600}
    (made,) = cluster.api.post(f"/sandboxes/{child.sandbox_id}/fork", json=order).json()
    grandchild = Sandbox.connect(made["sandbox"]["sandboxID"])
    sh(grandchild, "echo 3")
    sh(child, "echo later")
    sandbox.kill()

    assert [(it["command"], it["parentID"]) for it in commands(cluster, grandchild)] == [
        ("echo 3", child.sandbox_id)
    ]
    for order, expected in (("asc", "123"), ("desc", "321")):
        query, found = {"inherited": True, "order": order, "limit": 1}, []
        while True:
            reply = cluster.api.get(f"/sandboxes/{grandchild.sandbox_id}/commands", params=query)
            found += [it["command"].removeprefix("echo ") for it in reply.json()]
            if not (token := reply.headers.get("x-next-token")):
                break
            query["nextToken"] = token
        assert "".join(found) == expected


def test_a_nodelet_that_is_killed_loses_no_command(cluster, sandbox):
    for number in range(5):
        sh(sandbox, f"echo {number}")
    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    until(lambda: cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/commands").is_success, "the node is back")
    assert [it["stdout"] for it in commands(cluster, sandbox)] == [f"{number}\n" for number in range(5)]


async def test_a_command_over_grpc_is_recorded_and_read_there(cluster, sandbox):
    name = sandbox.sandbox_id
    async with cluster.connect("scheduler") as connection:
        scheduler = connection.stub(SchedulerStub)
        address = (await scheduler.GetSandbox(scheduler_pb2.SandboxId(sandbox_id=name))).node_address
        async with Connection("the node", address, cluster.token) as node:
            request = guest_pb2.RunCommandRequest(sandbox_id=name, argv=["echo", "two words"])
            async for _ in node.stub(GuestStub).RunCommand(request):
                pass
        (found,) = (await scheduler.ListCommands(history_pb2.ListCommandsRequest(sandbox_id=name))).commands
    assert (found.command, found.stdout, found.HasField("exit_code")) == (
        "echo 'two words'",
        "two words\n",
        True,
    )


def test_an_operator_can_turn_the_record_off(own_cluster):
    cluster = own_cluster(AENV_SCHEDULER_RECORD_COMMANDS="false")
    sandbox = create()
    sh(sandbox, "echo confidential")
    assert any("echo confidential" in line for line in log(cluster, sandbox))
    sandbox.kill()
    assert log(cluster, sandbox) == ["started", "ended: it was killed"]
    reply = cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/commands")
    assert (reply.status_code, "scheduler.record_commands" in reply.text) == (400, True)
    assert not any(b"confidential" in path.read_bytes() for path in cluster.home.glob("scheduler.db*"))
