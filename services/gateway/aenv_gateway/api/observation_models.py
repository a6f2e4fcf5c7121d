"""The replies that tell what sandboxes did, and how the cluster fares."""

import uuid
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from aenv_core.errors import InvalidArgument
from aenv_core.v1 import history_pb2, scheduler_pb2
from aenv_gateway.api import replies
from aenv_gateway.api.replies import Model, Omitted

_PREFIX = "sandbox.lifecycle."
_NAMES = {
    number: name.removeprefix("EVENT_TYPE_").lower().replace("ended", "killed")
    for name, number in scheduler_pb2.EventType.items()
    if number
}
# E2B has these two as well. As filters they match nothing.
_TYPES = {name: number for number, name in _NAMES.items()} | dict.fromkeys(
    ("updated", "checkpointed"), scheduler_pb2.EVENT_TYPE_UNSPECIFIED
)


class Command(Model):
    sandbox_id: str
    parent_id: Omitted[str] = Field(description="The sandbox whose commands came before this sandbox's.")
    command: str = Field(description="As its user wrote it.")
    user: str
    cwd: str
    terminal: bool
    pid: int | None = Field(description="Null if it never started.")
    started_at: datetime
    ended_at: datetime | None
    exit_code: int | None = Field(description="-1 after a signal. Null while it runs, or if that is unknown.")
    error: Omitted[str] = Field(description="Why it failed, or has no exit code.")
    stdout: str = Field(description="The last 2 KiB, with ${NAME} in place of a variable's value.")
    stderr: str
    truncated: bool = Field(description="It wrote more than that.")

    @classmethod
    def of(cls, command: history_pb2.Command, parent_id: str | None) -> Self:
        return cls(
            sandbox_id=command.sandbox_id,
            parent_id=parent_id,
            command=command.command,
            user=command.user,
            cwd=command.cwd,
            terminal=command.terminal,
            pid=command.pid or None,
            started_at=command.started_at.ToDatetime(UTC),
            ended_at=command.ended_at.ToDatetime(UTC) if command.HasField("ended_at") else None,
            exit_code=command.exit_code if command.HasField("exit_code") else None,
            error=command.error or None,
            stdout=command.stdout,
            stderr=command.stderr,
            truncated=command.truncated,
        )


class Change(Model):
    path: str
    kind: str = Field(description="`added`, `modified` or `deleted`.")
    type: str = Field(description="`file`, `dir`, `symlink` or `other`.")

    @classmethod
    def of(cls, change: history_pb2.Change) -> Self:
        kind = history_pb2.Change.Kind.Name(change.kind).removeprefix("KIND_").lower()
        return cls(path=change.path, kind=kind, type=change.type)


class LatestMetrics(Model):
    sandboxes: dict[str, replies.Metric]


class LifecycleEvent(BaseModel):
    """E2B's form, which spells `Id` in its own way."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)

    version: Literal["v1"] = "v1"
    id: uuid.UUID
    type: str = Field(description="`sandbox.lifecycle.` and the event's type, with `killed` for `ended`.")
    timestamp: datetime
    sandbox_id: str
    sandbox_template_id: str
    sandbox_execution_id: uuid.UUID = Field(description="Changes with each resume.")
    sandbox_build_id: str = Field("", description="Not kept.")
    sandbox_team_id: str = Field("", description="Not kept.")
    event_data: dict[str, Any] = Field(description="`sandbox_metadata`, `node_id`, `detail` and `reason`.")
    platform_fault: bool
    position: int = Field(description="Its place in the cluster's stream, for `after`.")

    @classmethod
    def of(cls, event: scheduler_pb2.Event) -> Self:
        plain = replies.Event.of(event)
        data = plain.model_dump(include={"node_id", "detail", "reason"})
        return cls(
            id=uuid.uuid5(uuid.NAMESPACE_OID, f"{event.sandbox_id} event {event.position}"),
            type=_PREFIX + _NAMES[event.type],
            timestamp=plain.time,
            sandbox_id=event.sandbox_id,
            sandbox_template_id=event.template_id,
            sandbox_execution_id=uuid.uuid5(uuid.NAMESPACE_OID, f"{event.sandbox_id} epoch {event.epoch}"),
            event_data={"sandbox_metadata": dict(event.metadata), **data},
            platform_fault=event.platform_fault,
            position=event.position,
        )


def event_type(text: str) -> scheduler_pb2.EventType.ValueType:
    if (found := _TYPES.get(text.removeprefix(_PREFIX).replace("ended", "killed"))) is None:
        raise InvalidArgument(f"there are no events of the type {text[:80]!r}: expected {', '.join(_TYPES)}")
    return found


class Latency(Model):
    """In milliseconds, each within 10%."""

    count: int
    p50: float
    p95: float
    p99: float


class Period(Model):
    start: datetime
    seconds: int
    running: int = Field(description="At its end.")
    paused: int
    started: int
    ended: dict[str, int] = Field(description="By reason.")
    faulted: int = Field(description="How many of those that ended had met a platform fault.")
    latencies: dict[str, Latency] = Field(description="In the scheduler, by call, of those that succeeded.")

    @classmethod
    def of(cls, period: scheduler_pb2.Overview.Period) -> Self:
        def latency(it: scheduler_pb2.Overview.Latency) -> Latency:
            p50, p95, p99 = (round(seconds * 1000, 1) for seconds in (it.p50, it.p95, it.p99))
            return Latency(count=it.count, p50=p50, p95=p95, p99=p99)

        return cls(
            start=period.start.ToDatetime(UTC),
            seconds=period.seconds,
            running=period.running,
            paused=period.paused,
            started=period.started,
            ended=dict(sorted(period.ended.items())),
            faulted=period.faulted,
            latencies={call: latency(it) for call, it in sorted(period.latencies.items())},
        )


class Heavy(Model):
    sandbox_id: str
    node_id: str
    template: str
    metadata: dict[str, str]
    metric: replies.Metric


class Overview(Model):
    nodes: list[replies.Node]
    periods: list[Period] = Field(description="Oldest first. The last is still under way.")
    total: Period
    starts_per_second: float = Field(description="Over the last 10 to 15 seconds.")
    heaviest: list[Heavy] = Field(description="The ten that use most memory, and the ten that use most CPU.")

    @classmethod
    def of(cls, overview: scheduler_pb2.Overview) -> Self:
        return cls(
            nodes=list(map(replies.Node.of, overview.nodes)),
            periods=list(map(Period.of, overview.periods)),
            total=Period.of(overview.total),
            starts_per_second=round(overview.starts_per_second, 2),
            heaviest=[
                Heavy(
                    sandbox_id=it.sandbox_id,
                    node_id=it.node_id,
                    template=it.template,
                    metadata=dict(it.metadata),
                    metric=replies.Metric.of(it.metric),
                )
                for it in overview.heaviest
            ],
        )
