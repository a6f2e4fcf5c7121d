"""The components of a scheduler, wired once and passed to each operation."""

from aenv_core.config import Settings
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_scheduler.admission import Admission
from aenv_scheduler.claims import Claims
from aenv_scheduler.db.database import Database
from aenv_scheduler.directory import Directory
from aenv_scheduler.fleet import Fleet
from aenv_scheduler.idempotency import IdempotencyKeys
from aenv_scheduler.images import Images
from aenv_scheduler.overview import Overviews
from aenv_scheduler.sandbox_refs import SandboxRefs
from aenv_scheduler.snapshot_refs import SnapshotRefs
from aenv_scheduler.templates import Templates
from aenv_scheduler.timeouts import Timeouts


class Dependencies:
    def __init__(self, settings: Settings, token: str, database: Database, store: StoreStub) -> None:
        self.default_retention = settings.scheduler.retention_seconds
        self.record_commands = settings.scheduler.record_commands
        self.database = database
        self.store = store
        self.timeouts = Timeouts(settings)
        self.fleet = Fleet(database, token, self.timeouts)
        self.directory = Directory(database, self.fleet, self.timeouts)
        self.admission = Admission(self.fleet, self.timeouts)
        self.claims = Claims(database, self.timeouts)
        self.idempotency_keys = IdempotencyKeys(database, self.claims, self.timeouts)
        self.templates = Templates(settings.sandbox, store, database, self.timeouts)
        self.snapshot_refs = SnapshotRefs(store, self.timeouts)
        self.sandbox_refs = SandboxRefs(store, self.templates, self.timeouts)
        self.images = Images(settings.images, store, self.fleet, self.timeouts)
        self.overviews = Overviews(database, self.fleet, self.timeouts)
