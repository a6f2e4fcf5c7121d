"""Which of a tunnel's requests are open, and which replies tell of a timeout."""

import base64
import json
import random
from unittest.mock import Mock

import pytest

from aenv_core.guest import ENVD_PORT
from aenv_core.v1.sandbox_pb2 import Notice
from aenv_nodelet.api.exchanges import Exchanges, Lifelines
from aenv_nodelet.sandboxes.delays import DelayAccount
from aenv_nodelet.sandboxes.requests import OpenRequests
from aenv_nodelet.sandboxes.timeouts import shows_timeout

OK = b"HTTP/1.1 200 OK\r\n"
EXCHANGES = [
    (b"GET / HTTP/1.1\r\n\r\n", OK + b"Content-Length: 5\r\n\r\nhello"),
    (b"HEAD / HTTP/1.1\r\n\r\n", OK + b"Content-Length: 5\r\n\r\n"),
    (b"POST /a HTTP/1.1\r\n\r\n", OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\n0\r\n\r\n\r\n0\r\n\r\n"),
    (b"DELETE /a HTTP/1.1\r\n\r\n", b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n"),
]
START = b"POST /process.Process/Start HTTP/1.1\r\n\r\n"


@pytest.fixture
def sandbox(tmp_path):
    notify = Mock()
    # With this scale, any wait at all is a notable one.
    delays = DelayAccount(notify, 1e-9)
    delays.delay.on_wait = Mock()
    return Mock(notify=notify, delays=delays, requests=OpenRequests(notify, tmp_path, "s"))


def kinds(sandbox):
    return [call.args[0] for call in sandbox.notify.mock_calls]


def pieces(data, dice, least=1):
    while data:
        size = dice.randint(least, least + 20)
        yield data[:size]
        data = data[size:]


def frame(output):
    return json.dumps({"event": {"data": {"stderr": base64.b64encode(output).decode()}}}).encode()


def test_a_request_is_open_and_marked_until_the_last_byte_of_its_reply(sandbox, tmp_path):
    dice, exchanges = random.Random(1), Exchanges(sandbox, 80, b"g", Lifelines(1))
    for request, reply in dice.choices(EXCHANGES, k=300):
        exchanges.note_sent(request)
        for piece in pieces(reply, dice):
            assert (sandbox.requests.count, (tmp_path / "s").is_symlink()) == (1, True)
            exchanges.note_received(piece)
        exchanges.note_sent(b"the end of a body that the guest did not wait for")
        assert (sandbox.requests.count, list(tmp_path.iterdir())) == (0, [])


def test_only_a_lost_gateways_own_open_requests_are_its_fault(sandbox):
    lifelines = Lifelines(1)
    exchanges = Exchanges(sandbox, 80, b"g", lifelines)
    exchanges.note_sent(b"GET /socket HTTP/1.1\r\n\r\n")
    exchanges.note_received(b"HTTP/1.1 101 Yes\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n\x81")
    exchanges.note_received(b"\x00")
    exchanges.note_hang_up(reset=True)
    lifelines.note_lost(b"other")
    assert kinds(sandbox) == []

    lifelines.note_lost(b"g")

    assert kinds(sandbox) == [Notice.KIND_INTERRUPTED]


def test_nothing_that_a_guest_replies_blames_the_platform_or_leaves_a_request_open(sandbox):
    dice, lifelines = random.Random(2), Lifelines(1)
    for request, reply in dice.choices(EXCHANGES, k=300):
        exchanges, spoiled = Exchanges(sandbox, ENVD_PORT, b"g", lifelines), bytearray(reply * 2)
        spoiled[dice.randrange(len(spoiled))] = dice.randrange(256)
        exchanges.note_sent(dice.choice([request, START]))
        for piece in [*pieces(bytes(spoiled), dice), b'"deadline_exceeded" exit status 124']:
            exchanges.note_received(piece)
        exchanges.note_hang_up(reset=dice.random() < 0.5)
    assert (kinds(sandbox), sandbox.requests.count, lifelines.open) == ([], 0, set())


@pytest.mark.parametrize("words", [b"subprocess.TimeoutExpired", b"Timed out", b"TIME LIMIT EXCEEDED"])
@pytest.mark.parametrize("clocks_run", [True, False])
def test_a_timeout_in_a_delayed_commands_output_is_seen_wherever_it_lies(sandbox, words, clocks_run):
    dice = random.Random(3)
    for _ in range(100):
        exchanges = Exchanges(sandbox, ENVD_PORT, b"g", Lifelines(1))
        exchanges.note_sent(START)
        with sandbox.delays.delay.waiting(clocks_run=clocks_run):
            exchanges.note_received(OK + b"\r\n" + frame(dice.randbytes(300)))
        output = dice.randbytes(dice.randrange(50)) + words + dice.randbytes(dice.randrange(5))
        for piece in pieces(frame(output) * 2, dice):
            exchanges.note_received(piece)
    assert kinds(sandbox) == [Notice.KIND_STARVED] * 100 * clocks_run


@pytest.mark.parametrize(
    ("ending", "shows"),
    [
        (b"exit status 124", True),
        (b"signal: alarm clock", True),
        (b"signal: killed", True),
        (b"signal: killed (out of memory)", False),
        (b"exit status 1", False),
        (b"signal: segmentation fault", False),
    ],
)
def test_the_endings_that_a_timeout_gives(ending, shows):
    assert shows_timeout(ending) == shows
