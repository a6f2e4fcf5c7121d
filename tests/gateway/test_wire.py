"""The proxy between a client and a guest that each may send anything, or stop at any byte."""

import asyncio
import contextlib
import json
import struct

import httpx
import pytest

from aenv_core.guest import CONTROL_PORT, INTERPRETER_PORT
from tests.framework.waiting import eventually
from tests.gateway.fakes import KEY, answering, saying, to

OK = b"HTTP/1.1 200 OK\r\n"
STREAM = OK + b"content-type: application/connect+json\r\ntransfer-encoding: chunked\r\n\r\n"
FRAME = struct.pack(">BI", 0, 2) + b"{}"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def endless(start, filler):
    async def guest(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(start)
        while True:
            writer.write(filler * 1000)
            await writer.drain()
            await asyncio.sleep(0)

    return guest


def head(sandbox, line, *more):
    fields = [f"{name}: {value}" for name, value in to(sandbox, 80).items()]
    return "\r\n".join([f"{line} HTTP/1.1", "Host: x", *fields, *more, "\r\n"]).encode()


@pytest.fixture
def sandbox(scheduler, node):
    return scheduler.add(node)


@pytest.fixture
async def connect(gateway):
    async with contextlib.AsyncExitStack() as stack:

        async def connect(data):
            reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
            stack.callback(writer.transport.abort)
            writer.write(data)
            return reader, writer

        yield connect


async def test_a_bad_reply_becomes_a_502(client, node, sandbox):
    guests = [
        answering(b"SSH-2.0-OpenSSH\r\n"),
        answering(b"HTTP/1.1 999 What\r\n\r\n"),
        answering(OK + b"a: b\0c\r\n\r\n"),
        answering(OK + b"content-length: 1\r\ncontent-length: 2\r\n\r\nab"),
        answering(OK + b"content-length: 1\r\ntransfer-encoding: chunked\r\n\r\n"),
        answering(OK + b"transfer-encoding: gzip, chunked\r\n\r\n"),
        answering(b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"),
        answering(OK, then_close=True),
        endless(OK, b"a: b\r\n"),
        endless(OK + b"a: ", b"b"),
        endless(b"HTTP/1.1 200 ", b"K"),
        endless(b"", b"\r\n"),
        endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    ]
    for number, node.guests[sandbox.id] in enumerate(guests):
        response = await client.get("/", headers=to(sandbox, 80))
        assert (response.status_code, "the reply from port 80" in response.text) == (502, True), number


async def test_a_body_that_was_cut_never_looks_whole(client, node, sandbox):
    chunked = OK + b"transfer-encoding: chunked\r\n\r\n" + chunk(b"part")
    guests = [
        answering(OK + b"content-length: 9\r\n\r\npart", then_close=True),
        answering(chunked, then_close=True),
        endless(chunked + b"1;", b"x"),
        endless(chunked + b"0\r\n", b"a: b\r\n"),
        answering(STREAM + chunk(struct.pack(">BI", 0, 1 << 31) + b"part"), then_close=True),
    ]
    for node.guests[sandbox.id] in guests:
        # A 502 if the fault came in the same read as the head.
        with pytest.raises((httpx.RemoteProtocolError, httpx.HTTPStatusError)):
            (await client.get("/", headers=to(sandbox))).raise_for_status()


async def test_a_body_with_no_length_is_not_whole_if_its_nodelet_died(client, node, sandbox):
    node.guests[sandbox.id] = answering(b"HTTP/1.0 200 OK\r\n\r\nsome")
    async with client.stream("GET", "/", headers=to(sandbox, 80)) as response:
        node.close()
        with pytest.raises(httpx.RemoteProtocolError):
            await response.aread()


async def test_a_body_with_no_length_is_whole_unless_its_sandbox_stopped(client, node, sandbox):
    node.guests[sandbox.id] = answering(b"HTTP/1.0 200 OK\r\n\r\nall", then_close=True)
    assert (await client.get("/", headers=to(sandbox, 80))).text == "all"
    node.guests[sandbox.id] = answering(b"HTTP/1.0 200 OK\r\n\r\nsome")
    async with client.stream("GET", "/", headers=to(sandbox, 80)) as response:
        node.stop(sandbox.id)
        with pytest.raises(httpx.RemoteProtocolError):
            await response.aread()


async def test_bytes_after_a_reply_never_answer_the_next_request(client, node, sandbox):
    extra = OK + b"content-length: 5\r\n\r\nwrong"
    for method, reply in [
        ("GET", OK + b"content-length: 2\r\n\r\nok"),
        ("HEAD", OK + b"content-length: 2\r\n\r\n"),
        ("GET", b"HTTP/1.1 204 No Content\r\ncontent-length: 2\r\n\r\n"),
        ("GET", b"HTTP/1.1 304 Not Modified\r\ncontent-length: 2\r\n\r\n"),
    ]:
        node.guests[sandbox.id] = answering(reply + extra)
        assert (await client.request(method, "/", headers=to(sandbox, 80))).text in ("ok", "")
        node.guests[sandbox.id] = answering(OK + b"connection: close\r\ncontent-length: 5\r\n\r\nright")
        assert (await client.get("/", headers=to(sandbox, 80))).text == "right"


@pytest.mark.parametrize("stopped", [True, False])
async def test_a_stream_cut_inside_a_frame_ends_at_a_boundary_and_says_why(client, node, sandbox, stopped):
    node.guests[sandbox.id] = answering(STREAM + chunk(FRAME + FRAME[:6]), then_close=not stopped)
    async with client.stream("POST", "/process.Process/Start", headers=to(sandbox)) as response:
        if stopped:
            node.stop(sandbox.id)
        body = await response.aread()
    ending = body.removeprefix(FRAME)
    assert struct.unpack_from(">BI", ending) == (2, len(ending) - 5)
    error = json.loads(ending[5:])["error"]
    assert error["code"] == "unavailable"
    assert ("sandbox was killed or reached its end of life" in error["message"]) == stopped


@pytest.mark.parametrize("reply", [b"", STREAM + chunk(FRAME)], ids=["before the reply", "during it"])
@pytest.mark.parametrize("requests", [1, 2], ids=["alone", "pipelined"])
async def test_a_client_that_hangs_up_closes_the_guests_connection(connect, node, sandbox, reply, requests):
    asked, closed = asyncio.Event(), asyncio.Event()

    async def guest(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(reply)
        asked.set()
        await reader.read()
        closed.set()

    node.guests[sandbox.id] = guest
    _, writer = await connect(head(sandbox, "GET /") * requests)
    await asked.wait()
    writer.close()
    await eventually(closed.is_set, "the guest's connection is closed")


async def test_both_directions_stream_at_once(connect, node, sandbox):
    async def echo(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK + b"transfer-encoding: chunked\r\n\r\n")
        while data := await reader.read(1000):
            writer.write(data)

    node.guests[sandbox.id] = echo
    reader, writer = await connect(
        head(sandbox, "POST /", "Transfer-Encoding: chunked", "Expect: 100-continue")
    )
    assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
    for word in (b"ping", b"pong", b""):
        writer.write(chunk(word))
        assert (await reader.readuntil(chunk(word))).endswith(chunk(word))


async def test_an_offer_of_http2_is_ignored_and_the_body_kept(connect, node, sandbox):
    async def guest(reader, writer):
        assert b"upgrade" not in (await reader.readuntil(b"\r\n\r\n")).lower()
        writer.write(OK + b"content-length: 4\r\n\r\n" + await reader.readexactly(4))

    node.guests[sandbox.id] = guest
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "Content-Length: 4")
    reader, _ = await connect(head(sandbox, "POST /", *offer) + b"body")
    assert (await reader.readuntil(b"body")).startswith(OK)


async def test_a_refused_websocket_is_no_way_round_the_gateway(connect, node, sandbox):
    heads = []
    node.guests[sandbox.id] = answering(b"HTTP/1.1 403 No\r\ncontent-length: 0\r\n\r\n", heads=heads)
    upgrade = head(sandbox, "GET /ws", "Connection: Upgrade", "Upgrade: websocket")
    reader, _ = await connect(upgrade + b"GET /unchecked HTTP/1.1\r\n\r\n")
    assert (await reader.read()).count(b"HTTP/1.1 403") == 1
    assert [each.split()[1] for each in heads] == [b"/ws"]


async def test_a_bad_or_endless_head_gets_an_error_body(connect):
    start = b"GET /health HTTP/1.1\r\n"
    for request, status in [
        (b"\x16\x03\x01 hello", 400),
        (b"GET /\xff HTTP/1.1\r\n\r\n", 400),
        (b"CONNECT example.test:80 HTTP/1.1\r\n\r\n", 405),
        (start + b"content-length: 1\r\ntransfer-encoding: chunked\r\n\r\n", 400),
        (b"GET /" + b"a" * 66_000, 431),
        (start + b"a: " + b"b" * 66_000 + b"\r\n\r\n", 431),
        (start + b"a: b\r\n" * 11_000, 431),
    ]:
        reader, _ = await connect(request)
        assert int((await reader.readuntil(b"\r\n\r\n")).split()[1]) == status, request[:40]
        assert json.loads(await reader.readuntil(b"}"))["code"] == status
    reader, _ = await connect(start + b"a: " + b"b" * 60_000 + b"\r\n\r\n")
    assert b" 204 " in await reader.readline()


async def test_the_gateway_checks_tokens_itself(client, scheduler, node):
    sandbox, other = scheduler.add(node, private_traffic=True), scheduler.add(node)
    node.guests[sandbox.id] = saying("a guest that checks nothing")
    right = {"E2B-Traffic-Access-Token": sandbox.traffic_token}
    wrong = {"X-Access-Token": other.access_token, "E2B-Traffic-Access-Token": other.traffic_token}
    for path, headers, status in [
        ("/envs", to(sandbox) | wrong, 401),
        ("/health/", to(sandbox) | wrong, 401),
        ("/files?path=a", to(sandbox) | wrong, 401),
        ("/files?path=a&signature=v1_x", to(sandbox) | wrong, 401),
        ("/files?path=a&path=b&signature=v1_x", to(sandbox) | wrong, 400),
        ("/init", to(sandbox), 403),
        ("/%69nit/", to(sandbox), 403),
        ("/metrics", to(sandbox, CONTROL_PORT) | right, 403),
        ("/", to(sandbox, 80), 403),
        ("/", to(sandbox, 80) | wrong, 403),
        ("/contexts", to(sandbox, INTERPRETER_PORT) | wrong, 401),
        ("/execute", to(sandbox, INTERPRETER_PORT) | wrong | right, 401),
        ("/contexts/%2e%2e/execute", to(sandbox, INTERPRETER_PORT) | wrong | right, 401),
    ]:
        assert (await client.get(path, headers=headers)).json()["code"] == status, path
    assert (await client.get("/health", headers=to(sandbox) | wrong)).status_code == 204
    assert node.tunnels_opened == 0
    for path, headers in [
        ("/health", to(sandbox)),
        ("/execute", to(sandbox, INTERPRETER_PORT)),
        ("/contexts/a-1/restart", to(sandbox, INTERPRETER_PORT) | wrong | right),
        ("/envs", to(sandbox)),
        ("/", to(sandbox, 80) | right),
    ]:
        assert (await client.get(path, headers=headers)).status_code == 200


async def test_envd_gets_its_own_token_and_no_other(client, node, sandbox):
    heads = []
    node.guests[sandbox.id] = answering(b"HTTP/1.1 204 No Content\r\n\r\n", heads=heads)
    await client.get("/envs", headers=to(sandbox) | {"E2B-Traffic-Access-Token": sandbox.traffic_token})
    found = [
        secret for secret in (KEY, sandbox.access_token, sandbox.traffic_token) if secret.encode() in heads[0]
    ]
    assert found == [sandbox.access_token]


async def test_a_guest_gets_header_names_in_their_usual_case(client, node, sandbox):
    heads = []
    node.guests[sandbox.id] = answering(b"HTTP/1.1 204 No Content\r\n\r\n", heads=heads)
    await client.get("/", headers=to(sandbox, 80) | {"x-my-HEADER": "a-B"})
    assert b"\r\nHost: " in heads[0]
    assert b"\r\nX-My-Header: a-B\r\n" in heads[0]
