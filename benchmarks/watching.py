"""What watching rollouts costs: the record of commands, changed files, and the dashboard at scale."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect

from aenv import Sandbox
from aenv_core import logs
from benchmarks import table
from benchmarks.table import cpu_seconds, median_of, milliseconds
from tests.framework.browser import chromium, sign_in
from tests.framework.fixtures import running_cluster
from tests.framework.isolation import isolate
from tests.gateway.process import gateway_process
from tests.scheduler.plane import TOKEN, Plane
from tests.scheduler.scale import populate

API_KEY = "benchmark-key"
BLOCKS, IN_A_BLOCK = 30, 100
SANDBOXES, NODES = 50_000, 500
FILES = "for n in $(seq 2000); do mkdir -p many/$n; for f in {1..50}; do echo >many/$n/$f; done; done"


def commands():
    """Two clusters take turns, so that the machine's drift hits both. The turns include the node's upload."""
    with running_cluster() as on, running_cluster(AENV_SCHEDULER_RECORD_COMMANDS="false") as off:
        sandboxes = [Sandbox.create(timeout=3600, **it.options) for it in (on, off)]
        pids = [[service["pid"] for service in it.services().values()] for it in (on, off)]
        for command in ("true", "seq 2000"):
            before, samples = [sum(map(cpu_seconds, it)) for it in pids], [[], []]
            for _ in range(BLOCKS):
                for sandbox, taken in zip(sandboxes, samples, strict=True):
                    taken += [milliseconds(sandbox.commands.run, command) for _ in range(IN_A_BLOCK)]
            with_it, without = map(statistics.median, samples)
            table.at_most(f"`{command}`, recorded", with_it, "unrecorded", without, 1.05)
            used = [
                (sum(map(cpu_seconds, it)) - was) * 1000 / len(samples[0])
                for it, was in zip(pids, before, strict=True)
            ]
            print(f"| The services' CPU for it | {used[0]:.2f} ms | unrecorded: {used[1]:.2f} ms | | | |")


def changes():
    with running_cluster() as cluster:
        sandbox = Sandbox.create(timeout=3600, memory_mb=2048, **cluster.options)
        for name in ("`base`", "100,000 more files"):
            (child,) = sandbox.fork(3600)
            child.commands.run("echo changed >note")
            whole, folder = (
                median_of(3, lambda at=at, it=child: milliseconds(it.changes, at)) for at in ("/", "/etc")
            )
            print(f"Changes of {name}: {whole:,.0f} ms; under /etc: {folder:,.0f} ms", flush=True)
            sandbox.commands.run(FILES, timeout=300)


def dashboard(url):
    with chromium() as browser:
        sign_in(page := browser.new_page(), url, API_KEY, "/snapshots")
        for view, shown in (
            ("/", f"{SANDBOXES:,}"),
            ("/sandboxes", "Next page"),
            ("/sandboxes?labels=run%3Dcommon+rare%3Dyes", "rare=yes"),
            ("/nodes", "Next page"),
        ):

            def load(view=view, shown=shown):
                page.evaluate("location.hash = '/none'")
                expect(page.get_by_text("No such page")).to_be_visible()
                began = time.perf_counter()
                page.evaluate("view => location.hash = view", view)
                page.wait_for_function("text => document.body.textContent.includes(text)", arg=shown)
                return (time.perf_counter() - began) * 1000

            print(
                f"The view {view} with {SANDBOXES:,} sandboxes: {median_of(5, load, rest=1):,.0f} ms",
                flush=True,
            )


async def at_scale():
    with tempfile.TemporaryDirectory() as home:
        plane = Plane(Path(home), "")
        async with plane.stack:
            await plane.open()
            scheduler, nodelet = await plane.scheduler(node_timeout_seconds=3600), await plane.node()
            await populate(scheduler, nodelet, NODES, SANDBOXES)
            # Or its simulated nodes would soon count as silent, and not be asked.
            scheduler.deps.fleet.is_silent = lambda node: False
            variables = {
                "AENV_API_KEY": API_KEY,
                "AENV_CLUSTER_TOKEN": TOKEN,
                "AENV_SCHEDULER_ADDRESS": scheduler.address,
            }
            with gateway_process(Path(home), variables) as gateway:
                await asyncio.to_thread(dashboard, gateway.url)


if __name__ == "__main__":
    isolate()
    logs.configure("watching", "warning")
    table.head()
    commands()
    changes()
    asyncio.run(at_scale())
