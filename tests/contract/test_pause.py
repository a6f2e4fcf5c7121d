import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from tests.framework import leaks
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import PATIENCE, create, make_durable, resume, sh, store
from tests.framework.waiting import until

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


@pytest.mark.core
def test_memory_and_files_survive_five_pauses(cluster, sandbox):
    start_rememberer(sandbox)
    values = []
    for round_ in range(5):
        values.append(f"value-{round_}")
        remember(sandbox, values[-1])
        # Never synced, and both a new file and a changed one.
        sh(sandbox, f"head -c 300K /dev/urandom | tee data-{round_} >>all; md5sum data-* all >sums")

        assert sandbox.pause()
        assert cluster.detail(sandbox.sandbox_id)["state"] == "paused"
        assert not sandbox.is_running()
        if round_ % 2:
            make_durable(sandbox).raise_for_status()
        resume(sandbox)

        assert remember(sandbox) == values
        assert sh(sandbox, "md5sum -c sums").count(": OK") == round_ + 2


@pytest.mark.core
def test_a_durable_pause_leaves_nothing_on_the_host_and_may_be_repeated(cluster, sandbox):
    until(lambda: len(leaks.guests(cluster)) == 1, "earlier guests are cleared")
    [cell] = leaks.guests(cluster)

    assert make_durable(sandbox).status_code == 204

    assert cluster.detail(sandbox.sandbox_id)["durable"]
    assert not leaks.processes(cluster, cell)
    until(lambda: not leaks.traces(cluster, cell), "the cell is cleared")
    assert make_durable(sandbox).status_code == 204
    resume(sandbox)
    assert not cluster.detail(sandbox.sandbox_id)["durable"]


@pytest.mark.smoke
def test_the_clock_is_right_after_a_pause(cluster, sandbox):
    for pause in (Sandbox.pause, store):
        pause(sandbox)
        shows_at = time.time() + 2
        until(lambda at=shows_at: time.time() > at, "a stopped clock would show")
        began = time.time()
        resume(sandbox)

        assert began - 1 <= float(sh(sandbox, "date +%s.%N")) <= time.time() + 1


def test_a_background_command_can_be_rejoined_after_a_pause(sandbox):
    command = sandbox.commands.run(
        "read line; echo got $line; exit 0", background=True, stdin=True, timeout=0
    )
    command.disconnect()
    sandbox.pause()
    resume(sandbox)

    rejoined = sandbox.commands.connect(command.pid, timeout=0)
    sandbox.commands.send_stdin(command.pid, "this\n")

    assert rejoined.wait().stdout == "got this\n"


def test_many_connects_at_once_resume_one_sandbox(cluster, sandbox):
    start_rememberer(sandbox)
    remember(sandbox, "kept")
    sandbox.pause()

    with ThreadPoolExecutor(8) as pool:
        handles = list(pool.map(lambda _: resume(sandbox), range(8)))

    assert [remember(handle) for handle in handles] == [["kept"]] * 8
    until(lambda: len(leaks.guests(cluster)) == 1, "one guest runs")


@pytest.mark.core
def test_a_disk_only_pause_keeps_the_files_and_boots_afresh(cluster, sandbox):
    boot_id = sh(sandbox, BOOT_ID)
    sh(sandbox, "echo kept >note; (setsid sleep 9999 >/dev/null 2>&1 &)")

    cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"memory": False}).raise_for_status()
    resume(sandbox)

    assert sh(sandbox, "cat note; pgrep sleep || echo none").split() == ["kept", "none"]
    assert sh(sandbox, BOOT_ID) != boot_id


def test_a_long_chain_of_captures_stays_short_and_whole(cluster):
    sandbox = create()
    start_rememberer(sandbox)
    rounds = 30
    for round_ in range(rounds):
        remember(sandbox, str(round_))
        sh(
            sandbox,
            f"head -c 20K /dev/urandom >data-{round_}; date +%N >changed; md5sum data-* changed >sums",
        )
        if round_ % 3:
            store(sandbox)
            resume(sandbox)
        else:
            sandbox.fork(count=1)[0].kill()

    assert remember(sandbox) == [str(round_) for round_ in range(rounds)]
    sh(sandbox, "sync")
    cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"memory": False}).raise_for_status()
    assert sh(resume(sandbox), "md5sum -c sums").count(": OK") == rounds + 1
    until(lambda: len(leaks.guests(cluster)) == 1, "earlier guests are cleared")
    assert len(leaks.record(cluster, *leaks.guests(cluster)).below.disk.layers) < rounds - 5


@pytest.mark.core
def test_a_durable_sandbox_that_its_node_has_forgotten_is_paused_all_the_same(own_cluster):
    cluster = own_cluster(AENV_NODE_PAUSED_CACHE_SIZE="1")
    old, doomed, recent = sandboxes = [create() for _ in range(3)]
    start_rememberer(old)
    remember(old, "kept")
    for sandbox in sandboxes:
        store(sandbox)

    def held():
        return cluster.host.sh(f"ls {cluster.host.node_folder(cluster)}/sandboxes").split()

    until(lambda: held() == [recent.sandbox_id], "the node holds only the last")
    cluster.host.restart_nodelet(cluster, signal.SIGKILL)

    assert [cluster.detail(sandbox.sandbox_id)["state"] for sandbox in sandboxes] == ["paused"] * 3
    assert make_durable(old).status_code == 204
    assert old.get_metrics(request_timeout=PATIENCE) == []
    assert remember(resume(old)) == ["kept"]
    assert doomed.kill(request_timeout=PATIENCE)
    assert sh(resume(recent), "echo fine") == "fine"
