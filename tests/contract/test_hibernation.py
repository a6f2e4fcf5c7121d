"""Sandboxes that a node captures and stops unasked, and wakes at their next request."""

import contextlib
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import SandboxException, wait_for_file

from tests.contract.test_grpc import reach
from tests.contract.test_rollback import roll_back
from tests.framework import leaks
from tests.framework.builds import build, from_base
from tests.framework.faults import unwritable
from tests.framework.hibernation import IDLE_SECONDS, await_sleep, story
from tests.framework.internet import ECHO_PORT, EXAMPLE, OTHER, Internet
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, fork, resume, sh, store
from tests.framework.waiting import SCALE, until


@pytest.fixture
def cluster(hibernating_cluster):
    return hibernating_cluster


def holding(value, **options):
    sandbox = create(**options)
    start_rememberer(sandbox, as_daemon=True)
    remember(sandbox, value)
    return sandbox


@pytest.mark.core
async def test_an_idle_sandbox_gives_up_its_guest_and_any_request_wakes_it(cluster):
    sandbox = holding("kept")
    # Left to wake twice a second, it would use more than an idle share of an emulated CPU.
    server = "HTTPServer(('', 8000), SimpleHTTPRequestHandler).serve_forever(poll_interval=3600)"
    sh(sandbox, f'echo served >page; python -c "from http.server import *; {server}" &>/dev/null &')
    url = f"{cluster.url}/page"
    port = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    until(lambda: cluster.api.get(url, headers=port).is_success, "the server listens")
    before = cluster.detail(sandbox.sandbox_id)

    await_sleep(cluster, sandbox)
    until(lambda: not leaks.guests(cluster), "its cell is cleared")
    assert cluster.detail(sandbox.sandbox_id) == before
    assert remember(sandbox) == ["kept"]
    await_sleep(cluster, sandbox)
    assert cluster.api.get(url, headers=port).text == "served\n"
    await_sleep(cluster, sandbox)
    async with reach(cluster, sandbox) as tool:
        assert await tool.read("page") == b"served\n"

    assert abs(int(sh(sandbox, "date +%s")) - time.time()) < 5 * SCALE
    assert [event["type"] for event in cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/events").json()] == [
        "created"
    ]


def test_each_operation_works_on_a_sandbox_that_hibernates(cluster):
    sandbox = holding("first")

    await_sleep(cluster, sandbox)
    snapshot = sandbox.create_snapshot().snapshot_id
    remember(sandbox, "second")
    await_sleep(cluster, sandbox)
    assert remember(fork(sandbox, 1)[0]) == ["first", "second"]
    await_sleep(cluster, sandbox)
    store(sandbox)
    with pytest.raises(SandboxException):
        sh(sandbox, "true")
    assert remember(resume(sandbox)) == ["first", "second"]
    await_sleep(cluster, sandbox)
    roll_back(cluster, sandbox, snapshot).raise_for_status()
    assert remember(sandbox) == ["first"]


def test_its_deadline_still_counts(cluster):
    pausing, dying = holding("kept"), create(lifecycle={"on_timeout": "kill"})
    for sandbox in (pausing, dying):
        await_sleep(cluster, sandbox)
        sandbox.set_timeout(1)

    until(lambda: cluster.detail(pausing.sandbox_id)["state"] == "paused", "it is paused")
    until(lambda: cluster.api.get(f"/sandboxes/{dying.sandbox_id}").status_code == 404, "it is killed")
    assert story(cluster, pausing)[-1] == "hibernated"
    assert remember(resume(pausing)) == ["kept"]


def test_work_of_any_kind_keeps_a_sandbox_awake_and_so_does_opting_out(cluster):
    def at_work(script):
        sandbox = create()
        sandbox.commands.run(script, background=True, timeout=0).disconnect()
        return sandbox

    with Internet():
        awake = {
            "opted out": create(metadata={"aenv.hibernate": "false"}),
            "a command": at_work("sleep 9999"),
            "the CPU": at_work("(while :; do ((n++ % 4000)) || sleep 0.1; done) &>/dev/null &"),
            "a connection": at_work(f"exec 3<>/dev/tcp/{EXAMPLE}/{ECHO_PORT}; sleep 9999 &>/dev/null &"),
            "packets": at_work(
                f"exec 3<>/dev/udp/{EXAMPLE}/{ECHO_PORT} 4<> <(:)\n"
                f"(while :; do echo >&3; read -t {IDLE_SECONDS / 2} <&4; done) &>/dev/null &"
            ),
        }
        before = {name: story(cluster, sandbox) for name, sandbox in awake.items()}
        witness = create()
        for _ in range(3):
            await_sleep(cluster, witness)
            sh(witness, "true")

        assert {name: story(cluster, sandbox) for name, sandbox in awake.items()} == before
        assert before["opted out"] == []
    with pytest.raises(SandboxException, match=r'aenv.hibernate is .no., not "true" or "false"'):
        create(metadata={"aenv.hibernate": "no"})


def test_a_policy_that_is_set_meanwhile_holds_on_waking(cluster):
    with Internet():
        sandbox = create()
        await_sleep(cluster, sandbox)
        sandbox.update_network({"deny_out": [EXAMPLE]})

        attempts = (f"curl -so /dev/null {host} && echo {host}" for host in (EXAMPLE, OTHER))
        assert sh(sandbox, "; ".join(attempts)) == OTHER


def test_a_templates_start_command_does_not_keep_it_awake(cluster):
    sandbox = create(build(from_base().set_start_cmd("touch /tmp/up; sleep 9999", wait_for_file("/tmp/up"))))

    await_sleep(cluster, sandbox)
    assert len(sandbox.commands.list()) == 1


def test_a_request_that_meets_the_capture_runs_exactly_once(cluster):
    def work(seed):
        sandbox, pauses = create(), random.Random(seed)
        for number in range(rounds):
            time.sleep(IDLE_SECONDS * pauses.uniform(1, 4))
            sh(sandbox, f"echo {number} >>count")
        return sandbox.files.read("count").split(), story(cluster, sandbox)

    rounds, clients = (15, 4) if SCALE == 1 else (5, 1)
    with ThreadPoolExecutor(clients) as pool:
        results = list(pool.map(work, range(clients)))

    assert [counted for counted, _ in results] == [list(map(str, range(rounds)))] * clients
    assert {line for _, lines in results for line in lines} <= {"hibernated", "woke"}


def test_the_next_nodelet_finds_it_and_so_does_the_next_cluster(cluster):
    sandbox = holding("kept")
    await_sleep(cluster, sandbox)

    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    assert remember(sandbox) == ["kept"]
    await_sleep(cluster, sandbox)
    cluster.down()
    cluster.up()
    assert remember(resume(sandbox)) == ["kept"]


def test_a_capture_that_fails_leaves_it_running(cluster):
    sandbox = holding("kept")
    command = sandbox.commands.run("sleep 9999", background=True, timeout=0)

    with unwritable(cluster, "cache/states"):
        command.kill()
        until(lambda: "cannot hibernate" in "".join(story(cluster, sandbox)), "the node has tried")
    assert remember(sandbox) == ["kept"]


@contextlib.contextmanager
def unreadable_store(cluster):
    path = cluster.home / "repository"
    subprocess.run(["mount", "-t", "tmpfs", "outage", path], check=True)
    try:
        (path / "chunks").touch()
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def test_one_that_cannot_wake_ends_as_the_platforms_fault(cluster):
    sandbox = holding("lost")
    await_sleep(cluster, sandbox)
    cluster.host.sh(
        f"cd {cluster.host.node_folder(cluster)}/cache/states; truncate -s 9 $(ls -t | head -1)/*"
    )

    # Not while the cause may be an outage, which passes.
    with unreadable_store(cluster), pytest.raises(SandboxException, match="yet: cannot use the repository"):
        remember(sandbox)
    assert cluster.detail(sandbox.sandbox_id)["state"] == "running"

    with pytest.raises(SandboxException):
        remember(sandbox)

    def last_event():
        return cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/events").json()[-1]

    until(lambda: last_event()["type"] == "ended", "the scheduler knows")
    assert (last_event()["reason"], last_event()["platformFault"]) == ("node_fault", True)
    assert "did not wake" in last_event()["detail"]


def test_under_pressure_sandboxes_hold_more_than_their_node_may(own_cluster):
    cluster = own_cluster(AENV_NODE_MEMORY_LIMIT="200MiB")
    digests = {}
    for _ in range(6):
        sandbox = create()
        digests[sandbox] = sh(sandbox, "head -c 50M /dev/urandom | tee /dev/shm/data | cksum")

    until(lambda: len(leaks.guests(cluster)) <= 3, "the node is within its limit")
    assert story(cluster, next(iter(digests)))[-1] == "hibernated"
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda one: sh(one, "cksum </dev/shm/data"), digests)) == list(digests.values())
