"""The real scheduler's cost per call at two sizes of cluster: `python -m tests.scheduler.scale`.

The nodes are simulated: they are rows in the directory, and one fake nodelet answers for all of them.
"""

import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from aenv_core import logs
from aenv_core.ids import new_id
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import NodeInfo, NodeReport
from aenv_core.v1.sandbox_pb2 import Resources, Sandbox, SandboxSpec
from aenv_scheduler.entry import PAUSED, RUNNING, Entry
from aenv_scheduler.registry import Registry
from tests.framework.isolation import isolate
from tests.scheduler.plane import Plane


async def populate(scheduler, nodelet, node_count, sandbox_count):
    """Returns the first sandbox, which alone has the metadata `rare`."""
    nodelet.reporting, nodelet.room = False, 1 << 30
    registry, infos = Registry(scheduler.deps, None, None), []
    for number in range(node_count):
        infos.append(info := NodeInfo.FromString(nodelet.info.SerializeToString()))
        info.id = f"node-{number + 1}"
        await registry._take(NodeReport(node=info))
    spec = SandboxSpec(
        template="base", resources=Resources(cpu_count=1, memory_mib=512), retention_seconds=86400
    )
    spec.metadata["run"] = "common"
    first = Sandbox(id=new_id())

    def add(transaction, numbers):
        for number in numbers:
            sandbox = Sandbox(
                id=new_id() if number else first.id, spec=spec, node_id=infos[number % node_count].id
            )
            if not number:
                sandbox.spec.metadata["rare"] = "yes"
            sandbox.status.state, sandbox.status.epoch = RUNNING, 1
            sandbox.status.started_at.GetCurrentTime()
            transaction.add(Entry(sandbox, unborn=False, pending=False, holder=sandbox.node_id, seen=(1, 1)))

    for start in range(0, sandbox_count, 1000):
        numbers = range(start, min(start + 1000, sandbox_count))
        await scheduler.deps.directory.write(lambda transaction, numbers=numbers: add(transaction, numbers))
    for node in scheduler.deps.fleet.nodes.values():
        scheduler.deps.fleet.hear(node)
    return first


def lookups(scheduler, first):
    def listing(**options):
        return lambda: scheduler.api.ListSandboxes(pb.ListSandboxesRequest(**options))

    return {
        "get": lambda: scheduler.get(first),
        "list 100": listing(),
        "list 100, a later page": listing(page_token=f"{time.time_ns() // 1000}-a", template="base"),
        "list by rare metadata": listing(metadata={"run": "common", "rare": "yes"}),
        "list by a rare state": listing(metadata={"run": "common"}, states=[PAUSED]),
    }


async def measure(node_count, sandbox_count):
    with tempfile.TemporaryDirectory() as home:
        plane = Plane(Path(home), "")
        async with plane.stack:
            await plane.open()
            scheduler = await plane.scheduler(node_timeout_seconds=3600)
            first = await populate(scheduler, await plane.node(), node_count, sandbox_count)
            made = []

            async def create():
                made.append(await scheduler.create())

            async def each(step):
                await step(made[0])
                made.append(made.pop(0))

            calls = lookups(scheduler, first) | {"create": create}
            calls |= {
                step.__name__: lambda step=step: each(step) for step in (scheduler.pause, scheduler.resume)
            }
            print(f"{node_count} simulated nodes, {sandbox_count} sandboxes: median ms, elapsed and CPU")
            for name, call in calls.items():
                samples = []
                for _ in range(200):
                    for node in scheduler.deps.fleet.nodes.values():
                        node.silence = 0
                    began = time.perf_counter(), time.process_time()
                    await call()
                    samples.append((time.perf_counter() - began[0], time.process_time() - began[1]))
                elapsed, cpu = (statistics.median(column) * 1000 for column in zip(*samples, strict=True))
                print(f"  {name:24} {elapsed:6.2f} {cpu:6.2f}", flush=True)


if __name__ == "__main__":
    isolate()
    logs.configure("scale", "warning")
    for size in ((100, 10_000), (1000, 100_000)):
        uvloop.run(measure(*size))
