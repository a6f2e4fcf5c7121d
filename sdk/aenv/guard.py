"""Makes the SDK's own methods raise PlatformFault, without repeating their signatures.

Each is wrapped, and so are the handles and streams that it returns. A call that succeeds costs nothing more.
One that fails has the sandbox's events read, even for an exit code, which a full node can have caused.
"""

import asyncio
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import e2b
from e2b.connection_config import ApiParams, ConnectionConfig
from e2b.paginator import PaginatorBase
from e2b.sandbox.filesystem.filesystem import AsyncFileStreamReader, FileStreamReader
from e2b.sandbox.utils import class_method_variant

from aenv import calls, faults
from aenv.faults import PlatformFault
from aenv.records import Event

T = TypeVar("T")

# How long a service may be away before a verdict or a trial is given up.
PATIENCE_SECONDS = 60
RETRY_SECONDS = 1
_HANDLES = (
    *(e2b.CommandHandle, e2b.WatchHandle, FileStreamReader),
    *(e2b.AsyncCommandHandle, e2b.AsyncWatchHandle, AsyncFileStreamReader, PaginatorBase),
)
_PASSING = (PlatformFault, StopIteration, StopAsyncIteration)
# The SDK's decorator for a method that can also be called on the class, with an id.
with_class_form: Callable[[str], Callable[[T], T]] = class_method_variant  # type: ignore[assignment]
_OPTIONS = frozenset(ApiParams.__annotations__)


@dataclass(frozen=True)
class Judge:
    """Of the calls about one sandbox, or with no id of those about none."""

    config: Callable[[], ConnectionConfig]
    sandbox_id: str = ""
    # The sandbox has existed, so if it has no events, the platform has lost them.
    is_known: bool = False
    # The calls go to the sandbox itself, and not to the API.
    of_traffic: bool = False
    traffic_token: str | None = None

    def check(self) -> list[Event]:
        return self._verdict(patiently(calls.events(self.sandbox_id), self.config(), self._if_missing))

    async def check_async(self) -> list[Event]:
        call = calls.events(self.sandbox_id)
        return self._verdict(await patiently_async(call, self.config(), self._if_missing))

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            result = function(*arguments, **options)
        except _PASSING:
            raise
        except Exception as error:
            if self._needs_events(error):
                self.check()
            raise
        if inspect.isawaitable(result):
            return self._awaited(result)
        return self._iterated(result) if isinstance(result, Generator) else self.over(result)

    def over(self, thing: T, *, always: bool = False) -> T:
        """Has the methods of a handle, or with `always` of any object, judged from now on."""
        if (always or isinstance(thing, _HANDLES)) and "_judge" not in vars(thing):
            kind: Any = type(thing)
            vars(thing)["_judge"], thing.__class__ = self, _judged(kind)
        return thing

    async def _awaited(self, result: Awaitable[T]) -> T:
        try:
            return self.over(await result)
        except _PASSING:
            raise
        except Exception as error:
            if self._needs_events(error):
                await self.check_async()
            raise

    def _iterated(self, items: Iterator[T]) -> Iterator[T]:
        while (item := self.call(next, items, self)) is not self:
            yield item

    def _needs_events(self, error: Exception) -> bool:
        """Raises if the error alone shows the platform's fault."""
        if self.of_traffic:
            fault = faults.of_traffic(error, self.traffic_token)
        else:
            fault = faults.of_api(error, about_a_guest=bool(self.sandbox_id))
        if fault:
            raise fault from error
        return bool(self.sandbox_id) and not isinstance(error, TypeError | e2b.AuthenticationException)

    def _if_missing(self, error: Exception) -> list[Event]:
        if self.is_known:
            raise PlatformFault(f"cannot tell what happened to sandbox {self.sandbox_id}: {error}") from None
        return []

    def _verdict(self, events: list[Event]) -> list[Event]:
        if fault := faults.in_events(self.sandbox_id, events):
            raise fault
        return events


def _raise(error: Exception) -> Any:
    raise error


def patiently(
    call: calls.Call[T], config: ConnectionConfig, if_missing: Callable[[Exception], T] = _raise
) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return call.perform(config)
        except e2b.NotFoundException as error:
            return if_missing(error)
        except Exception as error:
            _raise_unless_it_may_pass(error, deadline)
        time.sleep(RETRY_SECONDS)


async def patiently_async(
    call: calls.Call[T], config: ConnectionConfig, if_missing: Callable[[Exception], T] = _raise
) -> T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return await call.perform_async(config)
        except e2b.NotFoundException as error:
            return if_missing(error)
        except Exception as error:
            _raise_unless_it_may_pass(error, deadline)
        await asyncio.sleep(RETRY_SECONDS)


def _raise_unless_it_may_pass(error: Exception, deadline: float) -> None:
    if not (fault := faults.of_api(error, about_a_guest=False)):
        raise error
    if time.monotonic() > deadline:
        raise fault from error


@functools.cache
def _judged(kind: Any) -> Any:
    def judged(method: Callable[..., Any]) -> Callable[..., Any]:
        return _like(
            method, lambda self, *arguments, **options: self._judge.call(method, self, *arguments, **options)
        )

    methods = {
        name: judged(method)
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if name in ("__iter__", "__next__", "__anext__") or not name.startswith("_")
    }
    return type(kind.__name__, (kind,), methods)


def _like(original: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    """With the original's name and signature, and a coroutine function if that is one."""

    async def awaited(*arguments: Any, **options: Any) -> Any:
        return await call(*arguments, **options)

    return functools.wraps(original)(awaited if inspect.iscoroutinefunction(original) else call)


def watch_over(sandbox: e2b.Sandbox | e2b.AsyncSandbox, names: frozenset[str]) -> Judge:
    """Judges the sandbox's commands, files and terminals, and its methods of those names."""
    config = sandbox.connection_config
    judge = Judge(lambda: config, sandbox.sandbox_id, is_known=True)
    of_traffic = replace(judge, of_traffic=True, traffic_token=sandbox.traffic_access_token)
    for part in (sandbox.commands, sandbox.files, sandbox.pty):
        of_traffic.over(part, always=True)
    for name in names | {"is_running"}:
        method, its = getattr(sandbox, name), of_traffic if name == "is_running" else judge
        setattr(sandbox, name, functools.wraps(method)(functools.partial(its.call, method)))
    return judge


def judge_class_methods(kind: Any) -> frozenset[str]:
    """Wraps the methods behind `Sandbox.kill(id)` and its like. Returns the names that have such a form."""

    def judged(function: Callable[..., Any]) -> Any:
        takes_id = list(inspect.signature(function).parameters)[1:2] == ["sandbox_id"]

        def call(cls: Any, *arguments: Any, **options: Any) -> Any:
            def config() -> ConnectionConfig:
                return ConnectionConfig(
                    **cls._resolve_api_params(**{it: options[it] for it in _OPTIONS & options.keys()})
                )

            sandbox_id = (arguments[0] if arguments else options.get("sandbox_id")) if takes_id else ""
            return Judge(config, sandbox_id or "").call(function, cls, *arguments, **options)

        return classmethod(_like(function, call))

    members = {name: inspect.getattr_static(kind, name) for name in dir(kind)}
    for name, member in members.items():
        if isinstance(member, classmethod) and (name.startswith("_cls_") or name in ("_create", "list")):
            setattr(kind, name, judged(member.__func__))
    return frozenset(name for name, member in members.items() if hasattr(member, "class_method_name"))
