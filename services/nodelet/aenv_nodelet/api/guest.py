"""The Guest service of guest.proto."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any
from urllib.parse import quote, urlencode

import grpc
from google.protobuf.empty_pb2 import Empty

from aenv_core import rpc
from aenv_core.errors import AenvError, InvalidArgument, TimedOut
from aenv_core.v1 import guest_pb2 as pb
from aenv_core.v1.guest_pb2_grpc import GuestServicer
from aenv_nodelet.envd import commands
from aenv_nodelet.envd.exchange import exchange
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.sandboxes.index import Sandboxes

MAX_NAME_BYTES = 4096
MAX_COMMAND_BYTES = 2 << 20


class GuestService(GuestServicer):
    def __init__(self, sandboxes: Sandboxes, stop: asyncio.Event) -> None:
        self._sandboxes = sandboxes
        self._stop = stop

    async def RunCommand(
        self, request: pb.RunCommandRequest, context: object
    ) -> AsyncIterator[pb.CommandEvent]:
        if not request.argv or request.ByteSize() > MAX_COMMAND_BYTES:
            raise InvalidArgument("cannot run the command: it names no program, or takes more than 2 MiB")
        _check_names(request.user, request.cwd)
        command = commands.Command(list(request.argv), request.user, request.cwd, dict(request.env))
        sandbox = self._sandboxes.find(request.sandbox_id)
        before, starved = sandbox.delays.read(), False
        async with (
            self._reach(request.sandbox_id) as (guest, token),
            contextlib.aclosing(commands.follow(guest, token, command, request.timeout_seconds)) as events,
        ):
            recording, cause = sandbox.trajectory.begin(command), "its client hung up"
            try:
                async for event in events:
                    output = event.stdout or event.stderr or event.exit.error.encode()
                    starved = starved or sandbox.delays.note_output(before, output)
                    recording.note(event, guest)
                    yield event
            except AenvError as error:
                cause = str(error)
                raise
            finally:
                recording.note_left(cause)

    async def ReadFile(self, request: pb.File, context: object) -> AsyncIterator[pb.FilePiece]:
        async with contextlib.aclosing(self._files(request, None)) as reply:
            async for data in reply:
                yield pb.FilePiece(data=data)

    async def WriteFile(
        self,
        request_iterator: AsyncIterator[pb.FilePiece],
        context: "grpc.aio.ServicerContext[Any, Any]",
    ) -> Empty:
        async with rpc.draining(request_iterator) as pieces:
            first = await anext(pieces, pb.FilePiece())
            if not first.HasField("file"):
                raise InvalidArgument("cannot write a file: the first piece does not name it")

            async def content() -> AsyncIterator[bytes]:
                yield first.data
                async for piece in pieces:
                    yield piece.data
                # gRPC ends the pieces of a call that broke off as it ends a whole file's. Only sending fails.
                try:
                    await context.send_initial_metadata(())
                except grpc.aio.InternalError:
                    raise InvalidArgument(f"cannot write {first.file.path}: the call broke off") from None

            async for _ in self._files(first.file, content()):
                pass
        return Empty()

    async def _files(
        self, file: pb.File, content: AsyncIterator[bytes] | None
    ) -> AsyncGenerator[bytes, None]:
        _check_names(file.user, file.path)
        target = "/files?" + urlencode({"path": file.path, "username": file.user}, quote_via=quote)
        headers = {"Content-Type": "application/octet-stream"} if content else {}
        async with (
            self._reach(file.sandbox_id) as (guest, token),
            contextlib.aclosing(exchange(guest, token, target, headers, content)) as reply,
        ):
            async for data in reply:
                yield data

    @contextlib.asynccontextmanager
    async def _reach(self, sandbox_id: str) -> AsyncIterator[tuple[Guest, str]]:
        sandbox = self._sandboxes.find(sandbox_id)
        before = sandbox.delays.read()
        sandbox.requests.begin()
        try:
            async with sandbox.visit() as guest:
                try:
                    yield guest, sandbox.record.sandbox.access_token
                except AenvError:
                    if guest.fault():
                        await sandbox.settle()
                    raise
        except (TimedOut, asyncio.CancelledError, GeneratorExit):
            if self._stop.is_set():
                sandbox.requests.note_cut("its nodelet was restarted")
            sandbox.delays.note_given_up(before)
            raise
        finally:
            sandbox.requests.end()


def _check_names(*names: str) -> None:
    for name in names:
        if len(name.encode()) > MAX_NAME_BYTES:
            raise InvalidArgument(f"the path or user {name[:40]!r}... is longer than {MAX_NAME_BYTES} bytes")
