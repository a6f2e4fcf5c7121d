"""A request that names no sandbox finds its own, and forged ones cost a bounded amount of work."""

import asyncio
import time
from urllib.parse import urlencode

import pytest
from e2b.sandbox.signature import get_signature

from aenv_core.errors import NoCapacity, NotFound, Unavailable
from aenv_core.ids import new_id, new_token
from aenv_core.v1 import sandbox_pb2, scheduler_pb2
from aenv_gateway.proxy import search
from aenv_gateway.proxy.access import Signature
from aenv_gateway.proxy.directory import RECENT_ROUTES, Directory
from aenv_gateway.proxy.search import BATCH_SIZE, MAX_SEARCHES, RateLimiter, Search
from tests.framework.waiting import eventually

PAGES = 20


class FakeCluster:
    """A scheduler's stub with thousands of sandboxes, behind a gateway that has just started."""

    def __init__(self):
        self.sandboxes = {}
        self.pages = self.signatures = 0
        self.down = False
        self.old = [self.add(age=3600) for _ in range(PAGES * BATCH_SIZE)]
        self.directory = Directory(self, 1)
        self.search = Search(self.directory, self, 1)

    def add(self, age=0):
        sandbox = sandbox_pb2.Sandbox(id=new_id(), access_token=new_token())
        sandbox.status.started_at.seconds = int(time.time()) - age
        self.sandboxes[sandbox.id] = sandbox
        return sandbox

    async def ListSandboxes(self, request, timeout):
        if self.down:
            raise Unavailable("the scheduler is down")
        self.pages += 1
        listed = sorted(self.sandboxes.values(), key=lambda sandbox: sandbox.status.started_at.seconds)
        start = int(request.page_token or 0)
        stop = start + request.page_size
        page = scheduler_pb2.ListSandboxesResponse(
            sandboxes=(listed if request.oldest_first else listed[::-1])[start:stop],
            next_page_token=str(stop) if stop < len(listed) else "",
        )
        await asyncio.sleep(0)
        return page

    async def GetSandbox(self, request, timeout):
        if request.sandbox_id not in self.sandboxes:
            raise NotFound
        return self.sandboxes[request.sandbox_id]

    async def open_url(self, token="forged"):
        """The id of the sandbox that a URL reaches, which the SDK has signed with `token`."""
        query = urlencode({"path": "a", "signature": get_signature("a", "read", None, token)["signature"]})
        signature = Signature.parse("GET", query.encode())

        def counted(candidate):
            self.signatures += 1
            return signature.signed_with(candidate)

        route = await self.search.by_signature(counted)
        return route and route.sandbox_id


class FakeTurns:
    """Stands in for the rate limiters' clock: gives every turn at once, or as many as are `left`."""

    left = float("inf")

    async def wait(self):
        await asyncio.sleep(0)
        await eventually(self._take, "there is a turn")

    def _take(self):
        if taken := self.left > 0:
            self.left -= 1
        return taken


@pytest.fixture
def turns(monkeypatch):
    turns = FakeTurns()
    monkeypatch.setattr(search, "RateLimiter", lambda per_second: turns)
    return turns


@pytest.fixture
async def cluster(turns):
    """The gateway has listed it once."""
    cluster = FakeCluster()
    assert await cluster.open_url() is None
    cluster.pages = cluster.signatures = 0
    return cluster


async def test_a_new_gateway_lists_the_cluster_once_for_all_requests(turns):
    cluster = FakeCluster()
    wanted = cluster.old[::4000]
    found = await asyncio.gather(*(cluster.open_url(sandbox.access_token) for sandbox in wanted))
    assert found == [sandbox.id for sandbox in wanted]
    assert await cluster.open_url() is None
    assert cluster.pages <= PAGES + 2


async def test_forged_requests_share_one_page_of_the_listing(cluster):
    forged = [cluster.open_url() for _ in range(5)] + [cluster.search.by_token(b"x") for _ in range(50)]
    assert await asyncio.gather(*forged) == [None] * 55
    assert cluster.pages == 1


async def test_a_flood_does_only_the_work_that_it_has_turns_for_and_a_recent_sandbox_passes(cluster, turns):
    for sandbox in cluster.old:
        cluster.directory.remember(sandbox)
    turns.left = 10
    flood = [asyncio.create_task(cluster.open_url()) for _ in range(500)]
    await eventually(lambda: turns.left == 0, "the flood has used its turns")

    refusals = [type(request.exception()) for request in flood if request.done()]
    assert refusals == [NoCapacity] * (500 - MAX_SEARCHES)
    assert (cluster.signatures, cluster.pages) == (500 * RECENT_ROUTES + 10 * BATCH_SIZE, 0)
    assert await cluster.open_url(cluster.old[-1].access_token) == cluster.old[-1].id
    for request in flood:
        request.cancel()


async def test_turns_keep_their_interval_and_idle_time_earns_none(monkeypatch):
    now, sleeps = 100, []

    async def sleep(seconds):
        sleeps.append(seconds)

    limiter = RateLimiter(2)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now)
        patch.setattr(asyncio, "sleep", sleep)
        for now in (100, 100, 100, 200, 200):  # noqa: B007
            await limiter.wait()
    assert sleeps == [0, 0.5, 1, 0, 0.5]


async def test_sandboxes_just_made_through_another_gateway_are_found_in_the_newest_pages(cluster):
    first, second, *_ = [cluster.add() for _ in range(BATCH_SIZE + 500)]
    assert await cluster.open_url(first.access_token) == first.id
    assert cluster.pages == 2
    assert (await cluster.search.by_token(second.access_token.encode())).sandbox_id == second.id


async def test_a_sandbox_made_during_a_listing_is_found_by_the_next(cluster):
    forged = asyncio.create_task(cluster.search.by_token(b"x"))
    while not cluster.pages:
        await asyncio.sleep(0)
    sandbox = cluster.add()
    assert await cluster.open_url(sandbox.access_token) == sandbox.id
    assert await forged is None


async def test_relisting_drops_ended_sandboxes_and_finds_one_that_a_slow_clock_hid(cluster, monkeypatch):
    hidden, ended = cluster.add(age=7200), cluster.old[0]
    cluster.sandboxes = {sandbox.id: sandbox for sandbox in [hidden, *cluster.old[-BATCH_SIZE:]]}
    assert await cluster.open_url(ended.access_token) is None
    with monkeypatch.context() as patch:
        patch.setattr(search, "RELIST_SECONDS", 0)
        assert await cluster.open_url(hidden.access_token) == hidden.id
    cluster.signatures = 0
    assert await cluster.open_url() is None
    assert cluster.signatures < 2 * BATCH_SIZE


async def test_without_the_scheduler_a_known_sandbox_is_found_and_a_doubt_is_no_refusal(turns):
    cluster = FakeCluster()
    for sandbox in cluster.old[:BATCH_SIZE]:
        cluster.directory.remember(sandbox)
    cluster.down = True
    assert await cluster.open_url(cluster.old[0].access_token) == cluster.old[0].id
    unknown = cluster.old[5000]
    with pytest.raises(Unavailable):
        await cluster.open_url(unknown.access_token)
    cluster.down = False
    assert await cluster.open_url(unknown.access_token) == unknown.id


async def test_an_open_sandbox_matches_no_signature(cluster):
    sandbox = cluster.add()
    sandbox.spec.open_envd = True
    cluster.directory.remember(sandbox)
    assert await cluster.open_url(sandbox.access_token) is None
