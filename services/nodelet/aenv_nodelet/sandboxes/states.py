"""A sandbox's states, and the one table of the moves between them."""

import enum

from aenv_core.errors import NotFound, WrongState
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_core.v1.record_pb2 import SandboxRecord


class State(enum.Enum):
    STARTING = enum.auto()
    RUNNING = enum.auto()
    # Captured on the node with nobody having asked. Whatever needs the guest wakes it first.
    HIBERNATING = enum.auto()
    # Paused, with its state only in its guest. In the next two states it may still have that frozen guest.
    FROZEN = enum.auto()
    # Paused, with its state only on the node.
    CAPTURED = enum.auto()
    # Paused, with its state in the store too.
    STORED = enum.auto()
    ENDED = enum.auto()

    @property
    def public(self) -> pb.SandboxState.ValueType:
        """What users and the scheduler see."""
        return _PUBLIC.get(self, pb.SANDBOX_STATE_PAUSED)


STARTING, RUNNING, HIBERNATING, FROZEN, CAPTURED, STORED, ENDED = State
_PUBLIC = {
    STARTING: pb.SANDBOX_STATE_STARTING,
    RUNNING: pb.SANDBOX_STATE_RUNNING,
    HIBERNATING: pb.SANDBOX_STATE_RUNNING,
    ENDED: pb.SANDBOX_STATE_ENDED,
}


class Verb(enum.Enum):
    START = "start"
    PAUSE = "pause"
    # Pause and capture, or capture one that is paused.
    SAVE = "save"
    END = "kill"
    CAPTURE = "capture"
    ROLL_BACK = "roll back"
    ADJUST = "change"
    CONNECT = "connect to"
    COMPARE = "list the changes of"
    # The node's own.
    FREEZE = "freeze"
    PUBLISH = "publish"
    HIBERNATE = "hibernate"
    WAKE = "wake"
    ENTER_EPOCH = "take over"


_WHILE_RUNNING = {
    Verb.SAVE: CAPTURED,
    Verb.END: ENDED,
    Verb.CAPTURE: RUNNING,
    Verb.ROLL_BACK: RUNNING,
    Verb.CONNECT: RUNNING,
    Verb.COMPARE: RUNNING,
}
_WHILE_PAUSED = {Verb.START: RUNNING, Verb.END: ENDED}
_IN_PLACE = (Verb.START, Verb.ADJUST, Verb.ENTER_EPOCH)

# The effect comes first and the state after, so an operation that fails leaves the state as it was.
MOVES: dict[State, dict[Verb, State]] = {
    STARTING: {Verb.START: RUNNING},
    RUNNING: {
        **_WHILE_RUNNING,
        **dict.fromkeys(_IN_PLACE, RUNNING),
        Verb.PAUSE: FROZEN,
        Verb.FREEZE: FROZEN,
        Verb.HIBERNATE: HIBERNATING,
    },
    HIBERNATING: {
        **_WHILE_RUNNING,
        **dict.fromkeys(_IN_PLACE, HIBERNATING),
        Verb.PAUSE: CAPTURED,
        Verb.WAKE: RUNNING,
    },
    FROZEN: {
        **_WHILE_PAUSED,
        Verb.FREEZE: FROZEN,
        Verb.SAVE: CAPTURED,
        Verb.COMPARE: CAPTURED,
        Verb.ENTER_EPOCH: FROZEN,
    },
    CAPTURED: {
        **_WHILE_PAUSED,
        Verb.SAVE: CAPTURED,
        Verb.COMPARE: CAPTURED,
        Verb.PUBLISH: STORED,
        Verb.ENTER_EPOCH: CAPTURED,
    },
    # The store names a paused state by its epoch, so in a new epoch the state is published again.
    STORED: {**_WHILE_PAUSED, Verb.SAVE: STORED, Verb.COMPARE: STORED, Verb.ENTER_EPOCH: CAPTURED},
    ENDED: {},
}


def after(state: State, verb: Verb, sandbox_id: str) -> State:
    """The state that the verb leads to. Raises if it is not allowed."""
    if verb in MOVES[state]:
        return MOVES[state][verb]
    if state is ENDED:
        raise NotFound(f"cannot {verb.value} sandbox {sandbox_id}: it has ended")
    name = pb.SandboxState.Name(state.public).removeprefix("SANDBOX_STATE_").lower()
    raise WrongState(f"cannot {verb.value} sandbox {sandbox_id}: it is {name}")


def state_of(record: SandboxRecord) -> State:
    """A record stores the public state. Where the sandbox's memory lies tells the rest."""
    status = record.sandbox.status
    if status.state == pb.SANDBOX_STATE_RUNNING:
        return HIBERNATING if record.HasField("paused") else RUNNING
    if status.state == pb.SANDBOX_STATE_PAUSED:
        return FROZEN if record.cell_id else STORED if status.durable_manifest else CAPTURED
    return STARTING if status.state == pb.SANDBOX_STATE_STARTING else ENDED
