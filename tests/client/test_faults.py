"""Which failures the client blames on the platform: all of the platform's, and none of a policy's."""

import os
import signal

import e2b
import pytest

from aenv import AsyncSandbox, ClusterFull, ClusterUnavailable, PlatformFault, Sandbox, guard
from aenv_cli.cluster.state import State
from tests.client.test_calls import OPTIONS, done
from tests.contract.test_blame import WIPE_THE_STACK
from tests.examples.test_tree_search import lose
from tests.framework.sandboxes import sh
from tests.framework.waiting import SCALE, until

both = pytest.mark.parametrize("kind", [Sandbox, AsyncSandbox])


@both
async def test_every_way_to_use_a_lost_sandbox_raises_the_fault(cluster, kind):
    sandbox = await done(kind.create(**OPTIONS))
    await done(sandbox.files.write("large", bytes(64 << 20)))
    running, other = [
        await done(sandbox.commands.run("sleep 9999", background=True, timeout=0)) for _ in range(2)
    ]
    download = await done(sandbox.files.read("large", format="stream"))
    lose(cluster, sandbox)

    async def drain():
        return [it async for it in download] if kind is AsyncSandbox else list(download)

    for call in (
        running.wait,
        other.wait if kind is AsyncSandbox else lambda: list(other),
        drain,
        lambda: sandbox.commands.run("true"),
        lambda: sandbox.files.list("/"),
        lambda: sandbox.git.status("/"),
        lambda: sandbox.set_timeout(60),
        lambda: kind.connect(sandbox.sandbox_id),
        lambda: kind.get_info(sandbox_id=sandbox.sandbox_id),
        sandbox.fork,
        sandbox.checkpoint,
        sandbox.changes,
        sandbox.check,
    ):
        with pytest.raises(PlatformFault, match=f"the platform broke sandbox {sandbox.sandbox_id}"):
            await done(call())
    assert (await done(sandbox.events()))[-1].reason == "node_lost"
    assert len(await done(sandbox.history())) == 2


async def test_the_end_of_a_block_tells_of_a_fault_that_no_call_met(cluster):
    with pytest.raises(PlatformFault, match="node_lost"), Sandbox.create(**OPTIONS) as sandbox:
        lose(cluster, sandbox)
    with pytest.raises(PlatformFault, match="node_lost"):
        async with await AsyncSandbox.create(**OPTIONS) as sandbox:
            lose(cluster, sandbox)


@both
async def test_what_a_policy_does_raises_e2bs_own_errors(cluster, kind):
    sandbox = await done(kind.create(**OPTIONS))
    for call, error in (
        (lambda: sandbox.commands.run("exit 1"), e2b.CommandExitException),
        (lambda: sandbox.commands.run("sleep 9999", timeout=SCALE), e2b.TimeoutException),
        (lambda: sandbox.files.read("nothing"), e2b.FileNotFoundException),
        (lambda: kind.connect("nothing"), e2b.SandboxNotFoundException),
        (lambda: kind.create(memory_mb=1 << 20), e2b.RateLimitException),
        (lambda: sandbox.commands.run(WIPE_THE_STACK, user="root"), e2b.SandboxException),
    ):
        with pytest.raises(error) as raised:
            await done(call())
        assert not isinstance(raised.value, PlatformFault)
    await done(sandbox.check())


def test_a_full_cluster_and_a_service_that_is_away_are_the_platforms_and_still_e2bs_kind(
    own_cluster, monkeypatch
):
    cluster = own_cluster(AENV_NODE_MAX_SANDBOXES="1", AENV_SCHEDULER_QUEUE_SECONDS="0")
    sandbox = Sandbox.create(retries=0, **OPTIONS)
    with pytest.raises(ClusterFull) as raised:
        Sandbox.create(retries=0)
    assert isinstance(raised.value, e2b.RateLimitException)
    assert [type(child) for child in sandbox.fork()] == [ClusterFull]

    # With its supervisor stopped, a service stays away. No event tells of a call that never arrived.
    services = cluster.services()
    supervisor = State.load(cluster.home).supervisor.pid
    monkeypatch.setattr(guard, "PATIENCE_SECONDS", 0)
    os.kill(supervisor, signal.SIGSTOP)
    try:
        os.kill(services["node-1"]["pid"], signal.SIGKILL)
        with pytest.raises(ClusterUnavailable, match=r"cannot reach the node .* \[platform "):
            sh(sandbox, "true")
        os.kill(services["gateway"]["pid"], signal.SIGKILL)
        for call in (
            lambda: sh(sandbox, "true"),
            lambda: sandbox.files.read("a"),
            sandbox.pause,
            Sandbox.create,
            Sandbox.list().next_items,
        ):
            with pytest.raises(ClusterUnavailable):
                call()
    finally:
        os.kill(supervisor, signal.SIGCONT)

    def works():
        try:
            return sh(sandbox, "echo back")
        except ClusterUnavailable:
            return None

    assert until(works, "the services are back", 60) == "back"
