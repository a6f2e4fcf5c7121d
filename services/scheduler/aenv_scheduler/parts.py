"""The parts of one scheduler that its operations share."""

from typing import TYPE_CHECKING

from aenv_core.config import Settings
from aenv_scheduler.admission import Admission
from aenv_scheduler.claims import Claims
from aenv_scheduler.db.database import Database
from aenv_scheduler.directory import Directory
from aenv_scheduler.fleet import Fleet
from aenv_scheduler.images import Images
from aenv_scheduler.receipts import Receipts
from aenv_scheduler.templates import Templates
from aenv_scheduler.timing import Timing

if TYPE_CHECKING:
    from aenv_core.v1.store_pb2_grpc import StoreStub


class Parts:
    def __init__(self, settings: Settings, token: str, database: Database, store: "StoreStub") -> None:
        self.default_retention = settings.scheduler.retention_seconds
        self.database = database
        self.store = store
        self.timing = Timing(settings)
        self.fleet = Fleet(database, token, self.timing)
        self.directory = Directory(database, self.fleet, self.timing)
        self.admission = Admission(self.fleet, self.timing)
        self.claims = Claims(database, self.timing)
        self.receipts = Receipts(database, self.claims, self.timing)
        self.templates = Templates(store, self.timing)
        self.images = Images(settings.images, store, self.fleet, self.timing)
