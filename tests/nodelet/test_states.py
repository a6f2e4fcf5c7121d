import pytest

from aenv_core.errors import NotFound, WrongState
from aenv_nodelet.sandboxes.states import ENDED, PAUSED, RUNNING, STARTING, Verb, after

VERBS = [Verb.START, Verb.PAUSE, Verb.END, Verb.CAPTURE, Verb.ROLL_BACK, Verb.ADJUST, Verb.CONNECT]
EXPECTED = {
    STARTING: [RUNNING, WrongState, WrongState, WrongState, WrongState, WrongState, WrongState],
    RUNNING: [RUNNING, PAUSED, ENDED, RUNNING, RUNNING, RUNNING, RUNNING],
    PAUSED: [RUNNING, WrongState, ENDED, WrongState, WrongState, WrongState, WrongState],
    ENDED: [NotFound] * 7,
}


@pytest.mark.parametrize("verb", Verb)
@pytest.mark.parametrize("state", EXPECTED)
def test_every_state_answers_every_verb(state, verb):
    expected = EXPECTED[state][VERBS.index(verb)]
    if isinstance(expected, int):
        assert after(state, verb, "abc") == expected
    else:
        with pytest.raises(expected, match=f"cannot {verb.value} sandbox abc: it"):
            after(state, verb, "abc")
