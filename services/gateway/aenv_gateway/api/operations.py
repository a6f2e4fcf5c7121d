"""How a route is declared. One declaration gives its dispatch, its validation and its OpenAPI entry.

A handler takes a `Call`, and optionally `body` and `query`, whose annotations are pydantic models. Its
result is the reply's body, and its docstring describes the route.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints
from urllib.parse import unquote

from pydantic import TypeAdapter
from starlette.requests import ClientDisconnect, Request

from aenv_core.errors import TimedOut, Unavailable
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_core.v1.templates_pb2_grpc import TemplatesStub
from aenv_gateway.errors import HttpError
from aenv_gateway.proxy.directory import Directory
from aenv_gateway.proxy.target import plain_id
from aenv_gateway.proxy.tunnels import Tunnels

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])
Result = TypeVar("Result")

# The SDKs give up after a minute unless told otherwise. This only ends calls that nobody waits for.
_CALL_SECONDS = 600
# gRPC's words for a call that found no connection to be sent on.
_NEVER_SENT = re.compile(r"cannot reach the scheduler at \S+ failed to connect to all addresses")


@dataclass(frozen=True)
class Backend:
    scheduler: SchedulerStub
    templates: TemplatesStub
    directory: Directory
    tunnels: Tunnels
    domain: str
    api_key: str
    deadline_scale: float


@dataclass
class Call:
    backend: Backend
    request: Request
    # The reply's status and headers. A handler may change them.
    status: int
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def scheduler(self) -> SchedulerStub:
        return self.backend.scheduler

    @property
    def seconds(self) -> float:
        """The timeout for a call to the scheduler."""
        return _CALL_SECONDS * self.backend.deadline_scale

    @property
    def sandbox_id(self) -> str:
        return plain_id(self.path("sandboxID"))

    @property
    def idempotency_key(self) -> str:
        return self.request.headers.get("idempotency-key", "")

    def path(self, name: str) -> str:
        return unquote(self.request.path_params[name])

    def more_at(self, page_token: str) -> None:
        if page_token:
            self.headers["x-next-token"] = page_token

    async def make(self, making: Awaitable[Result]) -> Result:
        """Awaits a call that makes something, once the request's body has been read.

        The SDKs repeat a request after a 502, 503 or 504, and so would make it twice: those are kept for a
        call that never left the gateway. If the client hangs up, so do we, and the scheduler ends the
        sandboxes whose ids nobody will learn.
        """
        made, hung_up = asyncio.ensure_future(making), asyncio.ensure_future(self.request.receive())
        try:
            await asyncio.wait([made, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if not made.done():
                raise ClientDisconnect
            return made.result()
        except (Unavailable, TimedOut) as error:
            if _NEVER_SENT.match(str(error)):
                raise
            message = f"{error}; the request may have taken effect all the same"
            raise HttpError(500, message, headers={"should-retry": "false"}) from None
        finally:
            made.cancel()
            hung_up.cancel()


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    # The first is the usual one.
    statuses: tuple[int, ...]
    handler: Callable[..., Awaitable[Any]]
    body: TypeAdapter[Any] | None
    query: TypeAdapter[Any] | None
    reply: TypeAdapter[Any] | None
    # The route needs no API key, as its handler checks another credential.
    keyless: bool


class Operations(list[Operation]):
    def route(
        self, method: str, path: str, *statuses: int, keyless: bool = False
    ) -> Callable[[Handler], Handler]:
        def declare(handler: Handler) -> Handler:
            hints = get_type_hints(handler)
            body, query, reply = (
                None if hints.get(name, type(None)) is type(None) else TypeAdapter(hints[name])
                for name in ("body", "query", "return")
            )
            self.append(Operation(method, path, statuses, handler, body, query, reply, keyless))
            return handler

        return declare
