"""Images on a cluster of two nodes: tags that move, registries that fail, and nodes that race or die."""

import asyncio
import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import SandboxException

from tests.framework import layers
from tests.framework.layers import file, layer
from tests.framework.registry import digest, fast_gzip
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import eventually, until
from tests.images.trees import converter


@pytest.fixture
def cluster(tuned, monkeypatch):
    for name, value in tuned.environment.items():
        monkeypatch.setenv(name, value)
    yield tuned
    tuned.kill_all()


def push(registry, name, text):
    """Returns the image's own layer, compressed."""
    own = layer(file("text", text))
    registry.push(name, [layers.busybox(), own])
    return fast_gzip(own)


@contextlib.contextmanager
def holding(front, blob):
    """Keeps back the blob during the block, and gives the list of requests for it."""
    asked, released = [], threading.Event()

    def hold(request):
        if digest(blob) in request.path:
            asked.append(request)
            released.wait()

    front.intercept = hold
    try:
        yield asked
    finally:
        released.set()


def test_a_tag_is_followed_and_outlives_its_registry(cluster, registry, front):
    def start(name="moving:1"):
        return create(metadata={"task/image": f"{front.address}/{name}"})

    push(registry, "moving:1", "old")
    first = start()
    push(registry, "moving:1", "new")
    second = start()
    front.intercept = lambda request: request.answer(429, headers={"Retry-After": "9999"})
    third = start()

    assert [sh(sandbox, "cat /text") for sandbox in (first, second, third)] == ["old", "new", "new"]
    with pytest.raises(SandboxException, match=r"cannot pull .*/unseen:1: .*limits the rate"):
        start("unseen:1")


async def test_an_image_costs_the_cluster_one_pull_however_often_it_is_used(
    cluster, registry, front, tmp_path
):
    push(registry, "counted:1", "counted")
    tag = f"{front.address}/counted:1"

    async with (
        converter(cluster.found, cluster.token, tmp_path, "node-1") as one,
        converter(cluster.found, cluster.token, tmp_path, "node-2") as two,
    ):
        results = [*await asyncio.gather(*(one.convert(tag) for _ in range(4))), await two.convert(tag)]
    assert results == [results[0]] * 5
    assert sh(create(tag), "cat /text") == "counted"
    (pull,) = front.pulls

    front.seen.clear()
    for _ in range(2):
        assert sh(create(f"{tag}@{pull.rpartition('/')[2]}"), "cat /text") == "counted"
    assert front.seen == []


def test_a_create_that_gives_up_leaves_its_pull_to_the_next(cluster, registry, front):
    blob, image = push(registry, "slow:1", "slow"), f"{front.address}/slow:1"

    with holding(front, blob) as asked:
        with pytest.raises(httpx.TimeoutException):
            cluster.api.post("/sandboxes", json={"templateID": image}, timeout=0.5)
        until(lambda: asked, "the layer is asked for")

    assert sh(create(image), "cat /text") == "slow"
    assert len(asked) == 1
    until(lambda: len(cluster.api.get("/v2/sandboxes").json()) == 1, "only the second sandbox is left")


async def test_nodes_that_race_for_a_base_end_up_sharing_one(cluster, registry, front, tmp_path):
    base = layer(file("base", os.urandom(1 << 20)))
    for name in "ab":
        registry.push(f"race/{name}:1", [base, layer(file(name))])

    async with (
        converter(cluster.found, cluster.token, tmp_path, "node-1") as one,
        converter(cluster.found, cluster.token, tmp_path, "node-2") as two,
    ):
        with holding(front, fast_gzip(base)) as asked:
            both = asyncio.gather(
                *(n.convert(f"{front.address}/race/{x}:1") for n, x in ((one, "a"), (two, "b")))
            )
            await eventually(lambda: len(asked) == 2, "both nodes pull the base")
        a, b = await both

        assert a.disk.layers[:2] == b.disk.layers[:2]
        assert (set(await one.tree(a)), set(await one.tree(b))) == ({"base", "a"}, {"base", "b"})


def test_a_pull_whose_node_dies_is_finished_by_another(cluster, registry, front):
    blob = push(registry, "orphan:1", "orphan")

    def pulls(name):
        """Whether the node has the layer's draft open."""
        folder = f"/proc/{cluster.found[name]['pid']}/fd"
        return any("/drafts/" in os.path.realpath(f"{folder}/{fd}") for fd in os.listdir(folder))

    with ThreadPoolExecutor(1) as pool:
        with holding(front, blob) as asked:
            creating = pool.submit(create, f"{front.address}/orphan:1")
            until(lambda: asked, "the layer is asked for")
            (name,) = until(lambda: list(filter(pulls, ("node-1", "node-2"))), "a node pulls")
            os.kill(cluster.found[name]["pid"], signal.SIGKILL)
            until(lambda: len(asked) == 2, "the other node asks for the layer")

        assert sh(creating.result(), "cat /text") == "orphan"
