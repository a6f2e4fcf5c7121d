"""A sandbox's states, and what each allows."""

import enum

from aenv_core.errors import NotFound, WrongState
from aenv_core.v1.sandbox_pb2 import SANDBOX_STATE_ENDED as ENDED
from aenv_core.v1.sandbox_pb2 import SANDBOX_STATE_PAUSED as PAUSED
from aenv_core.v1.sandbox_pb2 import SANDBOX_STATE_RUNNING as RUNNING
from aenv_core.v1.sandbox_pb2 import SANDBOX_STATE_STARTING as STARTING
from aenv_core.v1.sandbox_pb2 import SandboxState

__all__ = ["ENDED", "PAUSED", "RUNNING", "STARTING", "Verb", "after"]


class Verb(enum.Enum):
    START = "start"
    PAUSE = "pause"
    END = "kill"
    CAPTURE = "capture"
    ROLL_BACK = "roll back"
    ADJUST = "change"
    CONNECT = "connect to"


# The effect comes first and the state after, so an operation that fails leaves the state as it was.
MOVES: dict[SandboxState.ValueType, dict[Verb, SandboxState.ValueType]] = {
    STARTING: {Verb.START: RUNNING},
    RUNNING: {
        Verb.START: RUNNING,
        Verb.PAUSE: PAUSED,
        Verb.END: ENDED,
        Verb.CAPTURE: RUNNING,
        Verb.ROLL_BACK: RUNNING,
        Verb.ADJUST: RUNNING,
        Verb.CONNECT: RUNNING,
    },
    PAUSED: {Verb.START: RUNNING, Verb.END: ENDED},
    ENDED: {},
}


def after(state: SandboxState.ValueType, verb: Verb, sandbox_id: str) -> SandboxState.ValueType:
    """The state that the verb leads to. Raises if it is not allowed."""
    if verb in MOVES[state]:
        return MOVES[state][verb]
    if state == ENDED:
        raise NotFound(f"cannot {verb.value} sandbox {sandbox_id}: it has ended")
    name = SandboxState.Name(state).removeprefix("SANDBOX_STATE_").lower()
    raise WrongState(f"cannot {verb.value} sandbox {sandbox_id}: it is {name}")
