"""Work that must not grow with a node's load. These tests count work, and use fakes for guests."""

import asyncio
import contextlib
import sys
import time
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from aenv_core.config import Settings
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_core.v1.nodelet_pb2 import NodeInfo, NodeReportReply
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.store_pb2 import Layer, LayerStack, MachineState, Manifest
from aenv_nodelet.api.reports import report_forever
from aenv_nodelet.devices.memory import IDLE_FILES, MemoryFiles, memory_name
from aenv_nodelet.guests import cells
from aenv_nodelet.layers import cache as cache_module
from aenv_nodelet.layers.cache import Cache, new_part_id
from aenv_nodelet.linux import mounts
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.pressure.loop import ControlLoop
from aenv_nodelet.runtimes.container.meminfo import UNUSED
from aenv_nodelet.sandboxes.deps import SandboxDeps
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.networks import Networks
from aenv_nodelet.sandboxes.records import Records
from aenv_nodelet.warm.pool import WarmPool
from tests.framework.waiting import eventually


@contextlib.contextmanager
def counting_lines():
    """Counts the nodelet's lines that run in this thread."""
    counted = [0]

    def trace(frame, event, _):
        counted[0] += event == "line"
        return trace if "aenv_nodelet" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        yield counted
    finally:
        sys.settrace(None)


def fake_guest():
    guest = Mock(last_traffic=time.monotonic(), used=asyncio.Event())
    guest.machine.wait = asyncio.Event().wait
    guest.cell.network.set_policy = guest.cell.network.join = AsyncMock()
    return guest


@contextlib.asynccontextmanager
async def fake_node(folder, running, stored, **node):
    """A node's real books, records and cache, with fake guests. Yields them, and its control loop."""
    folder.mkdir()
    settings = Settings(node={"hibernate_below_percent": 0.001, **node})
    records, guests = Records(folder / "sandboxes"), {}
    for number in range(running + stored):
        record = SandboxRecord(sandbox=pb.Sandbox(id=f"s{number}"))
        status = record.sandbox.status
        status.sandbox_id, status.stopped_at.seconds, status.deadline.seconds = f"s{number}", number, 1 << 33
        if number < running:
            status.state, record.cell_id = pb.SANDBOX_STATE_RUNNING, f"c{number}"
            guests[record.cell_id] = fake_guest()
        else:
            status.state, status.durable_manifest = pb.SANDBOX_STATE_PAUSED, "sha256:0"
            record.paused.disk.layers.add(id=new_part_id())
        records.save(record)
    admission = Admission(settings, Mock(ceilings=lambda below: [], memory_use=lambda: UNUSED), folder)
    fake_guests = Mock(recover=AsyncMock(return_value=guests), largest_microvm_mib=0, loaded_mib=0)
    fake_guests.throttling.throttled = {}
    fakes = fake_guests, Mock(), Mock()
    sandboxes = Sandboxes(
        SandboxDeps(
            *fakes,
            Cache(folder / "cache", 0),
            Mock(),
            records,
            Mock(),
            Mock(),
            Mock(),
            Networks(Mock(find=lambda _: None), folder / "peers", Mock(), 1),
            admission,
            folder / "requests",
            1,
            300,
        )
    )
    await sandboxes.recover(files_are_whole=True)
    try:
        yield sandboxes, admission, ControlLoop(sandboxes, admission, Mock(), settings)
    finally:
        await sandboxes.detach()


@pytest.mark.parametrize("idle_seconds", [0, 3600])
async def test_a_tick_and_a_report_cost_a_full_node_what_they_cost_an_empty_one(tmp_path, idle_seconds):
    async def lines_run(count):
        node = fake_node(tmp_path / str(count), count, 5 * count, hibernate_after_seconds=idle_seconds)
        async with node as (sandboxes, admission, loop):
            reports, may_reply = asyncio.Queue(), asyncio.Semaphore(1)

            async def fake_report(report, timeout):
                reports.put_nowait(report)
                await may_reply.acquire()
                return NodeReportReply()

            reporter = report_forever(Mock(Report=fake_report), sandboxes, admission, NodeInfo())
            sandboxes.deps.watchers.spawn(reporter)
            assert len((await reports.get()).statuses) == 6 * count
            await reports.get()
            loop.tick()

            with counting_lines() as lines:
                loop.tick()
                may_reply.release()
                assert not (await reports.get()).statuses
            return lines[0]

    assert await lines_run(100) == await lines_run(1) > 0


async def test_only_stored_sandboxes_that_the_scheduler_knows_of_are_forgotten_and_the_oldest_first(tmp_path):
    async with fake_node(tmp_path / "node", 2, 10, paused_cache_size=3) as (sandboxes, _, loop):
        loop.tick()
        await sandboxes.deps.operations.drain()
        assert len(sandboxes.by_id) == 12

        for sandbox in list(sandboxes.by_id.values())[:-1]:
            sandboxes.acknowledge(sandbox.status)
        loop.tick()
        await sandboxes.deps.operations.drain()

        kept = {"s0", "s1", "s8", "s9", "s10", "s11"}
        assert (
            sandboxes.by_id.keys() == {path.name for path in sandboxes.deps.records.folder.iterdir()} == kept
        )
        assert (sandboxes.unreported, sandboxes.counts.total()) == (set(), 6)
        assert len(sandboxes.deps.cache.preferred) == 4


async def test_a_sweep_visits_only_the_parts_whose_leases_have_changed(tmp_path, monkeypatch):
    async def work_with(count):
        cache = Cache(tmp_path / str(count), 1 << 30)

        def new_lease():
            (lease := cache.lease()).add(cache.layer(new_part_id())).write_bytes(b"x")
            return lease

        for _ in range(count):
            new_lease()
            new_lease().spare()
        await cache.sweep()
        new_lease().spare()
        new_lease().release()

        measure = Mock(wraps=cache_module.size_of)
        with monkeypatch.context() as patch, counting_lines() as lines:
            patch.setattr(cache_module, "size_of", measure)
            patch.setattr(Path, "iterdir", None)
            await cache.sweep()
        assert len(list(cache.layers.iterdir())) == 2 * count + 1
        return measure.call_count, lines[0]

    measured, lines = await work_with(1)
    assert (measured, await work_with(200)) == (1, (1, lines))


async def test_removing_a_cell_reads_no_mount_table_and_deletes_through_no_mount(tmp_path, monkeypatch):
    (shown := tmp_path / "shown").mkdir()
    (shown / "precious").touch()
    (point := tmp_path / "cell/jail/point").mkdir(parents=True)
    (tmp_path / "cell/link").symlink_to(shown)
    mounts.bind(shown, point)
    mounts.bind(shown, point)
    monkeypatch.setattr(mounts, "_table", None)

    cells._remove_folder(tmp_path / "cell")

    assert (list(tmp_path.iterdir()), list(shown.iterdir())) == ([shown], [shown / "precious"])


def new_stack():
    return LayerStack(size=4096, layers=[Layer(id=new_part_id())])


async def test_a_memory_file_that_is_slow_to_open_holds_up_only_its_own_clones(tmp_path):
    slow, quick, loaded = new_stack(), new_stack(), asyncio.Event()

    async def fake_open(name, layer_ids, size):
        if name == memory_name(slow):
            await loaded.wait()
        return Path(name)

    blocks = Mock(open_memory=AsyncMock(wraps=fake_open), close=AsyncMock())
    files = MemoryFiles(blocks, Cache(tmp_path, 0))
    clones = asyncio.gather(*(files.open(slow, f"clone-{n}", reusable=False) for n in range(3)))
    await eventually(lambda: blocks.open_memory.called, "the slow one is being opened")

    assert await files.open(quick, "other", reusable=False) == Path(memory_name(quick))
    await files.release("other")

    loaded.set()
    assert await clones == [Path(memory_name(slow))] * 3
    assert (blocks.open_memory.call_count, blocks.close.call_count) == (2, 1)


async def test_unused_memory_files_of_templates_stay_open_up_to_a_limit(tmp_path):
    blocks, cache = Mock(open_memory=AsyncMock(), close=AsyncMock()), Cache(tmp_path, 0)
    files, stacks = MemoryFiles(blocks, cache), [new_stack() for _ in range(IDLE_FILES + 1)]
    for stack in [*stacks[:-1], stacks[0], stacks[-1]]:
        await files.open(stack, "cell", reusable=True)
        await files.release("cell")

    blocks.close.assert_called_once_with(memory_name(stacks[1]))
    assert (blocks.open_memory.call_count, len(cache.required)) == (IDLE_FILES + 1, IDLE_FILES)


@pytest.mark.parametrize(("cores", "at_once"), [(2, 1), (16, 8), (128, 40)])
async def test_the_pools_refill_in_step_with_the_cores(monkeypatch, cores, at_once):
    monkeypatch.setattr(cells, "cores", lambda: cores)

    async def most_at_once(make):
        """`make` is given a fake's slow step, and returns the pool to fill with 40."""
        running, most, go = 0, 0, asyncio.Event()

        async def slow_step(*_):
            nonlocal running, most
            running += 1
            most = max(most, running)
            await go.wait()
            await asyncio.sleep(0)
            running -= 1
            return Mock()

        filled = make(slow_step)
        filling = asyncio.create_task(filled.fill_forever())
        await eventually(lambda: running >= at_once, "the refills have begun")
        go.set()
        await eventually(lambda: len(filled) == 40, "it is full")
        filling.cancel()
        return most

    def warm_pool(restore):
        made = WarmPool(Mock(pool=cells.CellPool(Mock(), Mock(), 0, 0), restore_ahead=restore), 40)
        made.has_room = True
        for _ in range(100):
            made.expect(Manifest(machine=MachineState(id="warm")))
        return made

    assert await most_at_once(warm_pool) == at_once
    assert await most_at_once(lambda step: cells.CellPool(AsyncMock(), Mock(prepare=step), 40, 40)) == at_once
