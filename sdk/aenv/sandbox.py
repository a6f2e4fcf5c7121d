"""`Sandbox`: E2B's, with what aenv adds. `async_sandbox` is its twin."""

import builtins
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack, overload

import e2b
from e2b.connection_config import ApiParams, ConnectionConfig
from e2b.sandbox.main import SandboxOpts

from aenv import calls, guard, replies
from aenv.calls import ChildPairs, Pairs
from aenv.cluster import OnCluster
from aenv.faults import PlatformFault
from aenv.records import Change, Command, Event

T = TypeVar("T")


class Sandbox(OnCluster, e2b.Sandbox):
    """A call that the platform breaks raises `PlatformFault`, and so does the end of a `with` block."""

    def __init__(self, **opts: Unpack[SandboxOpts]) -> None:
        super().__init__(**opts)
        self._judge = guard.watch_over(self, _WITH_TWO_FORMS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.kill()
        if isinstance(error, Exception | None) and not isinstance(error, PlatformFault):
            self.check()

    @classmethod
    def create_from(cls, order: Mapping[str, object], **opts: Unpack[ApiParams]) -> Self:
        """Creates a sandbox from a body of `POST /v2/sandboxes`, for fields that `create` lacks."""
        params = cls._resolve_api_params(**opts)
        return cls(**replies.options(cls._perform(calls.create(order), **params), params))

    @overload  # type: ignore[misc]
    def fork(
        self,
        timeout: int | None = None,
        count: int | None = None,
        *,
        spread: bool = False,
        metadata: ChildPairs = None,
        envs: ChildPairs = None,
        **opts: Unpack[ApiParams],
    ) -> builtins.list[Self | Exception]: ...

    @overload
    @staticmethod
    def fork(
        sandbox_id: str,
        timeout: int | None = None,
        count: int | None = None,
        logger: logging.Logger | None = None,
        *,
        spread: bool = False,
        metadata: ChildPairs = None,
        envs: ChildPairs = None,
        **opts: Unpack[ApiParams],
    ) -> "builtins.list[Sandbox | Exception]": ...

    @guard.with_class_form("_cls_fork_sandbox")  # type: ignore[misc]
    def fork(self, *arguments: Any, **options: Any) -> Any:
        """Copies the sandbox with its memory, up to 128 times. Gives a sandbox or an error for each child.

        `metadata` and `envs` are laid over the parent's: one mapping for all children, or a list with one for
        each. With `spread` the children start on any node.
        """
        options |= self.connection_config.get_api_params(**options)
        return self._fork(self.sandbox_id, *arguments, **options)

    def checkpoint(
        self,
        name: str | None = None,
        *,
        metadata: Pairs | None = None,
        retention: int | None = None,
        durable: bool = False,
        **opts: Unpack[ApiParams],
    ) -> e2b.SnapshotInfo:
        """Takes a snapshot, to be kept for `retention` seconds. It waits for the store only if `durable`."""
        return self._ask(calls.checkpoint(self.sandbox_id, name, metadata, retention, durable), opts)

    def rollback(self, snapshot: e2b.SnapshotInfo | str, **opts: Unpack[ApiParams]) -> None:
        """Returns the sandbox to a snapshot or template. This object keeps working."""
        self._ask(calls.rollback(self.sandbox_id, snapshot), opts)

    def check(self) -> builtins.list[Event]:
        """Raises PlatformFault if the rollout must be masked, and otherwise gives its events."""
        return self._judge.check()

    def events(self, **opts: Unpack[ApiParams]) -> builtins.list[Event]:
        """What has happened to the sandbox, oldest first, platform faults included."""
        return self._perform(calls.events(self.sandbox_id), **self.connection_config.get_api_params(**opts))

    def history(self, *, inherited: bool = False, **opts: Unpack[ApiParams]) -> builtins.list[Command]:
        """The commands that it ran, oldest first. With `inherited`, its ancestors' come before them."""
        return self._ask(calls.history(self.sandbox_id, inherited), opts)

    def changes(
        self, path: str = "/", *, since: e2b.SnapshotInfo | str | None = None, **opts: Unpack[ApiParams]
    ) -> builtins.list[Change]:
        """The files under `path` that have changed since it was created or forked, or since a snapshot."""
        return self._ask(calls.changes(self.sandbox_id, path, since), opts)

    @classmethod
    def kill_all(cls, metadata: Pairs, **opts: Unpack[ApiParams]) -> int:
        """Ends every running or paused sandbox that has all these pairs, and says how many."""
        return cls._perform(calls.delete_all("sandboxes", metadata), **opts)

    @classmethod
    def delete_snapshots(cls, metadata: Pairs, **opts: Unpack[ApiParams]) -> int:
        """Deletes every snapshot that has all these pairs, and says how many."""
        return cls._perform(calls.delete_all("snapshots", metadata), **opts)

    @classmethod
    def watch_events(
        cls,
        metadata: Pairs | None = None,
        *,
        types: Sequence[str] = (),
        after: int | None = None,
        **opts: Unpack[ApiParams],
    ) -> Iterator[Event]:
        """The events of all sandboxes that match, with no gap: from now on, or `after` a position."""
        config = ConnectionConfig(**cls._resolve_api_params(**opts))

        def follow(position: int) -> Iterator[Event]:
            while True:
                events, position = guard.patiently(calls.events_after(position, metadata, types), config)
                yield from events

        return follow(cls._perform(calls.position(), **opts) if after is None else after)

    @classmethod
    def _fork(
        cls,
        sandbox_id: str,
        timeout: int | None = None,
        count: int | None = None,
        logger: logging.Logger | None = None,
        *,
        spread: bool = False,
        metadata: ChildPairs = None,
        envs: ChildPairs = None,
        **opts: Unpack[ApiParams],
    ) -> builtins.list[Self | Exception]:
        params = cls._resolve_api_params(**opts)
        call = calls.fork(sandbox_id, timeout, count, spread, metadata, envs)
        return [
            cls(**replies.options(it["sandbox"], params, logger))
            if "sandbox" in it
            else replies.failure(it["error"])
            for it in call.perform(ConnectionConfig(logger=logger, **params))
        ]

    # E2B's name for `Sandbox.fork(id)`.
    _cls_fork_sandbox = _fork

    @classmethod
    def _perform(cls, call: calls.Call[T], **opts: Unpack[ApiParams]) -> T:
        config = ConnectionConfig(**cls._resolve_api_params(**opts))
        result: T = guard.Judge(lambda: config).call(call.perform, config)
        return result

    def _ask(self, call: calls.Call[T], opts: ApiParams) -> T:
        config = ConnectionConfig(**self.connection_config.get_api_params(**opts))
        result: T = self._judge.call(call.perform, config)
        return result


_WITH_TWO_FORMS = guard.judge_class_methods(Sandbox)
