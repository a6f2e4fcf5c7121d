"""The store's process: opens the repository and serves it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import structlog

from aenv_core import metrics, rpc
from aenv_core.config import Settings
from aenv_core.credentials import cluster_token
from aenv_core.errors import AenvError
from aenv_core.settings_types import Address
from aenv_core.tasks import Tasks
from aenv_core.v1.collection_pb2_grpc import add_CollectionServicer_to_server
from aenv_core.v1.store_pb2_grpc import add_StoreServicer_to_server
from aenv_store import layout
from aenv_store.api import Store
from aenv_store.backends.interface import Backend
from aenv_store.backends.posix_fs import PosixFs
from aenv_store.collection.collector import collect_forever
from aenv_store.collection.inspection import Collection
from aenv_store.rounds import Rounds

log = structlog.get_logger()

# Enough that looking up a ref does not queue behind uploads that wait for the disk.
_THREADS = 64
_SWEEP_SECONDS = 3600
_ABANDONED_SECONDS = 6 * 3600


@contextlib.asynccontextmanager
async def open_backend(settings: Settings) -> AsyncIterator[Backend]:
    if settings.store.backend == "posix_fs":
        yield PosixFs(settings.store.path or settings.home / "repository")
        return
    # Imported only when it is used, as boto3 takes most of a second.
    from aenv_store.backends.oss import open_oss

    async with open_oss(settings.store, settings.deadline_scale) as backend:
        yield backend


@contextlib.asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Address]:
    async with contextlib.AsyncExitStack() as stack:
        backend = await stack.enter_async_context(open_backend(settings))
        await layout.claim(backend)
        rounds, chores = Rounds(backend, settings.store.grace_seconds), Tasks()
        stack.push_async_callback(chores.cancel)
        chores.spawn(_sweep(backend))
        chores.spawn(collect_forever(rounds))

        def register(server: grpc.aio.Server) -> None:
            add_StoreServicer_to_server(Store(rounds), server)
            add_CollectionServicer_to_server(Collection(rounds), server)

        serve = rpc.serve(settings.store.listen, cluster_token(settings), register)
        address = await stack.enter_async_context(serve)
        metrics.ready(lambda: backend.get("layout"))
        yield address


async def main(settings: Settings, stop: asyncio.Event) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    async with serving(settings) as address:
        log.info("serving", address=str(address))
        await stop.wait()


async def _sweep(backend: Backend) -> None:
    while True:
        try:
            await backend.sweep(_ABANDONED_SECONDS)
        except AenvError as error:
            log.warning("cannot clear abandoned uploads", cause=str(error))
        await asyncio.sleep(_SWEEP_SECONDS)
