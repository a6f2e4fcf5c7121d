"""A file for each sandbox, from which the next nodelet carries on."""

from pathlib import Path

import structlog
from google.protobuf.message import DecodeError

from aenv_core.errors import Unsupported
from aenv_core.files import write_atomically
from aenv_core.v1.record_pb2 import SandboxRecord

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
