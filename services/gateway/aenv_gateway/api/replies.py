"""The bodies of replies, made from the scheduler's messages.

The SDKs tell null from absent: a field that may be left out is `Omitted`, and any other is always there.
"""

import json
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, TypeVar

from google.protobuf.timestamp_pb2 import Timestamp
from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from aenv_core import rpc
from aenv_core.guest import ENVD_VERSION
from aenv_core.sandboxes import reason_name
from aenv_core.v1 import sandbox_pb2, scheduler_pb2
from aenv_gateway.api.requests import FOREVER_SECONDS
from aenv_gateway.errors import HttpError
from aenv_gateway.proxy.target import CLIENT_ID

T = TypeVar("T")
Omitted = Annotated[T | None, Field(exclude_if=lambda value: value is None)]


def _e2b_name(field: str) -> str:
    name = to_camel(field)
    return name[:-1] + name[-1].upper() if name.endswith(("Id", "Mb")) else name


def _time(stamp: Timestamp) -> datetime:
    return stamp.ToDatetime(UTC)


def _reason(reason: sandbox_pb2.EndReason.ValueType) -> str | None:
    return reason_name(reason) if reason else None


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=_e2b_name, validate_by_name=True)


class Error(Model):
    code: int
    message: str

    @classmethod
    def of(cls, failure: sandbox_pb2.Failure) -> Self:
        error = HttpError.of(rpc.from_failure(failure))
        return cls(code=error.status, message=str(error))


class Interface(Model):
    subnet: str
    address: str
    aliases: list[str]


class Membership(Model):
    name: str
    interfaces: list[Interface]

    @classmethod
    def of(cls, membership: sandbox_pb2.Membership) -> Self:
        interfaces = [
            Interface(subnet=it.subnet, address=it.address, aliases=list(it.aliases))
            for it in membership.interfaces
        ]
        return cls(name=membership.network, interfaces=interfaces)


class Identity(Model):
    sandbox_id: str
    template_id: str
    client_id: str
    envd_version: str
    alias: str = Field(description="The name that it was created from.")
    private_network: Omitted[Membership]


class Sandbox(Identity):
    # Without a domain the SDKs would send commands and tokens to their vendor's.
    domain: str
    envd_access_token: Omitted[str]
    traffic_access_token: Omitted[str]

    @classmethod
    def of(cls, sandbox: sandbox_pb2.Sandbox, domain: str) -> Self:
        return cls(**_identity(sandbox), **_access(sandbox, domain))


class ListedSandbox(Identity):
    state: Literal["running", "paused", "ended"]
    started_at: datetime
    end_at: datetime
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    metadata: dict[str, str]
    paused_retention_seconds: int | None
    expires_at: datetime | None
    parent_id: Omitted[str] = Field(description="The sandbox that it was forked from.")
    end_reason: Omitted[str] = Field(description="Why it ended, such as `killed` or `node_lost`.")

    @classmethod
    def listing(cls, sandbox: sandbox_pb2.Sandbox) -> Self:
        return cls(**_identity(sandbox), **_summary(sandbox))


class NetworkInfo(Model):
    allow_out: Omitted[list[str]]
    deny_out: Omitted[list[str]]
    allow_public_traffic: bool
    mask_request_host: Omitted[str]


class Lifecycle(Model):
    on_timeout: Literal["kill", "pause"]
    auto_resume: bool


class SandboxDetail(ListedSandbox):
    domain: str
    envd_access_token: Omitted[str]
    traffic_access_token: Omitted[str]
    allow_internet_access: bool
    network: NetworkInfo
    lifecycle: Lifecycle
    pause_mode: Omitted[Literal["full", "filesystem"]]
    node_id: str
    runtime: str = Field(description="`firecracker` or `container`.")
    durable: bool = Field(description="It is paused and in the store, so it outlives its node.")
    frozen_because: Omitted[str] = Field(description="Why it is paused in place, and not captured.")

    @classmethod
    def of(cls, sandbox: sandbox_pb2.Sandbox, domain: str) -> Self:
        spec, status = sandbox.spec, sandbox.status
        paused = status.state == sandbox_pb2.SANDBOX_STATE_PAUSED
        return cls(
            **_identity(sandbox),
            **_summary(sandbox),
            **_access(sandbox, domain),
            allow_internet_access=not spec.egress.deny_all,
            network=NetworkInfo(
                allow_out=list(spec.egress.allow) or None,
                deny_out=list(spec.egress.deny) or None,
                allow_public_traffic=not spec.private_traffic,
                mask_request_host=spec.request_host or None,
            ),
            lifecycle=Lifecycle(
                on_timeout="kill" if spec.on_expiry == sandbox_pb2.EXPIRY_KILL else "pause",
                auto_resume=spec.auto_resume,
            ),
            pause_mode=("filesystem" if status.disk_only else "full") if paused else None,
            node_id=sandbox.node_id,
            runtime=status.runtime.name,
            durable=paused and bool(status.durable_manifest),
            frozen_because=status.frozen_because if paused and status.frozen_because else None,
        )


def _identity(sandbox: sandbox_pb2.Sandbox) -> dict[str, Any]:
    membership = sandbox.spec.private_network
    return {
        "private_network": Membership.of(membership) if membership.network else None,
        "sandbox_id": sandbox.id,
        "template_id": sandbox.template_id,
        "client_id": CLIENT_ID,
        "envd_version": ENVD_VERSION,
        "alias": sandbox.spec.template.partition(":")[0],
    }


def _access(sandbox: sandbox_pb2.Sandbox, domain: str) -> dict[str, Any]:
    """A sandbox with public ports has a traffic token too, for the code interpreter's contexts."""
    secure = not sandbox.spec.open_envd
    return {
        "domain": domain,
        "envd_access_token": sandbox.access_token if secure else None,
        "traffic_access_token": sandbox.traffic_token if secure or sandbox.spec.private_traffic else None,
    }


def _summary(sandbox: sandbox_pb2.Sandbox) -> dict[str, Any]:
    spec, status = sandbox.spec, sandbox.status
    paused = status.state == sandbox_pb2.SANDBOX_STATE_PAUSED
    ended = status.state == sandbox_pb2.SANDBOX_STATE_ENDED
    kept_forever = spec.retention_seconds >= FOREVER_SECONDS
    expires = paused and sandbox.HasField("expires_at") and not kept_forever
    return {
        "state": "ended" if ended else "paused" if paused else "running",
        "started_at": _time(status.started_at if status.HasField("started_at") else status.stopped_at),
        "end_at": _time(status.stopped_at if paused or ended else status.deadline),
        "end_reason": _reason(status.end_reason),
        "cpu_count": spec.resources.cpu_count,
        "memory_mb": spec.resources.memory_mib,
        "disk_size_mb": spec.resources.disk_mib,
        "metadata": dict(spec.metadata),
        "paused_retention_seconds": None if kept_forever else spec.retention_seconds,
        "expires_at": _time(sandbox.expires_at) if expires else None,
        "parent_id": sandbox.parent_id or None,
    }


class ForkResult(Model):
    """Has one of its two fields."""

    sandbox: Omitted[Sandbox] = None
    error: Omitted[Error] = None


class PrivateNetwork(Model):
    name: str
    members: list[SandboxDetail]

    @classmethod
    def of(cls, network: scheduler_pb2.Network, domain: str) -> Self:
        return cls(name=network.name, members=[SandboxDetail.of(it, domain) for it in network.members])


class NetworkForkResult(Model):
    """Has one of its two fields."""

    network: Omitted[PrivateNetwork] = None
    error: Omitted[Error] = None


class Snapshot(Model):
    snapshot_id: str
    names: list[str]
    sandbox_id: str
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    memory: bool
    durable: bool
    created_at: datetime
    updated_at: datetime
    metadata: dict[str, str]
    expires_at: datetime | None

    @classmethod
    def of(cls, snapshot: scheduler_pb2.Snapshot) -> Self:
        return cls(
            snapshot_id=snapshot.id,
            names=list(snapshot.names),
            sandbox_id=snapshot.sandbox_id,
            cpu_count=snapshot.resources.cpu_count,
            memory_mb=snapshot.resources.memory_mib,
            disk_size_mb=snapshot.resources.disk_mib,
            memory=not snapshot.disk_only,
            durable=snapshot.durable,
            created_at=_time(snapshot.created_at),
            updated_at=_time(snapshot.created_at),
            metadata=dict(snapshot.metadata),
            expires_at=_time(snapshot.expires_at) if snapshot.HasField("expires_at") else None,
        )


class Deleted(Model):
    deleted: int


class Metric(Model):
    """Sizes are in bytes."""

    timestamp: datetime
    timestamp_unix: int
    cpu_count: int
    cpu_used_pct: float
    mem_used: int
    mem_total: int
    mem_cache: int
    disk_used: int
    disk_total: int
    oom_kills: int = Field(description="Processes killed at its memory limit, since it last started.")
    thrashing: bool = Field(description="It is at its memory limit, and mostly reads back what it dropped.")

    @classmethod
    def of(cls, metric: sandbox_pb2.Metric) -> Self:
        return cls(
            timestamp=_time(metric.time),
            timestamp_unix=metric.time.seconds,
            cpu_count=metric.cpu_count,
            cpu_used_pct=metric.cpu_used_percent,
            mem_used=metric.memory_used_bytes,
            mem_total=metric.memory_total_bytes,
            mem_cache=metric.memory_cache_bytes,
            disk_used=metric.disk_used_bytes,
            disk_total=metric.disk_total_bytes,
            oom_kills=metric.oom_kills,
            thrashing=metric.thrashing,
        )


class LogLine(Model):
    timestamp: datetime
    line: str = Field(description="JSON with `level`, `logger` and `message`.")


class LogEntry(Model):
    timestamp: datetime
    level: str
    message: str
    fields: dict[str, str]


class Logs(Model):
    """The same entries in two forms."""

    logs: list[LogLine]
    log_entries: list[LogEntry]

    @classmethod
    def of(cls, response: sandbox_pb2.GetLogsResponse) -> Self:
        logs = cls(logs=[], log_entries=[])
        for entry in response.entries:
            when, fields = _time(entry.time), {"logger": entry.source}
            level = entry.level if entry.level in ("debug", "warn", "error") else "info"
            line = json.dumps({"level": level, **fields, "message": entry.message})
            logs.logs.append(LogLine(timestamp=when, line=line))
            logs.log_entries.append(
                LogEntry(timestamp=when, level=level, message=entry.message, fields=fields)
            )
        return logs


class Event(Model):
    time: datetime
    type: str = Field(
        description="`created`, `paused`, `resumed`, `rolled_back`, `memory_lost`, `delayed`, `starved`, "
        "`interrupted`, `peer_fault`, `oom_kill`, `thrashing`, `exited` or `ended`."
    )
    node_id: str
    reason: Omitted[str] = Field(description="Why it ended, such as `killed` or `node_lost`.")
    platform_fault: bool = Field(description="The platform broke it: mask the sample, do not score it.")
    detail: str

    @classmethod
    def of(cls, event: scheduler_pb2.Event) -> Self:
        return cls(
            time=_time(event.time),
            type=scheduler_pb2.EventType.Name(event.type).removeprefix("EVENT_TYPE_").lower(),
            node_id=event.node_id,
            reason=_reason(event.reason),
            platform_fault=event.platform_fault,
            detail=event.detail,
        )


class Capacity(Model):
    cpu_count: int
    memory_mb: int
    sandboxes: int


class Node(Model):
    id: str
    service_instance_id: str
    version: str
    status: Literal["ready", "draining", "unhealthy"]
    runtime: str
    runtime_version: str
    cpu: str
    capacity: Capacity = Field(description="What it may promise to sandboxes, overcommit included.")
    promised: Capacity
    sandbox_count: int
    sandbox_starting_count: int
    sandbox_paused_count: int
    shortage: Omitted[str] = Field(description="Why it takes no starts now.")

    @classmethod
    def of(cls, node: scheduler_pb2.Node) -> Self:
        info = node.info
        capacity, promised = (
            Capacity(cpu_count=each.cpu_count, memory_mb=each.memory_mib, sandboxes=each.sandboxes)
            for each in (info.capacity, node.promised)
        )
        return cls(
            id=info.id,
            service_instance_id=info.instance_id,
            version=info.version,
            status=("draining" if info.stopping or node.draining else "ready") if node.alive else "unhealthy",
            runtime=info.runtime.name,
            runtime_version=info.runtime.version,
            cpu=info.runtime.cpu,
            capacity=capacity,
            promised=promised,
            sandbox_count=node.running_count,
            sandbox_starting_count=node.starting_count,
            sandbox_paused_count=node.paused_count,
            shortage=info.shortage or None,
        )
