"""The routes that E2B's SDK lacks, each described once, and the two ways to perform one."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import e2b
import httpx
from e2b.api import api_exception_from_code, client_async, client_sync
from e2b.connection_config import ConnectionConfig

from aenv.records import Change, Command, Event
from aenv_cli.client import metadata_filter, route

T = TypeVar("T")
Pairs = Mapping[str, str]
# The same for every child, or one mapping for each.
ChildPairs = Pairs | Sequence[Pairs] | None

WAIT_SECONDS = 25


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    path: str
    # Takes the reply's body, of all pages together, and the last one's headers.
    parse: Callable[[Any, httpx.Headers], T]
    body: object = None
    query: Mapping[str, str | int] = field(default_factory=dict)

    def perform(self, config: ConnectionConfig) -> T:
        http, pages = client_sync.get_api_client(config).get_httpx_client(), list[httpx.Response]()
        while request := self._next(http, pages):
            pages.append(http.send(request))
        return self._result(pages)

    async def perform_async(self, config: ConnectionConfig) -> T:
        http, pages = client_async.get_api_client(config).get_async_httpx_client(), list[httpx.Response]()
        while request := self._next(http, pages):
            pages.append(await http.send(request))
        return self._result(pages)

    def _next(
        self, http: httpx.Client | httpx.AsyncClient, pages: list[httpx.Response]
    ) -> httpx.Request | None:
        query = dict(self.query)
        if pages:
            if not pages[-1].is_success:
                raise _error(pages[-1])
            if not (token := pages[-1].headers.get("x-next-token")):
                return None
            query["nextToken"] = token
        # The SDK's transport repeats a request that a proxy has failed.
        headers = {"Idempotency-Key": uuid.uuid4().hex} if self.method == "POST" else {}
        return http.build_request(self.method, self.path, json=self.body, params=query, headers=headers)

    def _result(self, pages: list[httpx.Response]) -> T:
        bodies = [page.json() if page.content else None for page in pages]
        return self.parse(
            [it for body in bodies for it in body or ()] if pages[1:] else bodies[0], pages[-1].headers
        )


def _error(reply: httpx.Response) -> Exception:
    try:
        message = reply.json()["message"]
    except (ValueError, KeyError, TypeError):
        message = reply.text[:200]
    if reply.status_code == 404:
        kind = e2b.SandboxNotFoundException if "sandbox " in message else e2b.NotFoundException
        return kind(message, status_code=404)
    return api_exception_from_code(reply.status_code, message)


def _as_it_is(body: Any, _: httpx.Headers) -> Any:
    return body


def create(order: Mapping[str, object]) -> Call[dict[str, Any]]:
    return Call("POST", "/v2/sandboxes", _as_it_is, dict(order))


def fork(
    sandbox_id: str,
    timeout: int | None,
    count: int | None,
    spread: bool,
    metadata: ChildPairs,
    envs: ChildPairs,
) -> Call[list[dict[str, Any]]]:
    body: dict[str, Any] = {"timeout": timeout, "count": count, "spread": spread}
    for name, pairs in (("metadata", metadata), ("envVars", envs)):
        if isinstance(pairs, Mapping):
            body[name] = dict(pairs)
        elif pairs is not None:
            children = body.setdefault("children", [{} for _ in pairs])
            if not pairs or len(pairs) != len(children):
                raise e2b.InvalidArgumentException(
                    "metadata and envs must each hold one mapping for every child"
                )
            for child, own in zip(children, pairs, strict=True):
                child[name] = dict(own)
    return Call("POST", route("/sandboxes/{}/fork", sandbox_id), _as_it_is, body)


def on_network(method: str, name: str, verb: str = "", body: object = None) -> Call[Any]:
    return Call(method, route("/networks/{}", name) + (verb and f"/{verb}"), _as_it_is, body)


def checkpoint(
    sandbox_id: str, name: str | None, metadata: Pairs | None, retention: int | None, durable: bool
) -> Call[e2b.SnapshotInfo]:
    body = {"name": name, "metadata": dict(metadata or {}), "retentionSeconds": retention, "wait": durable}
    path = route("/sandboxes/{}/snapshots", sandbox_id)
    return Call("POST", path, lambda it, _: e2b.SnapshotInfo(it["snapshotID"], it["names"]), body)


def rollback(sandbox_id: str, snapshot: e2b.SnapshotInfo | str) -> Call[None]:
    return Call(
        "POST", route("/sandboxes/{}/rollback", sandbox_id), _as_it_is, {"snapshotID": _id_of(snapshot)}
    )


def events(sandbox_id: str) -> Call[list[Event]]:
    def parse(body: Any, _: httpx.Headers) -> list[Event]:
        return [Event.model_validate(it | {"sandboxId": sandbox_id}) for it in body]

    return Call("GET", route("/sandboxes/{}/events", sandbox_id), parse)


def history(sandbox_id: str, inherited: bool) -> Call[list[Command]]:
    path = route("/sandboxes/{}/commands", sandbox_id)
    return Call(
        "GET", path, lambda it, _: list(map(Command.model_validate, it)), query={"inherited": inherited}
    )


def changes(sandbox_id: str, path: str, since: e2b.SnapshotInfo | str | None) -> Call[list[Change]]:
    query = {"path": path, "since": _id_of(since or "")}
    return Call(
        "GET",
        route("/sandboxes/{}/changes", sandbox_id),
        lambda it, _: list(map(Change.model_validate, it)),
        query=query,
    )


def delete_all(things: str, metadata: Pairs) -> Call[int]:
    return Call(
        "DELETE",
        f"/{things}",
        lambda it, _: int(it["deleted"]),
        query={"metadata": metadata_filter(metadata)},
    )


def position() -> Call[int]:
    return Call("GET", "/events/sandboxes", lambda _, headers: int(headers["x-position"]), query={"limit": 1})


def events_after(after: int, metadata: Pairs | None, types: Sequence[str]) -> Call[tuple[list[Event], int]]:
    """And the position to go on from."""

    def parse(body: Any, headers: httpx.Headers) -> tuple[list[Event], int]:
        return list(map(Event.model_validate, body)), int(headers["x-position"])

    filters = {
        "metadata": metadata_filter(metadata or {}),
        "types": types if isinstance(types, str) else ",".join(types),
    }
    return Call(
        "GET",
        "/events/sandboxes",
        parse,
        query={"after": after, "limit": 1000, "wait": WAIT_SECONDS, **filters},
    )


def _id_of(snapshot: e2b.SnapshotInfo | str) -> str:
    return snapshot if isinstance(snapshot, str) else snapshot.snapshot_id
