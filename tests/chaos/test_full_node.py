"""Rollouts that check their own results, on a node that is asked for three times its memory and disk.

AENV_TEST_ROLLOUTS sets how many there are, and AENV_TEST_MINUTES goes on for at least that long.
AENV_TEST_SEED draws another mix, and AENV_TEST_FAULTS=0 leaves the faults out.
"""

import itertools
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.faults import FAULTS, helpers, lost_database
from tests.chaos.rollouts import FAILURES, Rollout
from tests.framework import leaks
from tests.framework.small import CAP_MIB, GUESTS_MIB, count_in_log, service_pids, small_cluster
from tests.framework.waiting import SCALE, until

ROLLOUTS = int(os.environ.get("AENV_TEST_ROLLOUTS", "96" if SCALE == 1 else "12"))
MINUTES = float(os.environ.get("AENV_TEST_MINUTES", "0"))
SEED = int(os.environ.get("AENV_TEST_SEED", "1"))
WITH_FAULTS = os.environ.get("AENV_TEST_FAULTS") != "0"
AT_ONCE = 48 if SCALE == 1 else 8
DISK_MIB = 2048
# The memory and disk that are asked for three times. Emulated guests are too slow for that, so there it is
# three times the memory that guests may hold, less the headroom, and a tenth of the disk.
MEMORY_MIB, ASKED_DISK_MIB = (CAP_MIB, DISK_MIB) if SCALE == 1 else (GUESTS_MIB // 2, DISK_MIB // 30)
# What the node holds is measured after this many rollouts, with none running.
ROUND = 500
# Each fault follows the last by this many rollouts.
FAULT_EVERY = max(min(ROLLOUTS // (len(FAULTS) + 2), 40), 1)


def footprint(cluster):
    """The MiB and descriptors of each service and of all helpers together, and the MiB on the disk."""
    pids = {name: [pid] for name, pid in service_pids(cluster).items() if name.startswith("node")}
    pids["helpers"] = list(helpers(cluster))
    run = dict.fromkeys(pids, cluster.host.sh)
    pids = {name: [pid] for name, pid in service_pids(cluster).items()} | pids
    found = {}
    for name, group in pids.items():
        sh = run.get(name, leaks.here)
        status, folders = (" ".join(f"/proc/{pid}/{file}" for pid in group) for file in ("status", "fd"))
        kib = sh(f"awk '/RssAnon/ {{ sum += $2 }} END {{ print sum }}' {status}")
        found[name] = (int(kib) >> 10, int(sh(f"find {folders} -type l | wc -l")))
    used = cluster.host.sh(f"df -m --output=used {cluster.host.node_folder(cluster)}").split()[1]
    return found | {"disk": int(used)}


def settle(cluster):
    folder = cluster.host.node_folder(cluster)
    until(lambda: not cluster.api.get("/v2/sandboxes").json(), "no sandbox is listed")
    until(lambda: not leaks.guests(cluster), "no guest is left")
    left = f"find {folder}/sandboxes {folder}/cache/drafts -mindepth 1"
    try:
        until(lambda: not cluster.host.sh(left), "no record or draft is left")
    except AssertionError as error:
        error.add_note(cluster.host.sh(left))
        raise


@pytest.mark.core
@pytest.mark.timeout((600 + 2 * ROLLOUTS + 90 * MINUTES) * SCALE)
def test_each_rollout_gets_its_own_result_or_is_told_that_the_platform_is_to_blame():
    outcomes, known, inflicted, finished = [], set(), Counter(), threading.Event()
    dice, seeds = random.Random(SEED), itertools.count(SEED * 10**6)
    memory_mib, disk_mib = 3 * MEMORY_MIB // AT_ONCE, 3 * ASKED_DISK_MIB // AT_ONCE
    # A node that is short of disk admits too few to be short of memory. So the work changes in waves, which
    # also take the node's forecast by surprise.
    waves = [(memory_mib, 2), (memory_mib, disk_mib), (memory_mib, 2), (8, disk_mib)]

    def play(seed):
        sizes = waves[seed % 10**6 // AT_ONCE % len(waves)]
        outcomes.append(outcome := (rollout := Rollout(cluster, seed, *sizes)).play())
        known.update(rollout.ids)
        if outcome.wrong or outcome.blame:
            print(time.strftime("%T"), outcome)

    def inflict():
        for number in itertools.count(1):
            while len(outcomes) < number * FAULT_EVERY:
                if finished.wait(0.1):
                    return
            if number % len(FAULTS) == 1:
                order = dice.sample(FAULTS, len(FAULTS))
            print(time.strftime("%T"), "fault:", (fault := order.pop()).__name__)
            fault(cluster, dice)
            inflicted[fault.__name__] += 1

    with small_cluster(disk_mib=DISK_MIB, AENV_STORE_GRACE_SECONDS=str(5 * SCALE)) as cluster:
        before, until_time = service_pids(cluster), time.monotonic() + 60 * MINUTES
        with ThreadPoolExecutor(1) as aside, ThreadPoolExecutor(AT_ONCE) as pool:
            faults = aside.submit(inflict if WITH_FAULTS else finished.wait)
            try:
                while len(outcomes) < ROLLOUTS or time.monotonic() < until_time:
                    count = min(ROLLOUTS - len(outcomes), ROUND) if len(outcomes) < ROLLOUTS else ROUND
                    list(pool.map(play, itertools.islice(seeds, count)))
                    if not WITH_FAULTS:
                        settle(cluster)
                        print(time.strftime("%T"), len(outcomes), "rollouts:", footprint(cluster))
            finally:
                finished.set()
                pool.shutdown(wait=False, cancel_futures=True)
            faults.result()
        # A create or a fork may have been under way when the database, and its reply, were lost.
        unclaimed = {it["sandboxID"] for it in cluster.api.get("/v2/sandboxes").json()}
        assert not unclaimed & known
        assert len(unclaimed) <= AT_ONCE * inflicted[lost_database.__name__]
        print("started, but never delivered:", len(unclaimed))
        cluster.kill_all()
        settle(cluster)
        restarts = cluster.log("supervisor").count("restarting a service")
        after = service_pids(cluster)
        acts = {act: count_in_log(cluster, act) for act in ("hibernated", "preempted")}
        assert leaks.network(cluster)
        cluster.down()
        assert (leaks.traces(cluster, leaks.tag(cluster)), leaks.network(cluster)) == ([], [])

    masked = [it for it in outcomes if it.blame]
    unblamed = [it for it in outcomes if it.wrong and not it.blame]
    excused = [it for it in masked if it.kind in FAILURES and not it.wrong]
    print(len(outcomes), "rollouts:", dict(Counter(it.kind for it in outcomes)))
    print("faults:", dict(inflicted), "the node:", acts, "delayed:", sum(it.delayed for it in outcomes))
    print(
        "masked:", len(masked), "wrong and not masked:", len(unblamed), "own failures masked:", len(excused)
    )
    assert restarts == inflicted[lost_database.__name__]
    assert {name for name in before if before[name] != after[name]} <= {"scheduler"}
    assert unblamed == []
    # A fault may end a sandbox between its own failure and the look at its events. And of one that the node
    # has starved, nobody can say that it failed by its own doing.
    assert [
        it for it in excused if not (WITH_FAULTS and it.ended) and "short of room" not in it.blame[0]
    ] == []
    assert WITH_FAULTS or len(masked) < max(len(outcomes) / 100, 2)
