"""A node that is asked for more memory and disk than it has."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException, Sandbox, TimeoutException

from tests.framework import faults, leaks
from tests.framework.hibernation import await_sleep, story
from tests.framework.internet import ECHO_PORT, EXAMPLE, Internet
from tests.framework.sandboxes import PATIENCE, create, resume, sh
from tests.framework.small import (
    DISK_MIB,
    GUESTS_MIB,
    count_in_log,
    events,
    is_masked,
    leaving_free,
    service_pids,
    small_cluster,
)
from tests.framework.waiting import SCALE, until

THIRD = GUESTS_MIB // 3
OPTED_OUT = {"aenv.hibernate": "false"}
# Takes ten steps of so many MiB, with an alarm for each unless its seconds are 0. A throttled guest still
# creeps on, and may beat every alarm, so it waits for the last.
GROWS = """
import signal, sys
held, (mib, seconds) = [], map(int, sys.argv[1:])
for _ in range(10):
    signal.alarm(seconds)
    held.append(b"x" * (mib << 20))
if seconds:
    signal.pause()
sys.exit(7)
"""


@pytest.fixture(scope="module")
def shared_small_cluster():
    with small_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_small_cluster, monkeypatch):
    cluster = shared_small_cluster
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    cluster.pids = service_pids(cluster)
    yield cluster
    cluster.kill_all()
    until(lambda: not leaks.guests(cluster), "every cell is cleared")
    assert service_pids(cluster) == cluster.pids


def holding(mib, then):
    """A command that takes this much memory, runs the script `then`, and prints how much it had."""
    return f"head -c {mib}M /dev/zero | tail -c {mib}M | {{ head -c 1 >/dev/null; {then}; wc -c; }}"


def in_parallel(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def held(output):
    """The MiB that `holding` printed. Its first `head` takes a byte, or a buffer."""
    return round(int(output.split()[-1]) / (1 << 20))


@pytest.mark.core
def test_busy_guests_that_do_not_fit_take_turns_and_all_finish(cluster):
    sandboxes = [create() for _ in range(8 if SCALE == 1 else 3)]
    command = "echo before; " + holding(THIRD, f"sleep {2 * SCALE}")

    outputs = in_parallel(lambda it: sh(it, command, timeout=0), sandboxes)

    assert [(output.split()[0], held(output)) for output in outputs] == [("before", THIRD)] * len(sandboxes)
    assert not any(is_masked(cluster, it.sandbox_id) for it in sandboxes)
    assert count_in_log(cluster, "preempted")


def crowd(cluster, before="", after="", count=4):
    """Commands that hold more than fits until they are told to go. Returns once one is preempted."""
    script = f"{before}\n{holding(THIRD, 'until [ -e go ]; do sleep 0.2; done')} >held\n{after}\ncat held"
    sandboxes = [create() for _ in range(count)]
    commands = {it: it.commands.run(script, background=True, timeout=0) for it in sandboxes}
    return commands, preempted(cluster, sandboxes)


def preempted(cluster, sandboxes):
    def find():
        return next((it for it in sandboxes if story(cluster, it)[-1:] == ["preempted"]), None)

    return until(find, "one is preempted", seconds=60)


def go(sandbox):
    sandbox.files.write("go", "", request_timeout=2 * PATIENCE)


@pytest.mark.core
def test_a_guest_that_never_ends_gives_others_a_turn_and_no_connection_is_lost(cluster):
    with Internet():
        dial, echo = f"exec 3<>/dev/tcp/{EXAMPLE}/{ECHO_PORT}", "echo still >&3; head -n 1 <&3"
        commands, waiting = crowd(cluster, dial, echo, count=4 if SCALE == 1 else 2)

        for sandbox in sorted(commands, key=lambda it: it is not waiting):
            go(sandbox)
            output = commands[sandbox].wait().stdout
            assert (output.split()[0], held(output)) == ("still", THIRD)

    assert "delayed" in [event["type"] for event in events(cluster, waiting.sandbox_id)]
    assert not any(is_masked(cluster, it.sandbox_id) for it in commands)


def occupy(sandbox, mib):
    sandbox.commands.run(holding(mib, "touch full; sleep 9999"), background=True, timeout=0).disconnect()
    sh(sandbox, "until [ -e full ]; do sleep 0.1; done; rm full")


def test_a_request_that_times_out_while_its_guest_waits_is_the_platforms_fault(cluster):
    # A node keeps room for the capture of a microVM, so there one neighbour is enough.
    waiting, *_ = sandboxes = [create(), *(create(metadata=OPTED_OUT) for _ in range(2 if SCALE == 1 else 1))]
    for sandbox in sandboxes:
        occupy(sandbox, THIRD if sandbox is waiting else THIRD * 6 // 5)
    # A microVM takes its memory back only as it writes, so it may have been woken, and still fit.
    while SCALE != 1 and story(cluster, waiting)[-1:] != ["preempted"]:
        occupy(sandboxes[-1], THIRD // 3)
    assert preempted(cluster, sandboxes) is waiting
    assert not is_masked(cluster, waiting.sandbox_id)
    waiting.set_timeout(int(2 * SCALE))

    with pytest.raises(TimeoutException):
        sh(waiting, "true", timeout=2.5 * SCALE)

    assert [it["type"] for it in events(cluster, waiting.sandbox_id) if it["platformFault"]] == ["starved"]
    assert cluster.detail(waiting.sandbox_id)["state"] == "running", "its deadline does not count the wait"


def test_a_timeout_inside_a_throttled_guest_is_the_platforms_fault_and_its_own_failure_is_not(cluster):
    timed, failing, *holders = [create(metadata=OPTED_OUT) for _ in range(4)]
    for holder in holders:
        occupy(holder, THIRD if SCALE == 1 else THIRD * 5 // 6)
    throttled_seconds = watch_throttle(cluster, timed)

    def grow(sandbox, seconds):
        with pytest.raises(CommandExitException) as failure:
            sandbox.commands.run(f"exec python -Sc '{GROWS}' {THIRD // 10} {seconds:.0f}", timeout=0)
        return failure.value.error

    with ThreadPoolExecutor(2) as pool:
        errors = [pool.submit(grow, timed, 3 * SCALE), pool.submit(grow, failing, 0)]
        try:
            until(
                lambda: errors[0].done() or throttled_seconds() > 3 * SCALE, "its alarm has rung", seconds=60
            )
        finally:
            for holder in holders:
                holder.kill()

    assert [error.result() for error in errors] == ["signal: alarm clock", "exit status 7"]
    assert {it["type"] for it in events(cluster, timed.sandbox_id) if it["platformFault"]} == {"starved"}
    assert not is_masked(cluster, failing.sandbox_id)


def watch_throttle(cluster, sandbox):
    """Returns what tells, if it is called often, for how long the guest has been throttled at a stretch."""
    names = "-name cpu.max -o -name cpu.cfs_quota_us"
    script = f"find /sys/fs/cgroup -path '*/{faults.cell_of(cluster, sandbox)}/*' \\( {names} \\) || true"
    quota, since = cluster.host.sh(script).split()[0], None

    def seconds():
        nonlocal since
        now = time.monotonic()
        since = (since or now) if cluster.host.sh(f"cat {quota}").split()[0] == "1000" else None
        return now - (since or now)

    return seconds


def test_a_preempted_sandbox_can_be_killed_or_paused_and_outlives_its_nodelet(cluster):
    commands, paused = crowd(cluster, count=5)
    paused.pause()
    others = [it for it in commands if it is not paused]
    others.remove(killed := preempted(cluster, others))
    assert killed.kill()

    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    cluster.pids = service_pids(cluster)

    for sandbox in [*others, paused]:
        go(resume(sandbox))
        assert held(sh(sandbox, "until [ -s held ]; do sleep 0.1; done; cat held")) == THIRD
        sandbox.kill()


def test_guests_that_opted_out_cannot_take_the_services_memory(cluster):
    mib = THIRD * 4 // 5

    def fill(sandbox):
        with contextlib.suppress(Exception):
            return sh(sandbox, f"head -c {mib}M /dev/zero >/dev/shm/data; wc -c </dev/shm/data", timeout=0)

    sandboxes = [create(metadata=OPTED_OUT) for _ in range(5)]

    outputs = in_parallel(fill, sandboxes)

    # One that has finished still holds its memory, and may be the one to go.
    lasts = [events(cluster, sandbox.sandbox_id)[-1] for sandbox in sandboxes]
    evicted = [last["platformFault"] and "ran out of memory" in last["detail"] for last in lasts]
    assert 0 < sum(evicted) < len(sandboxes)
    for output, was_evicted in zip(outputs, evicted, strict=True):
        assert output == str(mib << 20) or (output, was_evicted) == (None, True)


def test_a_fork_wider_than_the_node_gives_each_child_room_or_a_429(cluster):
    parent = create()
    digest = sh(parent, f"head -c {THIRD * 2 // 3}M /dev/urandom | tee /dev/shm/data | cksum")

    reply = cluster.api.post(f"/sandboxes/{parent.sandbox_id}/fork", json={"count": 32}, timeout=3 * PATIENCE)

    children = [it["sandbox"]["sandboxID"] for it in reply.raise_for_status().json() if it.get("sandbox")]
    assert {it["error"]["code"] for it in reply.json() if not it.get("sandbox")} <= {429}
    assert len(children) > 4
    for child in children[:2] + children[-2:]:
        assert sh(Sandbox.connect(child), "cksum </dev/shm/data") == digest
    assert sh(parent, "cksum </dev/shm/data") == digest


@pytest.mark.core
def test_only_the_guest_that_fills_the_disk_is_stopped(cluster):
    writer, neighbour = create(), create()

    # An emulated guest would take an hour to fill all of it.
    with leaving_free(cluster, DISK_MIB if SCALE == 1 else DISK_MIB // 12), ThreadPoolExecutor(1) as pool:
        writing = pool.submit(sh, writer, "head -c 6G /dev/zero >big; sync", timeout=0)
        while not writing.done():
            assert sh(neighbour, "head -c 256k /dev/zero >small; sync small; wc -c <small") == str(256 << 10)

    assert writing.exception()
    assert not hasattr(writing.exception(), "exit_code")
    last = events(cluster, writer.sandbox_id)[-1]
    assert (last["reason"], last["platformFault"]) == ("node_fault", True)
    assert "ran out of disk" in last["detail"]
    assert sh(neighbour, "head -c 20M /dev/zero >large; sync large; wc -c <large") == str(20 << 20)
    assert not is_masked(cluster, neighbour.sandbox_id)


def test_writers_that_do_not_fit_on_the_disk_together_finish_one_after_another(cluster):
    count, mib, free_mib = (10, DISK_MIB // 16, DISK_MIB // 3) if SCALE == 1 else (4, 48, DISK_MIB // 7)
    sandboxes = [create() for _ in range(count)]

    def write(sandbox):
        try:
            return sh(sandbox, f"dd if=/dev/zero of=big bs=1M count={mib} conv=fsync; wc -c <big", timeout=0)
        finally:
            sandbox.kill()

    with leaving_free(cluster, free_mib):
        assert in_parallel(write, sandboxes) == [str(mib << 20)] * count


def test_a_filling_disk_moves_hibernating_sandboxes_to_a_store_elsewhere(tmp_path):
    settings = {"AENV_STORE_PATH": str(tmp_path), "AENV_NODE_HIBERNATE_AFTER_SECONDS": str(0.3 * SCALE)}
    with small_cluster(**settings) as cluster:
        sandbox = create(**cluster.options)
        digest = sh(sandbox, "head -c 100M /dev/urandom | tee data | cksum")
        await_sleep(cluster, sandbox)
        folder = cluster.host.node_folder(cluster)
        large = f"find {folder}/cache/layers -maxdepth 1 -newer {folder}/lock -size +99M -size -120M"
        assert cluster.host.sh(large)

        with leaving_free(cluster, DISK_MIB // 5):
            until(lambda: not cluster.host.sh(large), "the node has dropped its layer", seconds=60)
            assert sh(sandbox, "cksum <data") == digest
