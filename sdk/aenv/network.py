"""`Network` and `AsyncNetwork`: sandboxes that reach each other by name, and pause and fork as one."""

import contextlib
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar, Unpack

import e2b
from e2b.connection_config import ApiParams

from aenv import calls, replies
from aenv.async_sandbox import AsyncSandbox
from aenv.calls import Pairs
from aenv.faults import PlatformFault
from aenv.sandbox import Sandbox
from aenv_core.ids import new_id

Member = TypeVar("Member", Sandbox, AsyncSandbox)


class _Network(Generic[Member]):
    _kind: type[Member]

    def __init__(self, name: str | None = None, **opts: Unpack[ApiParams]) -> None:
        """Makes nothing: a network exists while it has members. With no name it gets a random one."""
        self.name = new_id() if name is None else name
        self._opts = self._kind._resolve_api_params(**opts)
        self.members: list[Member] = []
        """Those that this object has created, was forked with, or last found."""
        self._by_alias: dict[str, Member] = {}

    def __getitem__(self, alias: str) -> Member:
        return self._by_alias[alias.lower()]

    def _creation(self, template: str, aliases: str | Sequence[str], fields: dict[str, object]) -> Any:
        place = {"name": self.name, "aliases": [aliases] if isinstance(aliases, str) else list(aliases)}
        return calls.create({"templateID": template, "privateNetwork": place, **fields})

    def _forking(
        self, count: int, timeout: int | None, spread: bool, metadata: Pairs | None, envs: Pairs | None
    ) -> Any:
        pairs = {"metadata": dict(metadata or {}), "envVars": dict(envs or {})}
        order = {"count": count, "timeout": timeout, "spread": spread, **pairs}
        return calls.on_network("POST", self.name, "fork", order)

    def _add(self, made: dict[str, Any]) -> Member:
        self.members.append(member := self._kind(**replies.options(made, self._opts)))
        for interface in made["privateNetwork"]["interfaces"]:
            self._by_alias |= dict.fromkeys(interface["aliases"], member)
        return member

    def _found(self, network: dict[str, Any]) -> Self:
        self.members, self._by_alias = [], {}
        for member in network["members"]:
            self._add(member)
        return self

    def _copies(self, results: list[dict[str, Any]]) -> list[Self | Exception]:
        return [
            type(self)(it["network"]["name"], **self._opts)._found(it["network"])
            if "network" in it
            else replies.failure(it["error"])
            for it in results
        ]


class Network(_Network[Sandbox]):
    """The end of a `with` block ends every member, and raises `PlatformFault` if the platform broke one."""

    _kind = Sandbox

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.kill()
        if isinstance(error, Exception | None) and not isinstance(error, PlatformFault):
            self.check()

    def create(self, template: str = "base", aliases: str | Sequence[str] = (), **fields: object) -> Sandbox:
        """Starts a member. `fields` are those of `POST /v2/sandboxes`, such as `timeout` and `envVars`."""
        return self._add(self._perform(self._creation(template, aliases, fields)))

    def pause(self, *, durable: bool = False) -> None:
        self._perform(calls.on_network("POST", self.name, "pause", {"durable": durable}))

    def resume(self, timeout: int | None = None) -> Self:
        """Resumes the members that are paused, and finds all of them."""
        return self._found(self._perform(calls.on_network("POST", self.name, "resume", {"timeout": timeout})))

    def fork(
        self,
        count: int = 1,
        *,
        timeout: int | None = None,
        spread: bool = False,
        metadata: Pairs | None = None,
        envs: Pairs | None = None,
    ) -> list[Self | Exception]:
        """Copies all members at one instant, with their connections. Gives a network or an error for each."""
        return self._copies(self._perform(self._forking(count, timeout, spread, metadata, envs)))

    def kill(self) -> None:
        with contextlib.suppress(e2b.NotFoundException):
            self._perform(calls.on_network("DELETE", self.name))

    def check(self) -> None:
        """Raises PlatformFault if the rollout must be masked."""
        for member in self.members:
            member.check()

    def _perform(self, call: calls.Call[Any]) -> Any:
        try:
            return Sandbox._perform(call, **self._opts)
        except e2b.SandboxException:
            self.check()
            raise


class AsyncNetwork(_Network[AsyncSandbox]):
    """As `Network`."""

    _kind = AsyncSandbox

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.kill()
        if isinstance(error, Exception | None) and not isinstance(error, PlatformFault):
            await self.check()

    async def create(
        self, template: str = "base", aliases: str | Sequence[str] = (), **fields: object
    ) -> AsyncSandbox:
        return self._add(await self._perform(self._creation(template, aliases, fields)))

    async def pause(self, *, durable: bool = False) -> None:
        await self._perform(calls.on_network("POST", self.name, "pause", {"durable": durable}))

    async def resume(self, timeout: int | None = None) -> Self:
        call = calls.on_network("POST", self.name, "resume", {"timeout": timeout})
        return self._found(await self._perform(call))

    async def fork(
        self,
        count: int = 1,
        *,
        timeout: int | None = None,
        spread: bool = False,
        metadata: Pairs | None = None,
        envs: Pairs | None = None,
    ) -> list[Self | Exception]:
        return self._copies(await self._perform(self._forking(count, timeout, spread, metadata, envs)))

    async def kill(self) -> None:
        with contextlib.suppress(e2b.NotFoundException):
            await self._perform(calls.on_network("DELETE", self.name))

    async def check(self) -> None:
        for member in self.members:
            await member.check()

    async def _perform(self, call: calls.Call[Any]) -> Any:
        try:
            return await AsyncSandbox._perform(call, **self._opts)
        except e2b.SandboxException:
            await self.check()
            raise
