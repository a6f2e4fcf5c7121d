"""Driving a build's run: placing it, keeping its log, and naming its result.

The replica that drives a run holds a claim on it. If that replica or the node goes, the run starts again,
which costs little, since the steps that were done are cached.
"""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import cast

import structlog

from aenv_core.errors import AenvError, NoCapacity, TimedOut, Unavailable
from aenv_core.tasks import Tasks
from aenv_core.v1.build_pb2 import BuildFailure, BuildLogEntry
from aenv_core.v1.nodelet_pb2 import BuildOrder, BuildProgress
from aenv_core.v1.store_pb2 import Digests
from aenv_core.v1.templates_pb2 import BUILD_STATE_FAILED, BUILD_STATE_READY, Build
from aenv_scheduler.admission import QueueTimeout
from aenv_scheduler.builds import catalog
from aenv_scheduler.db import builds
from aenv_scheduler.db.builds import Run, Superseded
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.placement import Requirements

log = structlog.get_logger()

MAX_ATTEMPTS = 3


class Runs:
    def __init__(self, deps: Dependencies, tasks: Tasks) -> None:
        self._deps = deps
        self._tasks = tasks

    async def start(self, build_id: str, order: BuildOrder) -> None:
        claims = self._deps.claims
        fingerprint = hashlib.sha256(order.SerializeToString(deterministic=True)).digest()
        with contextlib.ExitStack() as held:
            claim = held.enter_context(claims.hold())
            if run := await self._deps.database.write(
                lambda connection: builds.start(connection, build_id, order, fingerprint, claim, claims.due())
            ):
                self._tasks.spawn(_Driver(self._deps, run).drive(held.pop_all()))

    async def take_over_abandoned(self) -> None:
        database, claims = self._deps.database, self._deps.claims
        if not (doubtful := await database.read(lambda connection: builds.doubtful(connection, time.time()))):
            return
        live = await database.read(claims.live)
        for run_id in (run_id for run_id, claim in doubtful.items() if claim not in live):
            with contextlib.ExitStack() as held:
                mine = {"claim": held.enter_context(claims.hold()), "due": claims.due()}
                if run := await database.write(
                    partial(builds.take_over, run_id=run_id, old_claim=doubtful[run_id], **mine)  # type: ignore[arg-type]
                ):
                    self._tasks.spawn(_Driver(self._deps, run, "its scheduler stopped").drive(held.pop_all()))


class _Driver:
    def __init__(self, deps: Dependencies, run: Run, trouble: str = "") -> None:
        self._deps = deps
        self._run = run
        # Why the last attempt ended with no outcome.
        self._trouble = trouble
        self._step = "base"
        # Since when no node has taken it.
        self._idle_since = time.monotonic()

    async def drive(self, claim: contextlib.ExitStack) -> None:
        """If the database fails, the claim lapses, and the run is taken over once it is back."""
        structlog.contextvars.bind_contextvars(build_run=self._run.id)
        with claim:
            try:
                async with asyncio.TaskGroup() as group:
                    watching = group.create_task(self._watch())
                    outcome = await self._work()
                    watching.cancel()
                await self._finish(outcome)
            except* Superseded:
                log.info("a build was deleted or taken over")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._deps.timeouts.tick)
            with contextlib.suppress(Unavailable):
                await self._deps.database.read(partial(builds.check, run=self._run, lock=False))

    async def _work(self) -> Build:
        try:
            while True:
                try:
                    outcome = await self._attempt()
                    if outcome.HasField("failure"):
                        return Build(state=BUILD_STATE_FAILED, failure=outcome.failure)
                    return await self._publish(outcome.manifest)
                except (Unavailable, TimedOut) as error:
                    if time.monotonic() - self._idle_since > self._deps.timeouts.call:
                        raise
                    self._trouble = self._trouble or str(error)
                    await asyncio.sleep(self._deps.timeouts.tick)
        except AenvError as error:
            is_ours = type(error) in (AenvError, Unavailable, TimedOut)
            failure = BuildFailure(step=self._step, message=str(error), platform_fault=is_ours)
            return Build(state=BUILD_STATE_FAILED, failure=failure)

    async def _attempt(self) -> BuildProgress:
        deps, order = self._deps, self._run.order
        # While the store is down, each attempt would be used up at once.
        await deps.store.FindMissingBlobs(Digests(), timeout=deps.timeouts.lookup)
        need = Requirements(
            order.cpu_count, order.memory_mib, template=order.base_manifest or order.blueprint.image
        )
        deadline, told = time.monotonic() + order.timeout_seconds, False
        while True:
            try:
                reservation = await deps.admission.reserve(
                    need, "build the template", deps.admission.deadline(), asyncio.Event()
                )
            except QueueTimeout as timeout:
                if not isinstance(timeout.error, NoCapacity) or time.monotonic() > deadline:
                    raise timeout.error from None
                if not told:
                    await self._note("Waiting for room in the cluster", "info")
                self._idle_since, told = time.monotonic(), True
                await asyncio.sleep(deps.timeouts.tick)
                continue
            with reservation:
                try:
                    return await self._run_on(reservation.node_id)
                except NoCapacity as error:
                    reservation.refused(error, deadline)

    async def _run_on(self, node_id: str) -> BuildProgress:
        deps, run, accepted = self._deps, self._run, False
        try:
            async with deps.fleet.calling(node_id) as nodelet:
                # A node runs a few builds at a time, and a build's own deadline begins with its turn.
                stream = nodelet.RunBuild(
                    run.order, timeout=2 * run.order.timeout_seconds + deps.timeouts.call
                )
                async with contextlib.aclosing(cast(AsyncGenerator[BuildProgress, None], stream)) as replies:
                    async for progress in replies:
                        if not accepted:
                            accepted = True
                            await self._count_attempt()
                        if progress.log:
                            self._step = progress.log[-1].step
                            await deps.database.write(partial(builds.append, run=run, entries=progress.log))
                        if progress.WhichOneof("outcome"):
                            return progress
            raise Unavailable(f"node {node_id} stopped before the build had ended")
        finally:
            if accepted:
                self._idle_since = time.monotonic()

    async def _count_attempt(self) -> None:
        attempt = await self._deps.database.write(partial(builds.begin_attempt, run=self._run))
        if attempt > MAX_ATTEMPTS:
            raise AenvError(f"the build was cut short {MAX_ATTEMPTS} times, the last because {self._trouble}")
        if attempt > 1:
            await self._note(f"Starting again, because {self._trouble}", "warn")
        self._trouble = ""

    async def _publish(self, manifest: str) -> Build:
        deps = self._deps
        info = await deps.templates.info(manifest)
        for build in reversed(await deps.database.write(partial(builds.close, run=self._run))):
            await catalog.publish(deps, build, manifest)
        return Build(state=BUILD_STATE_READY, resources=catalog.resources(info))

    async def _finish(self, outcome: Build) -> None:
        outcome.finished_at.GetCurrentTime()
        if outcome.state == BUILD_STATE_READY:
            last = self._entry("The template is ready", "info")
        else:
            outcome.resources.cpu_count = self._run.order.cpu_count
            outcome.resources.memory_mib = self._run.order.memory_mib
            last = self._entry(outcome.failure.message.partition("; it last wrote:")[0], "error")
        await self._deps.database.write(
            partial(builds.finish, run=self._run, outcome=outcome, last_words=last)
        )

    async def _note(self, message: str, level: str) -> None:
        entries = [self._entry(message, level)]
        await self._deps.database.write(partial(builds.append, run=self._run, entries=entries))

    def _entry(self, message: str, level: str) -> BuildLogEntry:
        entry = BuildLogEntry(level=level, step=self._step, message=message)
        entry.time.GetCurrentTime()
        return entry
