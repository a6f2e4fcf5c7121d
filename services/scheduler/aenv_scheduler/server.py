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
from aenv_core.errors import Unavailable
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
from aenv_scheduler.parts import Parts
from aenv_scheduler.registry import Registry

log = structlog.get_logger()

_SERVICES = ("aenv.v1.Scheduler", "aenv.v1.Templates", "aenv.v1.NodeRegistry")


@contextlib.asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[tuple[Address, Parts]]:
    token = cluster_token(settings)
    async with contextlib.AsyncExitStack() as stack:
        database = Database(settings)
        stack.push_async_callback(database.close)
        await database.migrate()
        store = await stack.enter_async_context(rpc.Connection("the store", settings.store_address, token))
        parts = Parts(settings, token, database, store.stub(StoreStub))
        stack.push_async_callback(parts.fleet.close)
        stack.push_async_callback(parts.images.close)
        await parts.fleet.refresh()

        chores, operations = Tasks(), Tasks()
        stack.push_async_callback(chores.cancel)
        stack.push_async_callback(_wind_down, operations, parts.timing.report)
        upkeep.start(parts, chores)
        runs = Runs(parts, chores)
        chores.spawn(upkeep.repeat(runs.take_over_abandoned, parts.timing.slow_tick))
        chores.spawn(upkeep.repeat(lambda: database.write(builds.forget_old), 600 * parts.timing.tick))
        templates = TemplatesService(parts, runs, operations, settings.scheduler.build_seconds)
        vitals = health.aio.HealthServicer()
        await _check_health(parts, vitals)
        chores.spawn(upkeep.repeat(lambda: _check_health(parts, vitals), parts.timing.slow_tick))

        def register(server: grpc.aio.Server) -> None:
            add_SchedulerServicer_to_server(Scheduler(parts, operations), server)
            add_TemplatesServicer_to_server(templates, server)
            add_NodeRegistryServicer_to_server(Registry(parts, operations), server)
            health_pb2_grpc.add_HealthServicer_to_server(vitals, server)
            reflection.enable_server_reflection(
                [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
            )

        address = await stack.enter_async_context(rpc.serve(settings.scheduler.listen, token, register))
        stack.push_async_callback(vitals.enter_graceful_shutdown)
        metrics.gauge("aenv_nodes", "Nodes", "status", parts.fleet.count_nodes)
        metrics.gauge("aenv_cluster_sandboxes", "Sandboxes", "state", parts.fleet.count_sandboxes)
        metrics.gauge("aenv_queued", "Requests that wait for room", "kind", parts.admission.count_waiting)
        metrics.ready(lambda: database.read(events.last_position))
        yield address, parts


async def main(settings: Settings, stop: asyncio.Event) -> None:
    async with serving(settings) as (address, _):
        log.info("serving", address=str(address))
        await stop.wait()


async def _check_health(parts: Parts, vitals: health.aio.HealthServicer) -> None:
    """Serving means that the database answers."""
    healthy = True
    try:
        await parts.database.read(events.last_position)
    except Unavailable:
        healthy = False
    response = health_pb2.HealthCheckResponse
    for service in ("", *_SERVICES):
        await vitals.set(service, response.SERVING if healthy else response.NOT_SERVING)


async def _wind_down(operations: Tasks, seconds: float) -> None:
    """What does not finish in time is left as a crash would leave it, for the next scheduler."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await operations.drain()
    await operations.cancel()
