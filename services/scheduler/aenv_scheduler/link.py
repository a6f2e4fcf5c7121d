"""The connection to one instance of a nodelet."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from aenv_core.errors import Unavailable
from aenv_core.rpc import Connection
from aenv_core.v1 import nodelet_pb2_grpc
from aenv_core.v1.nodelet_pb2 import NodeInfo

if TYPE_CHECKING:
    from aenv_core.v1.nodelet_pb2_grpc import NodeletStub


class Link:
    def __init__(self, info: NodeInfo, token: str) -> None:
        self._name = f"node {info.id}"
        self._connection = Connection(self._name, info.address, token)
        self._stub = self._connection.stub(nodelet_pb2_grpc.NodeletStub)
        self._calls: set[asyncio.Timeout] = set()

    @property
    def idle(self) -> bool:
        return not self._calls

    @contextlib.asynccontextmanager
    async def calling(self) -> AsyncIterator["NodeletStub"]:
        try:
            async with asyncio.timeout(None) as call:
                self._calls.add(call)
                try:
                    yield self._stub
                finally:
                    self._calls.discard(call)
        except TimeoutError:
            raise Unavailable(f"{self._name} was lost before it answered") from None

    def abort(self) -> None:
        """Fails the calls under way. A host that has vanished would leave them waiting to their deadlines."""
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)

    async def close(self) -> None:
        await self._connection.close()
