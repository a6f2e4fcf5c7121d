"""Reading commands out of a tunnel, and keeping variables' values out of their record."""

import base64
import json
import random
from unittest.mock import AsyncMock, Mock

import pytest

from aenv_core.errors import Unavailable
from aenv_core.v1.nodelet_pb2 import History
from aenv_core.v1.record_pb2 import GuestRecord
from aenv_nodelet.api.command_tap import CommandTap
from aenv_nodelet.envd.commands import FRAME_HEAD
from aenv_nodelet.sandboxes import outbox as outboxes
from aenv_nodelet.sandboxes.outbox import Outbox
from aenv_nodelet.sandboxes.trajectory import KEPT_BYTES, TAIL_BYTES, Trajectory, as_written, masked


def frame(message):
    payload = json.dumps(message, separators=(",", ":")).encode()
    return FRAME_HEAD.pack(0, len(payload)) + payload


def chunked(head, body):
    return b"%s\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (head, len(body), body)


def feed(take, data, dice):
    at = 0
    while at < len(data):
        take(data[at : (at := at + dice.choice([1, 7, 3000, 70_000]))])


def tap_of(dice):
    outbox = Mock(now=Mock(side_effect=range(1, 1000)))
    sandbox = Mock(trajectory=Trajectory(outbox, "s", {}), guest=Mock(record=GuestRecord()))
    request = frame({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", "make é"], "cwd": "/src"}})
    head = b"POST /process.Process/Start HTTP/1.1\r\nAuthorization: Basic " + base64.b64encode(b"0:0:")
    feed((tap := CommandTap(sandbox)).note_sent, chunked(head, request), dice)
    return tap, lambda: outbox.add.call_args.args[0].command


@pytest.mark.parametrize("seed", range(20))
def test_a_command_is_recorded_however_its_bytes_are_cut_up(seed):
    dice = random.Random(seed)
    tap, recorded = tap_of(dice)
    wrote, frames = {"stdout": b"", "stderr": b""}, [frame({"event": {"start": {"pid": 9}}})]
    for _ in range(dice.randrange(8)):
        stream, data = (
            dice.choice(list(wrote)),
            dice.randbytes(dice.choice([1, 5, 1030, 9000])).hex().encode()[1:],
        )
        wrote[stream] += data
        frames += [
            frame({"event": {"data": {stream: base64.b64encode(data).decode()}}}),
            frame({"event": {"keepalive": {}}}),
        ]
    frames += [frame({"event": {"end": {"exitCode": 2, "error": "exit status 2"}}}), frame({})]
    feed(tap.note_received, chunked(b"HTTP/1.1 200 OK", b"".join(frames)), dice)
    tap.finish()
    it = recorded()
    assert (it.command, it.user, it.cwd, it.pid, it.exit_code) == ("make é", "0:0", "/src", 9, 2)
    kept = [data[-TAIL_BYTES:] if len(data) >= KEPT_BYTES else data for data in wrote.values()]
    assert [it.stdout.encode(), it.stderr.encode()] == kept


def test_no_reply_of_a_guest_breaks_the_tunnel_or_hides_the_command():
    dice = random.Random(1)
    events = [{"start": {"pid": 9}}, {"data": {"stdout": "aGVsbG8K"}}, {"end": {"exitCode": 1}}]
    whole = chunked(b"HTTP/1.1 200 OK", b"".join(frame({"event": event}) for event in events))
    for _ in range(500):
        reply = bytearray(whole)
        for _ in range(dice.randint(1, 3)):
            reply[dice.randrange(len(reply))] = dice.randrange(256)
        tap, recorded = tap_of(dice)
        feed(tap.note_received, bytes(reply), dice)
        tap.finish()
        assert recorded().command == "make é"


@pytest.mark.parametrize(
    ("argv", "text"),
    [
        (["/bin/bash", "-l", "-c", "a | b"], "a | b"),
        (["sh", "-c", "a"], "a"),
        (["python", "-c", "a b"], "python -c 'a b'"),
    ],
)
def test_only_a_shells_script_stands_for_the_command(argv, text):
    assert as_written(argv) == text


def test_no_part_of_a_value_is_kept_wherever_the_tail_begins():
    dice = random.Random(1)
    for _ in range(500):
        values = {name: "".join(dice.choices("ABCDEFGH", k=dice.choice([6, 20, 40, 5000]))) for name in "xy"}
        words = [*values.values(), *("." * dice.randrange(1, 1500) for _ in range(3))]
        output = " ".join(dice.choices(words, k=6)).encode()
        kept = masked(output[-KEPT_BYTES:], values.items())
        assert not set(kept) & set("ABCDEFGH")
        assert output[-TAIL_BYTES:].count(b".") <= kept.count(".") <= output[-KEPT_BYTES:].count(b".")
    assert masked(b"true 8080 secret", [("A", "true"), ("B", "8080"), ("C", "secret")]) == "true 8080 ${C}"


async def test_the_outbox_keeps_what_the_scheduler_has_not_taken_up_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(outboxes, "MAX_BYTES", 100)
    registry = Mock(PutHistory=AsyncMock(side_effect=Unavailable))
    outbox = Outbox(tmp_path, registry, 1)
    for name in "abc":
        outbox.add(History.Item(sandbox_id=name * 30))
        with pytest.raises(Unavailable):
            await outbox.flush()
    registry.PutHistory = AsyncMock()
    await Outbox(tmp_path, registry, 1).flush()
    assert [item.sandbox_id[0] for call in registry.PutHistory.mock_calls for item in call.args[0].items] == [
        "b",
        "c",
    ]
    assert not list(tmp_path.iterdir())
