"""Starting stores for a test, and making things to put in them."""

import asyncio
import contextlib
import hashlib
import os
import random
import sys

from aenv_core.config import load_settings
from aenv_core.errors import AenvError
from aenv_core.rpc import Connection
from aenv_core.v1 import store_pb2 as pb
from aenv_core.v1.collection_pb2_grpc import CollectionStub
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_store import server
from tests.framework.waiting import eventually
from tests.store.storages import free_port

TOKEN = "a-token-for-tests"
MIB = 1 << 20


class Stores:
    def __init__(self, home):
        self.stack = contextlib.AsyncExitStack()
        self._home = home

    def variables(self, storage, **overrides):
        settings = {"listen": f"127.0.0.1:{free_port()}", **storage.settings, **overrides}
        common = {"AENV_HOME": str(self._home), "AENV_CLUSTER_TOKEN": TOKEN, "AENV_LOG_LEVEL": "warning"}
        return common | {f"AENV_STORE_{key.upper()}": value for key, value in settings.items()}

    async def start(self, storage, **overrides):
        settings = load_settings(self.variables(storage, **overrides))
        return await self._connect(await self.stack.enter_async_context(server.serving(settings)))

    async def spawn(self, storage):
        """A store in a process of its own, and that process."""
        variables = self.variables(storage)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "aenv_store", env=os.environ | variables
        )
        self.stack.push_async_callback(process.wait)
        self.stack.callback(lambda: process.returncode is None and process.kill())
        store = await self._connect(variables["AENV_STORE_LISTEN"])

        async def answers():
            with contextlib.suppress(AenvError):
                return await store.FindMissingBlobs(pb.Digests()) is not None

        await eventually(answers, "the store answers", seconds=90)
        return store, process

    async def _connect(self, address):
        connection = await self.stack.enter_async_context(Connection("the store", address, TOKEN))
        store = connection.stub(StoreStub)
        store.collection = connection.stub(CollectionStub)
        return store


def content(size):
    return random.Random(size).randbytes(size)


def describe(data):
    return pb.Blob(digest=f"sha256:{hashlib.sha256(data).hexdigest()}", size=len(data))


def pieces(data, step=MIB, blob=None):
    yield pb.BlobPiece(blob=blob or describe(data))
    for start in range(0, len(data), step):
        yield pb.BlobPiece(data=data[start : start + step])


async def put(store, data, **options):
    return await store.PutBlob(iter(list(pieces(data, **options))))


async def read(store, blob, offset=0, length=0):
    request = pb.ReadBlobRequest(digest=blob.digest, offset=offset, length=length)
    return b"".join([piece.data async for piece in store.ReadBlob(request)])


async def has(store, blob):
    return not (await store.FindMissingBlobs(pb.Digests(digests=[blob.digest]))).digests


async def put_manifest(store, user="user"):
    return (await store.PutManifest(pb.Manifest(format_version=1, recipe=pb.Recipe(user=user)))).digest


async def put_ref(store, name, manifest, if_absent=False, **labels):
    ref = pb.Ref(name=name, manifest=manifest, labels=labels)
    return await store.PutRef(pb.PutRefRequest(ref=ref, if_absent=if_absent))
