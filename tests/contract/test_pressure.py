"""A node that is asked for more memory and disk than it has."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.framework import leaks
from tests.framework.sandboxes import PATIENCE, create, sh
from tests.framework.small import count_in_log, events, is_masked, service_pids, small_cluster
from tests.framework.waiting import SCALE, until

OPTED_OUT = {"aenv.hibernate": "false"}


@pytest.fixture(scope="module")
def shared_small_cluster():
    with small_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_small_cluster, monkeypatch):
    cluster = shared_small_cluster
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    before = service_pids(cluster)
    yield cluster
    cluster.kill_all()
    until(lambda: not leaks.guests(cluster), "every cell is cleared")
    assert service_pids(cluster) == before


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
    sandboxes = [create() for _ in range(8 if SCALE == 1 else 4)]
    command = "echo before; " + holding(300, f"sleep {2 * SCALE}")

    outputs = in_parallel(lambda it: sh(it, command, timeout=0), sandboxes)

    assert [(output.split()[0], held(output)) for output in outputs] == [("before", 300)] * len(sandboxes)
    assert not any(is_masked(cluster, it.sandbox_id) for it in sandboxes)
    assert count_in_log(cluster, "preempted")


def test_guests_that_opted_out_cannot_take_the_services_memory(cluster):
    def fill(sandbox):
        with contextlib.suppress(Exception):
            return sh(sandbox, "head -c 240M /dev/zero >/dev/shm/data; wc -c </dev/shm/data", timeout=0)

    sandboxes = [create(metadata=OPTED_OUT) for _ in range(5)]

    outputs = in_parallel(fill, sandboxes)

    assert set(outputs) == {str(240 << 20), None}
    for sandbox, output in zip(sandboxes, outputs, strict=True):
        last = events(cluster, sandbox.sandbox_id)[-1]
        assert output or (last["platformFault"], "ran out of memory" in last["detail"]) == (True, True)


def test_a_fork_wider_than_the_node_gives_each_child_room_or_a_429(cluster):
    parent = create()
    digest = sh(parent, "head -c 200M /dev/urandom | tee /dev/shm/data | cksum")

    reply = cluster.api.post(f"/sandboxes/{parent.sandbox_id}/fork", json={"count": 32}, timeout=3 * PATIENCE)

    print(reply.text[:300], reply.text[-600:], reply.elapsed)
    children = [it["sandbox"]["sandboxID"] for it in reply.raise_for_status().json() if it.get("sandbox")]
    assert {it["error"]["code"] for it in reply.json() if not it.get("sandbox")} <= {429}
    assert len(children) > 4
    for child in children[:2] + children[-2:]:
        assert sh(type(parent).connect(child), "cksum </dev/shm/data") == digest
    assert sh(parent, "cksum </dev/shm/data") == digest


@pytest.mark.core
def test_only_the_guest_that_fills_the_disk_is_stopped(cluster):
    writer, neighbour = create(), create()

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(sh, writer, "head -c 6G /dev/zero >big; sync", timeout=0)
        while not writing.done():
            assert sh(neighbour, "head -c 256k /dev/zero >small; sync small; wc -c <small") == str(256 << 10)

    assert writing.exception()
    assert not hasattr(writing.exception(), "exit_code")
    last = events(cluster, writer.sandbox_id)[-1]
    assert (last["reason"], last["platformFault"]) == ("node_fault", True)
    assert "ran out of disk" in last["detail"]
    assert sh(neighbour, "head -c 100M /dev/zero >large; sync large; wc -c <large") == str(100 << 20)
    assert not is_masked(cluster, neighbour.sandbox_id)
