"""The rounds of the benchmark: a sandbox's life, alone and in a crowd, with each step timed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

from aenv_cli.bench.client import Client, Sandbox
from aenv_cli.bench.report import CROWD, RESTORED, STALL, THAWED, Samples
from aenv_core.errors import AenvError, first_error

# Lets the node finish what the last step left in the background, so that each step is timed alone.
SETTLE_SECONDS = 0.25
# For which the model thinks, in a turn.
THOUGHT_SECONDS = 2
LIFE = {"autoPause": False, "timeout": 3600}
# While these run, the guest does not.
STALLING_STAGES = ("freeze", "seal", "thaw")


class Benchmark:
    def __init__(self, client: Client, template: str) -> None:
        self._client = client
        self._template = template
        self.runtime = ""
        self.alone, self.crowded = Samples(), Samples()

    async def round(self) -> None:
        async with self._round(self.alone) as life:
            sandbox = await life.create_and_command(self._template)
            await asyncio.sleep(SETTLE_SECONDS)
            await life.command("later command", sandbox)
            self.runtime = (await self._client.call("GET", sandbox.path))["runtime"]
            await asyncio.sleep(SETTLE_SECONDS)
            await life.turn(sandbox)
            for step in (life.store, life.resume, life.checkpoint):
                await asyncio.sleep(SETTLE_SECONDS)
                await step(sandbox)
            await asyncio.sleep(SETTLE_SECONDS)
            snapshot = await life.snapshot(sandbox)
            await asyncio.sleep(SETTLE_SECONDS)
            life.own(await life.post("create from a snapshot", "/v2/sandboxes", templateID=snapshot, **LIFE))
            await life.roll_back(sandbox, snapshot)
            await asyncio.sleep(SETTLE_SECONDS)
            await life.fork(sandbox)

    async def crowded_round(self) -> None:
        async with self._round(self.crowded) as life:
            async with asyncio.TaskGroup() as group:
                starts = [group.create_task(life.create_and_command(self._template)) for _ in range(CROWD)]
            for step in (life.turn, life.store, life.resume, life.snapshot):
                await asyncio.sleep(4 * SETTLE_SECONDS)
                async with asyncio.TaskGroup() as group:
                    for start in starts:
                        group.create_task(step(start.result()))

    async def starts_per_second(self, seconds: float) -> float:
        """A crowd of clients each creates a sandbox and kills it, over and over."""
        began, starts = time.perf_counter(), 0

        async def churn() -> None:
            nonlocal starts
            while time.perf_counter() < began + seconds:
                reply = await self._client.timed("/v2/sandboxes", {"templateID": self._template, **LIFE})
                await self._client.call("DELETE", Sandbox.of(reply.body).path)
                starts += 1

        # Each runs to its end, so that an error leaves no sandbox behind.
        for outcome in await asyncio.gather(*(churn() for _ in range(CROWD)), return_exceptions=True):
            if outcome:
                raise outcome
        return round(starts / (time.perf_counter() - began), 1)

    @contextlib.asynccontextmanager
    async def _round(self, samples: Samples) -> AsyncIterator["_Life"]:
        with first_error():
            async with contextlib.AsyncExitStack() as stack:
                yield _Life(self._client, samples, stack)
        await asyncio.sleep(8 * SETTLE_SECONDS)


class _Life:
    """The steps of one round. Their sandboxes and snapshots are deleted with `stack`."""

    def __init__(self, client: Client, samples: Samples, stack: contextlib.AsyncExitStack) -> None:
        self._client = client
        self._samples = samples
        self._stack = stack

    def own(self, body: dict[str, Any]) -> Sandbox:
        sandbox = Sandbox.of(body)
        self._stack.push_async_callback(self._client.call, "DELETE", sandbox.path)
        return sandbox

    async def post(self, step: str, path: str, **body: object) -> Any:
        reply = await self._client.timed(path, body)
        self._samples.add(step, reply.milliseconds, reply.stages)
        return reply.body

    async def create_and_command(self, template: str) -> Sandbox:
        reply = await self._client.timed("/v2/sandboxes", {"templateID": template, **LIFE})
        sandbox, pool = self.own(reply.body), "miss" if "restore" in reply.stages else "hit"
        self._samples.add(f"create, pool {pool}", reply.milliseconds, reply.stages)
        both = reply.milliseconds + await self.command("first command", sandbox)
        self._samples.add(f"create and command, pool {pool}", both)
        return sandbox

    async def command(self, step: str, sandbox: Sandbox) -> float:
        began = time.perf_counter()
        await self._client.run(sandbox, "true")
        self._samples.add(step, milliseconds := (time.perf_counter() - began) * 1000)
        return milliseconds

    async def turn(self, sandbox: Sandbox) -> None:
        """Counts what the caller waits for, and so not the thought."""
        paused = await self._client.timed(f"{sandbox.path}/pause", {})
        self._samples.add("pause", paused.milliseconds, paused.stages)
        await asyncio.sleep(THOUGHT_SECONDS)
        resumed = await self.resume(sandbox)
        command = await self.command("command after a pause", sandbox)
        self._samples.add("turn", paused.milliseconds + resumed + command)

    async def store(self, sandbox: Sandbox) -> None:
        await self.post("durable pause", f"{sandbox.path}/pause", durable=True)

    async def resume(self, sandbox: Sandbox) -> float:
        reply = await self._client.timed(f"/v2{sandbox.path}/connect", {"timeout": LIFE["timeout"]})
        self._samples.add(RESTORED if "restore" in reply.stages else THAWED, reply.milliseconds, reply.stages)
        return reply.milliseconds

    async def checkpoint(self, sandbox: Sandbox) -> None:
        made = await self.post("checkpoint", f"{sandbox.path}/snapshots", wait=False)
        await self._client.call("DELETE", f"/templates/{made['snapshotID']}")

    async def snapshot(self, sandbox: Sandbox) -> str:
        reply = await self._client.timed(f"{sandbox.path}/snapshots", {})
        snapshot: str = reply.body["snapshotID"]
        self._stack.push_async_callback(self._client.call, "DELETE", f"/templates/{quote(snapshot, '')}")
        self._samples.add("snapshot", reply.milliseconds, reply.stages)
        self._samples.add(STALL, sum(reply.stages.get(stage, 0) for stage in STALLING_STAGES))
        return snapshot

    async def roll_back(self, sandbox: Sandbox, snapshot: str) -> None:
        """The second tells the node that more are likely, and is not counted."""
        for step in ("rollback", "", "repeated rollback"):
            await asyncio.sleep(SETTLE_SECONDS)
            reply = await self._client.timed(f"{sandbox.path}/rollback", {"snapshotID": snapshot})
            if step:
                self._samples.add(step, reply.milliseconds, reply.stages)

    async def fork(self, sandbox: Sandbox) -> None:
        path = f"{sandbox.path}/fork"
        results = await self.post(f"fork of {CROWD}", path, count=CROWD, timeout=LIFE["timeout"])
        children = [self.own(result["sandbox"]) for result in results if result.get("sandbox")]
        if len(children) < CROWD:
            raise AenvError(next(result["error"]["message"] for result in results if result.get("error")))
        await asyncio.gather(*(self._client.run(child, "true") for child in children))
