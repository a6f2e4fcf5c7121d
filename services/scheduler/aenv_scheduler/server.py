"""The scheduler's process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from aenv_core import metrics, rpc
from aenv_core.config import Settings
from aenv_core.credentials import cluster_token
from aenv_core.errors import AenvError, Unavailable
from aenv_core.settings_types import Address
from aenv_core.tasks import Tasks
from aenv_core.v1.nodelet_pb2_grpc import add_NodeRegistryServicer_to_server
from aenv_core.v1.scheduler_pb2_grpc import add_SchedulerServicer_to_server
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_core.v1.templates_pb2_grpc import add_TemplatesServicer_to_server
from aenv_scheduler import upkeep
from aenv_scheduler.api import Scheduler
from aenv_scheduler.builds.api import TemplatesService
from aenv_scheduler.builds.runs import Runs
from aenv_scheduler.db import builds, events
from aenv_scheduler.db.database import Database
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.operations import stream
from aenv_scheduler.recovery import Recovery
from aenv_scheduler.registry import Registry

log = structlog.get_logger()

_SERVICES = ("aenv.v1.Scheduler", "aenv.v1.Templates", "aenv.v1.NodeRegistry")


@contextlib.asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[tuple[Address, Dependencies]]:
    token = cluster_token(settings)
    async with contextlib.AsyncExitStack() as stack:
        database = Database(settings)
        stack.push_async_callback(database.close)
        await database.migrate()
        store = await stack.enter_async_context(rpc.Connection("the store", settings.store_address, token))
        deps = Dependencies(settings, token, database, store.stub(StoreStub))
        stack.push_async_callback(deps.fleet.close)
        stack.push_async_callback(deps.images.close)
        stack.push_async_callback(deps.overviews.close)
        await deps.fleet.refresh()

        background, operations = Tasks(), Tasks()
        stack.push_async_callback(background.cancel)
        stack.push_async_callback(_wind_down, operations, deps.timeouts.report)
        recovery = Recovery(deps)
        with contextlib.suppress(AenvError, TimeoutError):  # the store may come up later
            # A database whose first events had no position yet would be taken for a new one.
            await stream.sequence(deps)
            async with asyncio.timeout(deps.timeouts.tick):
                await recovery.check()
        background.spawn(upkeep.repeat(recovery.tick, deps.timeouts.tick))
        upkeep.start(deps, background)
        runs = Runs(deps, background)
        background.spawn(upkeep.repeat(runs.take_over_abandoned, deps.timeouts.slow_tick))
        background.spawn(upkeep.repeat(lambda: database.write(builds.forget_old), 600 * deps.timeouts.tick))
        templates = TemplatesService(deps, runs, operations, settings.scheduler.build_seconds)
        health_service = health.aio.HealthServicer()
        await _check_health(deps, health_service)
        background.spawn(upkeep.repeat(lambda: _check_health(deps, health_service), deps.timeouts.slow_tick))

        def register(server: grpc.aio.Server) -> None:
            add_SchedulerServicer_to_server(Scheduler(deps, operations), server)
            add_TemplatesServicer_to_server(templates, server)
            add_NodeRegistryServicer_to_server(Registry(deps, recovery, operations), server)
            health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
            reflection.enable_server_reflection(
                [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
            )

        address = await stack.enter_async_context(rpc.serve(settings.scheduler.listen, token, register))
        stack.push_async_callback(health_service.enter_graceful_shutdown)
        metrics.gauge("aenv_nodes", "Nodes", "status", deps.fleet.count_nodes)
        metrics.gauge("aenv_cluster_sandboxes", "Sandboxes", "state", deps.fleet.count_sandboxes)
        metrics.gauge("aenv_queued", "Requests that wait for room", "kind", deps.admission.count_waiting)
        metrics.ready(lambda: database.read(events.last_position))
        yield address, deps


async def main(settings: Settings, stop: asyncio.Event) -> None:
    async with serving(settings) as (address, _):
        log.info("serving", address=str(address))
        await stop.wait()


async def _check_health(deps: Dependencies, health_service: health.aio.HealthServicer) -> None:
    """Serving means that the database answers."""
    healthy = True
    try:
        await deps.database.read(events.last_position)
    except Unavailable:
        healthy = False
    response = health_pb2.HealthCheckResponse
    for service in ("", *_SERVICES):
        await health_service.set(service, response.SERVING if healthy else response.NOT_SERVING)


async def _wind_down(operations: Tasks, seconds: float) -> None:
    """Operations that do not finish in time are left as after a crash, for the next scheduler."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await operations.drain()
    await operations.cancel()
