"""Nodes that fetch from one another. iroh runs only here, in a network namespace with no route out."""

import asyncio
import importlib.metadata
import sys
from pathlib import Path

import iroh
import pytest
from iroh import iroh_ffi

from aenv_core.settings_types import Address
from aenv_nodelet.layers.block_file import BlockFile
from aenv_nodelet.layers.loader import peers
from aenv_nodelet.layers.remote import Remote, RemoteSource
from tests.cache.nodes import MIB, TOKEN, content, flip, join
from tests.framework import faults
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import eventually, until


async def new_blob(site, size, seed=0):
    blob = (await site.template(content(size, seed))).disk.layers[0].blob
    return Remote(blob.digest, blob.size)


async def fetch(site, node, blob):
    """Reads the blob through the node's cache, checks it, and returns how much came from whom."""
    before, source = node.loader.figures["fetched"], RemoteSource(node.cache.layers, blob, 0)

    def read():
        return b"".join(source.pread(at, min(MIB, blob.size - at)) for at in range(0, blob.size, MIB))

    def came():
        now = node.loader.figures["fetched"]
        return {who: now[who] - before.get(who, 0) for who in now if now[who] > before.get(who, 0)}

    assert await asyncio.to_thread(read) == site.blob_file(blob).read_bytes()
    await eventually(lambda: sum(came().values()) >= blob.size, "the loader has reported")
    return came()


async def test_four_nodes_in_turn_take_a_layer_from_the_store_once(site):
    nodes, _ = await join(site, 4)
    blob = await new_blob(site, 16 * MIB)

    came = [await fetch(site, node, blob) for node in nodes]

    assert came == [{"store": blob.size}] + [{"peer": blob.size}] * 3


def test_the_nodes_of_a_cluster_find_one_another_and_spare_the_store(own_cluster):
    cluster = own_cluster(nodes=3, AENV_NODE_PEERS="true", AENV_NODE_MAX_SANDBOXES="1")
    source, store = create(), Path(f"/proc/{cluster.services()['store']['pid']}/io")
    checksum = sh(source, "head -c 32M /dev/urandom | tee data | cksum")
    snapshot = source.create_snapshot().snapshot_id
    for name in ("node-1", "node-2", "node-3"):
        until(lambda name=name: cluster.log(name).count("a peer is connected") >= 2, f"{name} has its peers")

    def bytes_read_by_the_store_for_another_node():
        before = int(store.read_text().split()[1])
        assert sh(create(snapshot), "cksum <data") == checksum
        return int(store.read_text().split()[1]) - before

    assert bytes_read_by_the_store_for_another_node() > 32 * MIB
    assert bytes_read_by_the_store_for_another_node() < 8 * MIB


async def test_a_peer_does_not_serve_a_block_that_its_disk_has_damaged(site):
    (holder, asker), _ = await join(site, 2)
    blob = await new_blob(site, 2 * MIB)
    await fetch(site, holder, blob)
    flip(*holder.block_files(), MIB)

    assert (await fetch(site, asker, blob))["store"] > 0
    # It would have been dropped for sending wrong bytes.
    assert asker.loader.figures["peers"] == 1


@pytest.mark.parametrize("fault", ["wrong", "slow", "gone"])
async def test_the_store_steps_in_for_a_bad_peer(site, fault):
    (holder, asker), _ = await join(site, 2)
    blob = await new_blob(site, 2 * MIB)
    await fetch(site, holder, blob)
    if fault == "wrong":
        # With a checksum to match, so that the holder does not notice.
        block = bytearray(site.blob_file(blob).read_bytes()[:MIB])
        block[5] ^= 1
        BlockFile(*holder.block_files()).write(0, bytes(block))
    elif fault == "slow":
        site.stack.enter_context(faults.hung(*holder.loaders()))
    else:
        await holder.detach()

    assert (await fetch(site, asker, blob))["store"] >= MIB
    await eventually(lambda: asker.loader.figures["peers"] == 0, "the peer is dropped")


async def test_only_members_are_served(site):
    [node], addresses = await join(site, 1)
    blob = await new_blob(site, MIB)
    await fetch(site, node, blob)
    target = peers.Peers("", TOKEN, None, 1)._public(node.folder.name)

    async def ask(token):
        caller = peers.Peers("node-9", token, None, 10)
        endpoint = await caller.bind(Address("127.0.0.1", 0))
        try:
            assert endpoint.addr().relay_url() is None
            address = iroh.EndpointAddr(target, None, [str(addresses[node.folder.name])])
            peer = peers.Peer("", await endpoint.connect(address, peers.ALPN))
            return await caller.read(peer, blob, 0, MIB)
        finally:
            await endpoint.close()

    assert await ask("the-token-of-another-cluster") == b""
    assert await ask(TOKEN) == site.blob_file(blob).read_bytes()[:MIB]


def test_the_binding_takes_a_buffer_in_a_few_steps_and_not_byte_by_byte():
    assert f"iroh=={importlib.metadata.version('iroh')}" in " ".join(importlib.metadata.requires("aenv"))
    data, steps = content(MIB), []

    def trace(*_):
        steps.append(None)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        buffer = iroh_ffi._UniffiFfiConverterBytes.lower(data)
    finally:
        sys.settrace(earlier)

    assert len(steps) < 1000
    assert iroh_ffi._UniffiFfiConverterBytes.lift(buffer) == data
