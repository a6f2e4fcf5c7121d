import pytest

from aenv_core.errors import NotFound, WrongState
from aenv_nodelet.sandboxes.states import State, Verb, after

# A row for each verb, and a column for each state. "-" is refused.
TABLE = """
              STARTING  RUNNING      HIBERNATING  FROZEN    CAPTURED  STORED
START         RUNNING   RUNNING      HIBERNATING  RUNNING   RUNNING   RUNNING
PAUSE         -         FROZEN       CAPTURED     -         -         -
END           -         ENDED        ENDED        ENDED     ENDED     ENDED
CAPTURE       -         RUNNING      RUNNING      -         -         -
ROLL_BACK     -         RUNNING      RUNNING      -         -         -
ADJUST        -         RUNNING      HIBERNATING  -         -         -
CONNECT       -         RUNNING      RUNNING      -         -         -
COMPARE       -         RUNNING      RUNNING      CAPTURED  CAPTURED  STORED
FREEZE        -         FROZEN       -            FROZEN    -         -
SAVE          -         CAPTURED     CAPTURED     CAPTURED  CAPTURED  STORED
PUBLISH       -         -            -            -         STORED    -
HIBERNATE     -         HIBERNATING  -            -         -         -
WAKE          -         -            RUNNING      -         -         -
ENTER_EPOCH   -         RUNNING      HIBERNATING  FROZEN    CAPTURED  CAPTURED
"""
HEAD, *ROWS = (line.split() for line in TABLE.strip().splitlines())
EXPECTED = {verb: dict(zip(HEAD, states, strict=True)) for verb, *states in ROWS}
PUBLIC_NAMES = {"HIBERNATING": "running", "FROZEN": "paused", "CAPTURED": "paused", "STORED": "paused"}


@pytest.mark.parametrize("verb", Verb)
def test_every_state_answers_every_verb(verb):
    for state in State:
        if state is State.ENDED:
            with pytest.raises(NotFound, match=f"cannot {verb.value} sandbox abc: it has ended"):
                after(state, verb, "abc")
        elif (expected := EXPECTED[verb.name][state.name]) != "-":
            assert after(state, verb, "abc") is State[expected]
        else:
            name = PUBLIC_NAMES.get(state.name, state.name.lower())
            with pytest.raises(WrongState, match=f"cannot {verb.value} sandbox abc: it is {name}$"):
                after(state, verb, "abc")
