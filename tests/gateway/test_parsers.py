"""The proxy's pure parts, under seeded random input."""

import contextlib
import itertools
import random
import struct
from urllib.parse import quote, urlencode

import pytest

from aenv_gateway.api.requests import MetadataFilter
from aenv_gateway.errors import HttpError
from aenv_gateway.proxy.reply import MAX_HELD_BYTES, BadReply, Frames, Reply
from aenv_gateway.proxy.target import Target, find_target


def pieces(data, rng):
    cuts = sorted({0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.choice([0, 3, 40])))})
    return [data[start:end] for start, end in itertools.pairwise(cuts)]


def test_frames_leave_whole_and_at_once_however_they_arrive():
    rng = random.Random(1)
    for _ in range(500):
        stream, boundaries = b"", [0]
        for flags in [*[0] * rng.randrange(6), 2]:
            size = rng.choice([0, 1, 7, 300])
            stream += struct.pack(">BI", flags, size) + rng.randbytes(size)
            boundaries.append(len(stream))
        frames, arrived, sent = Frames(), 0, b""
        for piece in pieces(stream, rng):
            arrived += len(piece)
            sent += frames.push(piece)
            assert sent == stream[: max(end for end in boundaries if end <= arrived)]
            assert (frames.at_boundary, frames.ended) == (True, sent == stream)


def test_a_frame_too_large_to_hold_passes_in_pieces():
    frames = Frames()
    start = struct.pack(">BI", 0, 2 * MAX_HELD_BYTES) + bytes(MAX_HELD_BYTES)
    assert (frames.push(start), frames.at_boundary) == (start, False)
    assert (frames.push(bytes(MAX_HELD_BYTES) + b"\2\0"), frames.at_boundary) == (bytes(MAX_HELD_BYTES), True)
    assert (frames.push(b"\0\0\0"), frames.ended) == (b"\2\0\0\0\0", True)


def random_reply(rng):
    body = rng.randbytes(rng.choice([0, 1, 500]))
    wire = b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\n" * rng.randrange(2) + b"HTTP/1.1 200 OK\r\nA: b\r\n"
    if rng.random() < 0.5:
        return wire + b"Content-Length: %d\r\n\r\n%s" % (len(body), body), body
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces(body, rng))
    return wire + b"Transfer-Encoding: chunked\r\n\r\n%s0\r\nTrailer: x\r\n\r\n" % chunks, body


def test_a_reply_is_the_same_however_it_arrives():
    rng = random.Random(2)
    for _ in range(500):
        wire, body = random_reply(rng)
        reply = Reply()
        assert b"".join(map(reply.feed, pieces(wire, rng))) == body
        assert (reply.status, reply.complete, reply.reusable) == (200, True, True)
        assert (reply.headers[0], len(reply.headers)) == ((b"a", b"b"), 2)


def test_a_damaged_reply_is_refused_or_has_clean_headers():
    rng = random.Random(3)
    for _ in range(5000):
        wire, reply = bytearray(random_reply(rng)[0]), Reply()
        for _ in range(rng.randint(1, 3)):
            wire[rng.randrange(min(len(wire), 110))] = rng.choice(b"\r\n\0 :019\xff")
        with contextlib.suppress(BadReply):
            for piece in pieces(bytes(wire), rng):
                reply.feed(piece)
        assert reply.status == 0 or 100 < reply.status < 600
        assert not set(b"".join(name + value for name, value in reply.headers)) & set(b"\r\n\0")


def test_any_metadata_survives_the_sdks_encoding():
    rng = random.Random(4)
    for _ in range(500):
        key, value, other = (
            "".join(rng.choices("a %+&=/2é😀\n", k=rng.randint(low, 6))) for low in (1, 0, 1)
        )
        pairs = {key: value, other: key}
        sent = urlencode({quote(k): quote(v) for k, v in pairs.items()})
        assert MetadataFilter(metadata=sent).pairs() == pairs


ROUTED = {b"e2b-sandbox-id": b"abc", b"e2b-sandbox-port": b"80"}


@pytest.mark.parametrize(
    ("path", "headers", "expected"),
    [
        (b"/a", ROUTED, ("abc", 80, b"/a")),
        (b"/proxy", ROUTED, ("abc", 80, b"/")),
        (b"/proxy/proxy/a", ROUTED, ("abc", 80, b"/proxy/a")),
        (b"/proxying", ROUTED, ("abc", 80, b"/proxying")),
        (b"/a", {b"x-agentenv-sandbox-id": b"abc", b"x-agentenv-target-port": b"81"}, ("abc", 81, b"/a")),
        (b"/proxy/a", {b"host": b"82-DEF.Sandboxes.test.:8443", **ROUTED}, ("def", 82, b"/proxy/a", True)),
        (b"/a", {b"host": b"82-def-aenv.sandboxes.test"}, ("def", 82, b"/a", True)),
        (b"/sandboxes/abc/connect", ROUTED, ("abc", 80, b"/sandboxes/abc/connect")),
        (b"/sandboxes/abc/connect", ROUTED | {b"e2b-sandbox-port": b"49983"}, None),
        (b"/a", {b"host": b"api.sandboxes.test"}, None),
        (b"/a", {b"host": b"10-0-0-1.elsewhere.test"}, None),
    ],
)
def test_a_request_names_its_sandbox_by_host_or_by_headers(path, headers, expected):
    assert find_target(path, headers, b"sandboxes.test") == (expected and Target(*expected))


@pytest.mark.parametrize(
    "port", [b"", b"0", b"65536", b"-1", b"8_0", b"80 x", b"\xb2", b"9" * 5000], ids=range(8)
)
def test_a_bad_port_is_refused(port):
    with pytest.raises(HttpError, match=r"[Pp]ort"):
        find_target(b"/", ROUTED | {b"e2b-sandbox-port": port}, b"sandboxes.test")
