"""A record for each sandbox, in a file from which the next nodelet carries on, and how moves change it."""

from pathlib import Path

import structlog
from google.protobuf.message import DecodeError

from aenv_core.errors import AenvError, Uncapturable, Unsupported
from aenv_core.files import write_atomically
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.sandbox_pb2 import (
    SANDBOX_STATE_STARTING,
    EndReason,
    Notice,
    RuntimeInfo,
    Sandbox,
    SandboxStatus,
)
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests.guest import now_ms

log = structlog.get_logger()

FORMAT_VERSION = 1


class Records:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True, mode=0o700)
        self.folder = folder

    def load(self) -> list[SandboxRecord]:
        """In the order in which they last stopped."""
        records = []
        for path in self.folder.iterdir():
            try:
                record = SandboxRecord.FromString(path.read_bytes())
            except DecodeError:
                record = SandboxRecord()
            if record.format_version > FORMAT_VERSION:
                raise Unsupported(f"{path} has format {record.format_version}: it needs a newer aenv")
            if record.sandbox.id == path.name:
                records.append(record)
            else:
                # A draft, or what the host's crash left. The scheduler finds out that it is missing.
                log.warning("dropping a record that is not whole", path=str(path))
                path.unlink()
        return sorted(records, key=lambda record: record.sandbox.status.stopped_at.seconds)

    def save(self, record: SandboxRecord) -> None:
        record.format_version = FORMAT_VERSION
        write_atomically(self.folder / record.sandbox.id, record.SerializeToString())

    def delete(self, sandbox_id: str) -> None:
        if (path := self.folder / sandbox_id).exists():
            path.unlink()


def first(sandbox: Sandbox) -> SandboxRecord:
    record = SandboxRecord(sandbox=sandbox)
    status = SandboxStatus(sandbox_id=sandbox.id, epoch=sandbox.status.epoch, state=SANDBOX_STATE_STARTING)
    # Those from earlier nodes, for a scheduler that has lost its events.
    status.notices.extend(sandbox.status.notices)
    record.sandbox.status.CopyFrom(status)
    return record


def mark_started(record: SandboxRecord, cell_id: str, timeout_seconds: int, runtime: RuntimeInfo) -> None:
    record.cell_id = cell_id
    record.ClearField("paused")
    status = record.sandbox.status
    status.started_at.GetCurrentTime()
    status.deadline.FromNanoseconds(status.started_at.ToNanoseconds() + timeout_seconds * 10**9)
    status.runtime.CopyFrom(runtime)
    status.ClearField("stopped_at")
    status.disk_only, status.frozen_because, status.memory_lost_because = False, "", ""


def mark_epoch(record: SandboxRecord, sandbox: Sandbox) -> None:
    """Takes the scheduler's description, but keeps the node's own status."""
    status = SandboxStatus()
    status.CopyFrom(record.sandbox.status)
    status.epoch, status.revision, status.durable_manifest = sandbox.status.epoch, 0, ""
    record.sandbox.CopyFrom(sandbox)
    record.sandbox.status.CopyFrom(status)


def mark_paused(record: SandboxRecord, disk_only: bool) -> None:
    record.sandbox.status.stopped_at.GetCurrentTime()
    record.sandbox.status.disk_only = disk_only


def mark_uncaptured(record: SandboxRecord, cause: AenvError) -> None:
    record.sandbox.status.frozen_because = str(cause)
    record.retry_capture = not isinstance(cause, Uncapturable)


def mark_captured(record: SandboxRecord, manifest: Manifest, disk_only: bool, loss: str) -> None:
    status = record.sandbox.status
    record.paused.CopyFrom(manifest)
    if record.origin.disk.layers:
        record.paused.origin.CopyFrom(record.origin)
    record.ClearField("origin")
    record.cell_id = status.frozen_because = ""
    status.disk_only, status.memory_lost_because = disk_only, loss


def mark_ended(record: SandboxRecord, reason: EndReason.ValueType, detail: str) -> None:
    status = record.sandbox.status
    status.stopped_at.GetCurrentTime()
    record.ClearField("paused")
    record.ClearField("origin")
    record.cell_id = status.frozen_because = ""
    status.end_reason, status.end_detail = reason, detail


def mark_notice(record: SandboxRecord, kind: Notice.Kind.ValueType, detail: str) -> None:
    notices = record.sandbox.status.notices
    notice = next((it for it in notices if it.kind == kind), None) or notices.add(kind=kind)
    notice.time.GetCurrentTime()
    notice.detail = detail


def paused_ref(sandbox_id: str, epoch: int) -> str:
    """The store's name for the state in which the sandbox was paused in that epoch."""
    return f"paused/{sandbox_id}/{epoch}"


def hibernated_until_now(record: SandboxRecord) -> Manifest:
    """Its capture, owing the guest the time that has passed since."""
    manifest = Manifest()
    manifest.CopyFrom(record.paused)
    if since := manifest.machine.captured_at_ms:
        manifest.machine.lag_ms = max(now_ms() - since, 0)
    return manifest
