"""A file for each sandbox, from which the next nodelet carries on."""

from pathlib import Path

import structlog
from google.protobuf.message import DecodeError

from aenv_core.errors import Unsupported
from aenv_core.files import write_atomically
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.sandbox_pb2 import RuntimeInfo
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests.guest import now_ms

log = structlog.get_logger()

FORMAT_VERSION = 1


class Records:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True, mode=0o700)
        self.folder = folder

    def load(self) -> list[SandboxRecord]:
        records = []
        for path in sorted(self.folder.iterdir()):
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
        return records

    def save(self, record: SandboxRecord) -> None:
        record.format_version = FORMAT_VERSION
        write_atomically(self.folder / record.sandbox.id, record.SerializeToString())

    def delete(self, sandbox_id: str) -> None:
        if (path := self.folder / sandbox_id).exists():
            path.unlink()


def mark_started(record: SandboxRecord, cell_id: str, timeout_seconds: int, runtime: RuntimeInfo) -> None:
    record.cell_id = cell_id
    record.ClearField("paused")
    status = record.sandbox.status
    status.started_at.GetCurrentTime()
    status.deadline.FromNanoseconds(status.started_at.ToNanoseconds() + timeout_seconds * 10**9)
    status.runtime.CopyFrom(runtime)
    status.ClearField("stopped_at")
    status.disk_only, status.frozen_because, status.memory_lost_because = False, "", ""


def mark_stopped(record: SandboxRecord) -> None:
    """The capture of a frozen sandbox belongs to the pause that froze it, and keeps that time."""
    status = record.sandbox.status
    if not (status.frozen_because and record.HasField("paused")):
        status.stopped_at.GetCurrentTime()
    record.cell_id = status.frozen_because = ""


def hibernated_until_now(record: SandboxRecord) -> Manifest:
    """Its capture, owing the guest the time that has passed since."""
    manifest = Manifest()
    manifest.CopyFrom(record.paused)
    if since := manifest.machine.captured_at_ms:
        manifest.machine.lag_ms = max(now_ms() - since, 0)
    return manifest
