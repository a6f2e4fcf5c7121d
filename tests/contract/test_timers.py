"""Hibernation puts no timer off."""

import pytest

from tests.framework import toolbox
from tests.framework.hibernation import await_sleep, story
from tests.framework.sandboxes import create, fork, resume, sh, store
from tests.framework.waiting import SCALE, until
from tests.twins.twin import install_waits

# Long enough to hibernate through.
SECONDS = 10 + 10 * SCALE
SERVER = "import select, socket; s = socket.create_server(('', 8000))\nwhile 1: select.select([s], [], [], 1)"


@pytest.fixture
def cluster(hibernating_cluster):
    return hibernating_cluster


def await_rest(cluster, sandbox, times):
    until(lambda: story(cluster, sandbox).count("hibernated") >= times, "it hibernates unasked", seconds=60)


def wakes(cluster, sandbox):
    return story(cluster, sandbox).count("woke")


@pytest.mark.core
def test_a_job_of_short_sleeps_keeps_its_sandbox_awake_until_it_is_done(cluster):
    sandbox = create()
    sh(sandbox, f"setsid sh -c 'for i in 1 2 3; do sleep {SCALE}; done; touch done' &>/dev/null &")
    await_sleep(cluster, sandbox)
    assert sandbox.files.exists("done")


@pytest.mark.core
def test_a_far_timer_of_any_kind_wakes_its_sandbox(cluster):
    calls = ["nanosleep", "nanosleep_absolute", "epoll_wait", "select", "pause", "posix_timer", "timerfd"]
    sandboxes, before = {}, {}
    for call in calls if SCALE == 1 else ["nanosleep", "pause"]:
        sandboxes[call] = sandbox = create(toolbox.add_to(cluster), metadata={"call": call})
        install_waits(sandbox)
        waits = f"/tmp/bin/waits {SECONDS * 1000:.0f} {call} >result"
        sh(sandbox, f"chmod +x /tmp/bin/*; (date +%s >began; {waits}; date +%s >ended) &>/dev/null &")
        before[call] = wakes(cluster, sandbox)

    for call, sandbox in sandboxes.items():
        # Once while it waits, and once when it is done.
        await_rest(cluster, sandbox, before[call] + 2)
        result, began, ended = sh(sandbox, "cat result began ended").splitlines()
        print(f"{call} took {int(ended) - int(began)} s of {SECONDS:g}")
        assert result.startswith(call)
        assert "early" not in result


def test_time_in_hibernation_counts_through_a_pause_and_a_fork(cluster):
    sandbox = create()
    clocks = "python3 -c 'import time; print(time.time() - time.monotonic())'"
    before = float(sh(sandbox, clocks))
    await_sleep(cluster, sandbox)
    # Its wake is the measure of time here.
    witness = create()
    sh(witness, f"sleep {SECONDS} &>/dev/null &")
    await_rest(cluster, witness, wakes(cluster, witness) + 2)

    store(sandbox)
    assert float(sh(fork(resume(sandbox), 1)[0], clocks)) - before < SECONDS / 2


@pytest.mark.core
def test_a_server_that_only_ticks_hibernates_and_one_that_works_does_not(cluster):
    scripts = {
        "idle": SERVER,
        "writes": SERVER + "; print(flush=True)",
        "no server": "import select\nwhile 1: select.select([], [], [], 1)",
    }
    sandboxes, before = {}, {}
    for name, script in scripts.items():
        sandboxes[name] = sandbox = create()
        sandbox.files.write("it.py", script)
        sh(sandbox, "python3 it.py &>log &")
        before[name] = wakes(cluster, sandbox)

    # The second time, it has been woken in case its ticks hide a timer.
    await_rest(cluster, sandboxes["idle"], before["idle"] + 2)
    for name in ("writes", "no server"):
        assert story(cluster, sandboxes[name]).count("hibernated") == before[name]
