"""Bits that flip on the node's disk: the guest gets the right bytes, or the platform takes the blame."""

import secrets

import pytest
from e2b import SandboxException

from tests.contract.test_faults import assert_holds, busy_sandbox, flush
from tests.framework import faults, leaks
from tests.framework.sandboxes import create, fork, resume, sh, store
from tests.framework.waiting import until

READ = "dd if=data iflag=direct bs=64k status=none | uniq -c"


def write_mark(sandbox):
    """Returns a word that fills 64 KiB of the sandbox's disk."""
    word = secrets.token_hex(16)[:31]
    sh(sandbox, f"yes {word} | head -c 65536 | dd of=data bs=64k iflag=fullblock oflag=direct; sync -f .")
    return word


def damage(cluster, word):
    """Changes one byte of the word's first whole page, in each of the node's new layers that has one."""
    layers = cluster.host.node_folder(cluster) / "cache" / "layers"
    assert cluster.host.sh(f"""
        for file in $(find {layers} -type f -size -200M -mmin -10 ! -path '*/blocks-*'); do
            at=$(grep -obUa {word} $file | awk -F: '$1 % 4096 == 0 {{ print $1; exit }}')
            [ -z "$at" ] || {{ printf X | dd of=$file bs=1 seek=$at conv=notrunc status=none; echo $file; }}
        done
    """)


def damage_states(cluster, since):
    """The largest file of each state that is not in `since`, once it has its checksum."""
    (state,) = states(cluster) - since
    until(lambda: "crc32c-" in cluster.host.sh(f"ls {state}"), "the state has its checksum")
    cluster.host.sh(f"cd {state}; printf flip | dd of=$(ls -S | head -1) bs=1 seek=5000 conv=notrunc")


def states(cluster):
    return set(cluster.host.sh(f"ls -d {cluster.host.node_folder(cluster)}/cache/states/*").split())


def blamed(cluster, sandbox):
    event = faults.events(cluster, sandbox)[-1]
    return (event["type"], event.get("reason"), event.get("platformFault")) == ("ended", "node_fault", True)


@pytest.mark.core
def test_damage_to_what_the_store_has_goes_unnoticed(cluster):
    sandbox = busy_sandbox()
    word = write_mark(sandbox)
    snapshot = sandbox.create_snapshot().snapshot_id
    before = states(cluster)
    store(sandbox)

    damage(cluster, word)
    damage_states(cluster, before)

    for copy in (resume(sandbox), create(snapshot)):
        assert sh(copy, READ).split() == ["2048", word]
        assert_holds(copy, "first")


def test_damage_to_what_a_running_guest_wrote_ends_it_before_any_output(cluster, sandbox):
    word = write_mark(sandbox)
    flush(cluster, sandbox)
    damage(cluster, word)
    # The host's cache of a microVM's disk still has the right bytes.
    links = f"/run/aenv/{leaks.tag(cluster)}/cells/*/disk.link"
    cluster.host.sh(f"for link in {links}; do [ ! -b $link ] || blockdev --flushbufs $link; done")

    output = []
    with pytest.raises(SandboxException):
        sandbox.commands.run(READ, on_stdout=output.append, on_stderr=output.append)
    assert blamed(cluster, sandbox)
    assert not output


@pytest.mark.core
def test_the_only_copy_of_a_layer_is_not_stored_damaged(cluster, sandbox):
    word = write_mark(sandbox)
    (child,) = fork(sandbox, 1)
    damage(cluster, word)

    with pytest.raises(SandboxException, match="do not match their checksums"):
        sandbox.create_snapshot()
    assert blamed(cluster, sandbox)

    child.pause()
    until(lambda: blamed(cluster, child), "the paused child is given up")


def test_the_only_copy_of_a_state_is_not_restored_damaged(own_cluster):
    cluster = own_cluster(AENV_NODE_KEEP_FROZEN_SECONDS="0")
    sandbox = create()
    before = states(cluster)
    with faults.hung(cluster.services()["store"]["pid"]):
        sandbox.pause()
        damage_states(cluster, before)

        with pytest.raises(SandboxException):
            resume(sandbox)
        assert blamed(cluster, sandbox)
