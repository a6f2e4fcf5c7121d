"""A capture copies only the memory that has changed, and loses no change however it was made."""

import re
from pathlib import Path

import pytest

from tests.contract.test_checkpoints import checkpoint
from tests.contract.test_rollback import roll_back
from tests.contract.test_thawing import lines_of_log
from tests.framework import toolbox
from tests.framework.cluster import RUNTIME
from tests.framework.hibernation import await_sleep
from tests.framework.sandboxes import create, fork, resume, sh, store
from tests.framework.waiting import SCALE, until

HELD_MIB = 96
PROGRAM = Path(__file__).with_name("changes.c")


def start_changer():
    sandbox = create()
    sandbox.files.write("changes", toolbox.compiled(PROGRAM, "-w"))
    sh(sandbox, f"chmod +x changes; mkfifo ask told; ./changes {HELD_MIB} &>log &")
    assert ask(sandbox, 0) == "whole"
    return sandbox


def ask(sandbox, changes):
    """Has it check all of its memory, and then make that many changes."""
    return sh(sandbox, f"echo {changes} >ask; cat told")


def written_mib(cluster, work):
    """What the captures of `work` add to the node's disk, if nothing is swept meanwhile."""

    def files():
        cache = cluster.host.node_folder(cluster) / "cache"
        find = f"find {cache}/states {cache}/layers -maxdepth 3 -type f -printf '%i %T@ %k %p\\n' || true"
        rows = (line.split() for line in cluster.host.sh(find).splitlines())
        return {(inode, time): int(kib) for inode, time, kib, path in rows if "blocks-" not in path}

    before = files()
    work()
    return sum(kib for file, kib in files().items() if file not in before) >> 10


@pytest.mark.core
def test_no_kind_of_change_is_lost_between_captures(cluster):
    sandbox = start_changer()

    def to_a_child():
        [child] = fork(sandbox, 1)
        sandbox.kill()
        return child

    def stay():
        fork(sandbox, 1)[0].kill()
        return sandbox

    def through_the_node():
        store(sandbox)
        return resume(sandbox)

    def back():
        roll_back(cluster, sandbox, checkpoint(cluster, sandbox)).raise_for_status()
        return sandbox

    steps = [stay, to_a_child, through_the_node, stay, back, stay, stay, to_a_child, through_the_node]
    for number, step in enumerate(steps if SCALE == 1 else steps[:4]):
        # Once so many that the next capture starts afresh.
        assert ask(sandbox, 6000 if number == 5 else 60) == "whole"
        sandbox = step()
    assert ask(sandbox, 0) == "whole"


@pytest.mark.core
def test_an_unchanged_guest_that_hibernates_again_writes_almost_nothing(hibernating_cluster):
    cluster, sandbox = hibernating_cluster, start_changer()
    await_sleep(cluster, sandbox)

    def wake_and_sleep():
        sh(sandbox, "true")
        await_sleep(cluster, sandbox)

    assert written_mib(cluster, wake_and_sleep) < HELD_MIB / 4
    assert ask(sandbox, 0) == "whole"


def test_a_sandbox_that_was_forked_is_captured_ahead_of_its_next_fork(cluster):
    sandbox = start_changer()
    fork(sandbox, 1)[0].kill()
    assert ask(sandbox, -1) == "whole"
    until(lambda: "captured ahead" in lines_of_log(cluster, sandbox), "it is captured ahead")

    made = []
    assert written_mib(cluster, lambda: made.append(checkpoint(cluster, sandbox))) < HELD_MIB / 4
    assert ask(create(made[0]), 0) == "whole"


def test_damage_to_an_earlier_capture_spoils_no_later_one(own_cluster):
    cluster = own_cluster()
    sandbox = start_changer()
    fork(sandbox, 1)[0].kill()
    states = cluster.host.node_folder(cluster) / "cache" / "states"
    if RUNTIME == "container":
        large = until(
            lambda: cluster.host.sh(f"find {states} -size +{HELD_MIB // 2}M").split(), "it is saved"
        )
        until(lambda: re.search("crc32c-", cluster.host.sh(f"ls {Path(large[0]).parent}")), "it is checked")
        cluster.host.sh(f"echo damage | dd of={large[0]} bs=1M seek=9 conv=notrunc")

    store(sandbox)
    assert ask(resume(sandbox), 0) == "whole"
