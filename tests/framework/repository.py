"""A cluster's repository, as its store gives it."""

import asyncio

from aenv_core.v1.store_pb2 import Digest, RefName
from aenv_core.v1.store_pb2_grpc import StoreStub


def ask_store(cluster, method, request):
    async def ask():
        async with cluster.connect("store") as connection:
            return await getattr(connection.stub(StoreStub), method)(request)

    return asyncio.run(ask())


def snapshot_ref(cluster, snapshot_id):
    return ask_store(cluster, "GetRef", RefName(name=f"snapshots/{snapshot_id.partition(':')[0]}"))


def manifest_of(cluster, ref):
    return ask_store(cluster, "GetManifest", Digest(digest=ref.manifest))
