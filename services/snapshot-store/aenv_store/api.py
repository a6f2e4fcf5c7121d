"""The Store service of store.proto."""

import contextlib
from collections.abc import AsyncIterator

from google.protobuf.empty_pb2 import Empty

from aenv_core import rpc
from aenv_core.errors import InvalidArgument
from aenv_core.v1 import store_pb2 as pb
from aenv_core.v1.store_pb2_grpc import StoreServicer
from aenv_store import manifests, refs
from aenv_store.blobs import Blobs
from aenv_store.rounds import Rounds


class Store(StoreServicer):
    def __init__(self, rounds: Rounds) -> None:
        self._backend = rounds.backend
        self._blobs = Blobs(rounds)

    async def PutBlob(self, request_iterator: AsyncIterator[pb.BlobPiece], context: object) -> pb.Blob:
        async with rpc.draining(request_iterator) as pieces:
            return await self._put_blob(pieces)

    async def _put_blob(self, pieces: AsyncIterator[pb.BlobPiece]) -> pb.Blob:
        first = await anext(pieces, pb.BlobPiece())
        if not first.HasField("blob"):
            raise InvalidArgument("cannot store a blob: its first piece does not give its digest and size")

        async def data() -> AsyncIterator[bytes]:
            yield first.data
            async for piece in pieces:
                yield piece.data

        await self._blobs.put(first.blob, data())
        return first.blob

    async def FindMissingBlobs(self, request: pb.Digests, context: object) -> pb.Digests:
        await self._blobs.rounds.protect(request.digests)
        sizes = zip(request.digests, await self._blobs.sizes(request.digests), strict=True)
        return pb.Digests(digests=[digest for digest, size in sizes if size is None])

    async def GetChunkTable(self, request: pb.Digest, context: object) -> pb.ChunkTable:
        return await self._blobs.table(request.digest)

    async def ReadBlob(self, request: pb.ReadBlobRequest, context: object) -> AsyncIterator[pb.BlobPiece]:
        async with contextlib.aclosing(
            self._blobs.read(request.digest, request.offset, request.length)
        ) as read:
            async for data in read:
                yield pb.BlobPiece(data=data)

    async def PutManifest(self, request: pb.Manifest, context: object) -> pb.Digest:
        return pb.Digest(digest=await manifests.put(self._backend, self._blobs, request))

    async def GetManifest(self, request: pb.Digest, context: object) -> pb.Manifest:
        return await manifests.get(self._backend, request.digest)

    async def PutRef(self, request: pb.PutRefRequest, context: object) -> pb.Ref:
        return await refs.put(self._backend, self._blobs, request.ref, request.if_absent)

    async def GetRef(self, request: pb.RefName, context: object) -> pb.Ref:
        return await refs.get(self._backend, request.name)

    async def DeleteRef(self, request: pb.RefName, context: object) -> Empty:
        await refs.delete(self._backend, request.name)
        return Empty()

    async def ListRefs(self, request: pb.ListRefsRequest, context: object) -> pb.ListRefsResponse:
        return await refs.page(self._backend, request.prefix, request.after, request.limit)
