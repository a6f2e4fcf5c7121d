"""The directory's entry for a sandbox, and all of its state transitions. No I/O.

A node's status arrives twice, in replies and in reports, late and in any order, and a Start may have run
although its reply never came. So the entry keeps the desired state (`epoch`, `pending`, the sandbox's
`node_id`) apart from the observed (`holder`, `seen`). Until a node says that a resume has run, the paused
state stands as the fallback. From then on nothing can bring that state back.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from aenv_core.errors import NotFound
from aenv_core.sandboxes import reason_name
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_core.v1 import scheduler_pb2
from aenv_core.v1.nodelet_pb2 import Target
from aenv_core.v1.scheduler_pb2 import Event
from aenv_scheduler.placement import Usage

STARTING, RUNNING = pb.SANDBOX_STATE_STARTING, pb.SANDBOX_STATE_RUNNING
PAUSED, ENDED = pb.SANDBOX_STATE_PAUSED, pb.SANDBOX_STATE_ENDED
PLATFORM_FAULTS = (pb.END_REASON_NODE_LOST, pb.END_REASON_NODE_FAULT, pb.END_REASON_START_FAILED)
KEPT_AFTER_END_SECONDS = 86400
EVERY_EPOCH = 1 << 62
_NOTICE_EVENTS = {
    pb.Notice.KIND_DELAYED: scheduler_pb2.EVENT_TYPE_DELAYED,
    pb.Notice.KIND_STARVED: scheduler_pb2.EVENT_TYPE_STARVED,
    pb.Notice.KIND_OOM_KILL: scheduler_pb2.EVENT_TYPE_OOM_KILL,
    pb.Notice.KIND_THRASHING: scheduler_pb2.EVENT_TYPE_THRASHING,
    pb.Notice.KIND_INTERRUPTED: scheduler_pb2.EVENT_TYPE_INTERRUPTED,
    pb.Notice.KIND_EXITED: scheduler_pb2.EVENT_TYPE_EXITED,
}
_OUR_FAULT = (pb.Notice.KIND_STARVED, pb.Notice.KIND_INTERRUPTED)


class Notice(NamedTuple):
    """Tells a node to drop its copy under that epoch, or with epoch 0 to send a complete report."""

    node_id: str
    epoch: int


class Copy(NamedTuple):
    sandbox_id: str
    node_id: str
    epoch: int


class Pruning(NamedTuple):
    below: int
    keep: str = ""


@dataclass
class Entry:
    sandbox: pb.Sandbox
    # The highest epoch that was given out.
    epoch: int = 1
    # The id has not been handed to the creator, so nobody else may see the sandbox.
    unborn: bool = True
    # A Start was sent to `sandbox.node_id`, and its outcome is unknown.
    pending: bool = True
    # The operation that owns the entry, and when to check that the operation's scheduler is still alive.
    claim: str = ""
    claim_due: float = 0
    # The node with the latest state, and the (epoch, revision) of the last status taken from there.
    holder: str = ""
    seen: tuple[int, int] = (0, 0)
    # For a paused sandbox: the manifest, once the store has it, and the epoch of the capture.
    manifest: str = ""
    paused_epoch: int = 0
    # The claim of the drain that is moving the sandbox, and when to check on the drain.
    mover: str = ""
    move_due: float = 0

    # Side effects of the entry's changes. The directory writes these in the same transaction.
    events: list[Event] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    pruning: Pruning | None = None

    @classmethod
    def unseen(cls, sandbox: pb.Sandbox) -> "Entry":
        """For a sandbox that is about to be adopted."""
        entry = cls(pb.Sandbox(), epoch=0, pending=False)
        entry.sandbox.CopyFrom(sandbox)
        entry.status.CopyFrom(pb.SandboxStatus(sandbox_id=sandbox.id, state=STARTING))
        return entry

    @property
    def id(self) -> str:
        return self.sandbox.id

    @property
    def node_id(self) -> str:
        return self.sandbox.node_id

    @property
    def membership(self) -> pb.Membership:
        return self.sandbox.spec.private_network

    @property
    def network(self) -> str:
        return self.membership.network

    @property
    def status(self) -> pb.SandboxStatus:
        return self.sandbox.status

    @property
    def state(self) -> pb.SandboxState.ValueType:
        return STARTING if self.unborn and self.status.state != ENDED else self.status.state

    @property
    def target(self) -> Target:
        return Target(sandbox_id=self.id, epoch=self.status.epoch)

    @property
    def bound(self) -> bool:
        """Whether the sandbox depends on its node."""
        return self.state != ENDED and not (self.state == PAUSED and self.status.durable_manifest)

    @property
    def usage(self) -> Usage:
        size = self.sandbox.spec.resources
        if self.pending:
            return Usage(size.cpu_count, size.memory_mib, starting=1)
        if self.status.state == RUNNING:
            return Usage(size.cpu_count, size.memory_mib, running=1)
        return Usage(paused=int(self.status.state == PAUSED))

    @property
    def void_copies(self) -> list[Copy]:
        """Those that this transaction tells nodes to drop."""
        return [Copy(self.id, node_id, epoch) for node_id, epoch in self.notices if epoch]

    @property
    def due(self) -> float | None:
        """When the entry's claim, retention or history next runs out."""
        if self.claim:
            return self.claim_due
        if self.state == PAUSED:
            return self.sandbox.expires_at.ToNanoseconds() / 1e9
        if self.state == ENDED:
            return self.status.stopped_at.seconds + 1 + KEPT_AFTER_END_SECONDS
        return None

    def merge(self, node_id: str, status: pb.SandboxStatus) -> bool:
        """Takes a node's status if it is news. False if the node's copy is stale."""
        chosen = node_id == self.node_id and status.epoch >= self.epoch
        if self.state == ENDED or not (chosen or node_id == self.holder):
            if self.state == ENDED and status.durable_manifest:
                self.pruning = Pruning(EVERY_EPOCH)
            return False
        if status.state not in (RUNNING, PAUSED, ENDED) or (status.epoch, status.revision) <= self.seen:
            return True
        if self.status.state == status.state == PAUSED and status.stopped_at == self.status.stopped_at:
            if node_id == self.holder:
                self._restate_pause(status)
            return True
        if node_id != self.node_id:
            # The sandbox is moving from its durable state, so the old node's later changes are void.
            self.holder = ""
            return False
        if self.state == PAUSED and self.manifest and status.end_reason in PLATFORM_FAULTS:
            self.lose_copy(node_id, status.end_detail, status.stopped_at.seconds)
            return False
        self._accept(node_id, status)
        return True

    def adopt(self, node_id: str, sandbox: pb.Sandbox) -> bool:
        """As `merge`, for a directory that has missed changes, and so may never have given out the epoch."""
        status = sandbox.status
        if self.state != ENDED and status.epoch > self.epoch:
            if self.pending and self.node_id != node_id:
                self.notices.append(Notice(self.node_id, self.epoch))
            self.epoch, self.sandbox.node_id = status.epoch, node_id
            self.unborn = self.pending = False
            self.claim = self.mover = ""
            if status.stopped_at != self.status.stopped_at:
                self.manifest = ""  # it has run since, so that state is no fallback
        if self.state != ENDED and node_id == self.node_id and (status.epoch, status.revision) >= self.seen:
            retention = self.sandbox.spec.retention_seconds  # no node hears of a change to it
            self.sandbox.spec.CopyFrom(sandbox.spec)
            self.sandbox.spec.retention_seconds = retention
        return self.merge(node_id, status)

    def begin_resume(self, node_id: str) -> None:
        """A Start whose outcome is unknown is repeated as it was, so it cannot make a second copy."""
        if not self.pending:
            self.epoch += 1
            self.pending = True
            self.sandbox.node_id = node_id
        self.status.epoch, self.status.revision, self.status.durable_manifest = self.epoch, 0, ""

    def give_up_resume(self) -> None:
        if self.node_id != self.holder:
            self.notices.append(Notice(self.node_id, self.epoch))
        self.pending, self.claim = False, ""
        self.sandbox.node_id = self.holder
        self.status.durable_manifest = self.manifest

    def drop_claim(self, now: float) -> None:
        """For an operation that ended with an unknown outcome, or whose scheduler is gone."""
        self.claim = ""
        if self.state == STARTING:
            self.end(pb.END_REASON_START_FAILED, "its start was interrupted", now)
        elif self.pending:
            self.notices.append(Notice(self.node_id, 0))

    def lose_copy(self, node_id: str, detail: str, now: float) -> None:
        """For a node that is known not to have the sandbox."""
        if self.holder == node_id:
            self.holder = ""
        self.lose_node(detail, now)

    def lose_node(self, detail: str, now: float) -> None:
        if self.state != PAUSED or not self.manifest:
            self.end(pb.END_REASON_NODE_LOST, detail, now)
        elif self.pending:
            self.give_up_resume()
        else:
            self.sandbox.node_id = self.holder

    def set_retention(self, seconds: int) -> None:
        self.sandbox.spec.retention_seconds = seconds
        if self.status.state == PAUSED:
            self.sandbox.expires_at.CopyFrom(self.status.stopped_at)
            self.sandbox.expires_at.seconds += seconds
        else:
            self.sandbox.ClearField("expires_at")

    def end(self, reason: pb.EndReason.ValueType, detail: str, now: float) -> None:
        """Ends the sandbox without its node, which is told at its next report."""
        if self.state == ENDED:
            return
        if self.holder:
            self.notices.append(Notice(self.holder, self.seen[0]))
        if self.pending:
            self.notices.append(Notice(self.node_id, self.epoch))
        self.status.state, self.status.end_reason, self.status.end_detail = ENDED, reason, detail
        self.status.stopped_at.FromNanoseconds(int(now * 1e9))
        self._close()

    def kill(self, now: float, unasked: str = "") -> None:
        """`unasked` is why its node could not be asked. The kill must not hide a fault of that node."""
        detail = f"it was killed while its node did not answer: {unasked}" if unasked else "it was killed"
        self.end(pb.END_REASON_KILLED, detail, now)
        if unasked:
            self.events[-1].platform_fault = True

    def _restate_pause(self, status: pb.SandboxStatus) -> None:
        """The same paused state, now captured, durable, or under the epoch of a resume that failed."""
        self._note_notices(status)
        if not self.status.memory_lost_because:
            self._note_loss(status)
        self.status.frozen_because, self.status.disk_only = status.frozen_because, status.disk_only
        self.status.memory_lost_because = status.memory_lost_because
        self.seen = (status.epoch, status.revision)
        self.epoch = max(self.epoch, status.epoch)
        self._note_manifest(status.durable_manifest or self.manifest)
        if not self.pending:
            self.status.durable_manifest = self.manifest
            if status.epoch >= self.status.epoch:
                self.status.epoch, self.status.revision = self.seen

    def _accept(self, node_id: str, status: pb.SandboxStatus) -> None:
        before = self.status.state
        if self.holder not in ("", node_id):
            self.notices.append(Notice(self.holder, self.seen[0]))
        # Reports may skip a state. A later start than the last known one shows that it has run again.
        ran_again = status.state != ENDED or status.started_at != self.status.started_at
        if before == STARTING:
            self._note(scheduler_pb2.EVENT_TYPE_CREATED, status.started_at)
        elif before == PAUSED and ran_again:
            self._note(scheduler_pb2.EVENT_TYPE_RESUMED, status.started_at)
        if self.pending and not self.unborn:
            self.claim = ""
        self.holder, self.seen, self.pending = node_id, (status.epoch, status.revision), False
        self.epoch = max(self.epoch, status.epoch)
        self._note_notices(status)
        self.status.CopyFrom(status)
        self.set_retention(self.sandbox.spec.retention_seconds)
        if self.manifest:
            # At once, or a new database would take the old state for the sandbox.
            self.pruning = Pruning(status.epoch)
        self.manifest = ""
        if status.state == PAUSED:
            self.paused_epoch = status.epoch
            self._note_manifest(status.durable_manifest)
            self._note(scheduler_pb2.EVENT_TYPE_PAUSED, status.stopped_at)
            self._note_loss(status)
        elif status.state == ENDED:
            self._close()

    def _note_notices(self, status: pb.SandboxStatus) -> None:
        """Every status repeats the latest notices, so only those that the last one lacked are events."""
        for notice in sorted(status.notices, key=lambda notice: notice.time.ToNanoseconds()):
            if notice.kind in _NOTICE_EVENTS and notice not in self.status.notices:
                event = self._note(_NOTICE_EVENTS[notice.kind], notice.time)
                event.platform_fault, event.detail = notice.kind in _OUR_FAULT, notice.detail
        del self.status.notices[:]
        self.status.notices.extend(status.notices)

    def _note_loss(self, status: pb.SandboxStatus) -> None:
        if status.memory_lost_because:
            event = self._note(scheduler_pb2.EVENT_TYPE_MEMORY_LOST, status.stopped_at)
            event.platform_fault, event.detail = True, status.memory_lost_because

    def _note_manifest(self, manifest: str) -> None:
        if manifest != self.manifest and self.seen[0] > 1:
            self.pruning = Pruning(self.seen[0], keep=manifest)
        self.manifest = manifest

    def _close(self) -> None:
        self.pending, self.claim, self.holder, self.manifest = False, "", "", ""
        self.status.durable_manifest = self.mover = ""
        # The entry is kept for its events, and must hold no secret.
        self.sandbox.spec.ClearField("env")
        self.sandbox.ClearField("expires_at")
        self.sandbox.access_token = self.sandbox.traffic_token = ""
        if self.paused_epoch or self.epoch > 1 or self.status.end_reason == pb.END_REASON_NODE_LOST:
            self.pruning = Pruning(EVERY_EPOCH)
        event = self._note(scheduler_pb2.EVENT_TYPE_ENDED, self.status.stopped_at)
        event.reason, event.detail = self.status.end_reason, self.status.end_detail
        event.platform_fault = event.reason in PLATFORM_FAULTS

    def _note(self, kind: scheduler_pb2.EventType.ValueType, time: Timestamp) -> Event:
        event = Event(sandbox_id=self.id, time=time, type=kind, node_id=self.node_id, epoch=self.epoch)
        self.events.append(event)
        return event


def existing(entry: Entry | None, sandbox_id: str) -> Entry:
    """The entry of a running or paused sandbox."""
    if entry is None or entry.state == STARTING:
        raise NotFound(f"the sandbox {sandbox_id[:64]} was not found")
    if entry.state == ENDED:
        reason = reason_name(entry.status.end_reason)
        detail = f": {entry.status.end_detail}" if entry.status.end_detail else ""
        raise NotFound(f"the sandbox {sandbox_id} was not found, as it has ended ({reason}){detail}")
    return entry
