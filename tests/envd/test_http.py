"""Clients that are malformed, silent or too many."""

import contextlib
import json
import random
import resource
import struct
from http.client import HTTPResponse

import pytest

from aenv_envd import limits
from aenv_envd.errors import Refusal
from aenv_envd.web.multipart import Multipart
from tests.envd.guest import TOKEN
from tests.envd.wire import Stream, frame, shell
from tests.framework.waiting import until

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


def post(path, content_type, *headers):
    lines = [f"POST {path} HTTP/1.1", f"X-Access-Token: {TOKEN}", f"Content-Type: {content_type}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def answer(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read().decode()


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (b"\x16\x03\x01 this is TLS", 400, "malformed HTTP"),
        (b"GET /health HTTP/1.1\r\nA: " + b"x" * 1_000_000, 431, "head is over"),
        (b"GET /health HTTP/1.1\r\n" + b"A: b\r\n" * 20_000 + b"\r\n", 431, "head is over"),
        (b"GET /" + b"x" * 100_000 + b" HTTP/1.1\r\n\r\n", 431, "head is over"),
        (b"GET /health HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n", 400, "HTTP/1.1 only"),
        (b"GET /nothing HTTP/1.1\r\n\r\n", 404, "no route GET /nothing"),
        (post("/process.Process/List", "application/proto"), 415, "takes application/json"),
        (
            post("/process.Process/List", "application/json", "Content-Length: 99999999"),
            413,
            "message is over",
        ),
        (post("/process.Process/List", "application/json", "Content-Length: 1") + b"{", 400, "not JSON"),
        (
            post("/process.Process/List", "application/json", "Transfer-Encoding: chunked") + b"zz",
            400,
            "malformed",
        ),
        (post("/files", "application/octet-stream"), 400, "names no path"),
        (post("/files?path=a%00b", "application/octet-stream"), 400, "NUL"),
        (post("/files", "multipart/form-data"), 400, "no boundary"),
        (post("/files", "multipart/form-data; boundary=b"), 400, "before its closing boundary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(guest, sent, status, words):
    with guest.connect() as client:
        client.sendall(sent)
        got, body = answer(client)
    assert got == status
    assert words in json.loads(body)["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "no message"),
        (frame({})[:-1], "middle of a frame"),
        (struct.pack(">BI", 0, 2**32 - 1), "message is over"),
        (struct.pack(">BI", 1, 0), "cannot be compressed"),
        (frame({}), "names no command"),
        (frame({"process": {"cmd": "\ud800"}}), "not valid Unicode"),
        (frame({"process": {"cmd": "sh", "args": [1]}}), "only strings"),
        (frame(shell("true", pty={"size": {"rows": -1}})), "rows must be a whole number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_stream_is_told_why(guest, body, words):
    with Stream(guest, "Start", body) as stream:
        assert words in stream.next()["error"]["message"]


def test_no_value_in_any_field_is_an_internal_error(http):
    chance = random.Random(0)
    values = [None, True, -1, 1.5, 2**70, "", "/tmp/x/y", "é" * 3000, "\0", "\udfff", "٣", [], [[]], {}]
    fields = [
        "path",
        "source",
        "destination",
        "depth",
        "watcherId",
        "process",
        "pid",
        "tag",
        "signal",
        "input",
    ]
    methods = [f"process.Process/{name}" for name in ("Update", "SendInput", "SendSignal", "CloseStdin")]
    methods += [
        f"filesystem.Filesystem/{name}" for name in ("Stat", "MakeDir", "ListDir", "GetWatcherEvents")
    ]

    def message(depth):
        nested = depth and chance.random() < 0.5
        return {name: message(0) if nested else chance.choice(values) for name in chance.sample(fields, 6)}

    for _ in range(400):
        body = json.dumps(message(1))
        response = http.post(
            chance.choice(methods), content=body, headers={"Content-Type": "application/json"}
        )
        assert response.status_code in (200, 400, 404, 409), body


def test_a_connection_serves_requests_in_any_pieces_and_after_a_refusal(guest):
    refused = post("/files", "text/plain", "Content-Length: 300000") + bytes(300_000)
    with guest.connect() as client:
        for byte in HEALTH:
            client.send(bytes([byte]))
        client.sendall(refused + HEALTH + b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        replies = client.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"204", b"400", b"204", b"204"]


def test_a_client_that_expects_to_be_told_to_continue_is(guest, sandbox):
    with guest.connect() as client:
        client.sendall(
            post("/files?path=told", "application/octet-stream", "Content-Length: 2", "Expect: 100-continue")
        )
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(b"ok")
        assert answer(client)[0] == 200
    assert sandbox.files.read("told") == "ok"


def test_stalled_large_messages_share_one_budget_and_small_ones_pass(guest, http):
    def list_with_padding(size):
        return http.post("/process.Process/List", json={"padding": "x" * size}).status_code

    with contextlib.ExitStack() as clients:
        for _ in range(limits.LARGE_MESSAGES_BYTES // limits.MESSAGE_BYTES):
            head = post(
                "/process.Process/List",
                "application/json",
                f"Content-Length: {limits.MESSAGE_BYTES}",
                "Expect: 100-continue",
            )
            client = clients.enter_context(guest.connect())
            client.sendall(head)
            assert b"100 Continue" in client.recv(100)
        assert (list_with_padding(100_000), list_with_padding(10)) == (429, 200)
    until(lambda: list_with_padding(100_000) == 200, "the budget is free again")


@pytest.fixture
def many_descriptors():
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed[1], allowed[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, allowed)


def test_commands_and_streams_are_limited(boot, many_descriptors):
    guest, sleep = boot().init(), {"process": {"cmd": "/bin/sleep", "args": ["600"]}}
    with contextlib.ExitStack() as clients:

        def first_event(method, message):
            return clients.enter_context(Stream(guest, method, message)).next()

        pids = [first_event("Start", sleep)["start"]["pid"] for _ in range(limits.COMMANDS)]
        assert first_event("Start", sleep)["error"]["message"] == "1024 commands are running already"
        selector = {"process": {"pid": pids[0]}}
        assert all(
            "start" in first_event("Connect", selector) for _ in range(limits.STREAMS - limits.COMMANDS)
        )
        assert first_event("Connect", selector)["error"]["message"] == "2048 streams are open already"
        assert guest.sandbox().commands.kill(pids[0])
        until(lambda: "start" in first_event("Start", sleep), "there is room again")


def test_silent_clients_make_way_and_a_stream_is_left_alone(boot, many_descriptors):
    guest = boot().init()
    with contextlib.ExitStack() as clients:
        stream = clients.enter_context(Stream(guest, "Start", shell("read line; echo $line")))
        pid = stream.pid()
        silent = [clients.enter_context(guest.connect()) for _ in range(limits.CONNECTIONS + 10)]
        guest.sandbox().commands.send_stdin(pid, "still here\n")
        assert stream.rest()[0] == b"still here\n"
        assert silent[0].recv(1) == b""
        assert guest.descriptors("socket") < limits.CONNECTIONS + 10


def pieces_of(body, chance):
    rest = bytearray(body)

    async def read():
        piece = bytes(rest[: chance.choice([1, 2, 5, 40, 1000])])
        del rest[: len(piece)]
        return piece

    return read


async def parse(body, chance):
    form, parts = Multipart(pieces_of(body, chance), 'multipart/form-data; boundary="edge"'), []
    while (part := await form.next_part()) is not None:
        content = b""
        while piece := await form.read():
            content += piece
        parts.append((part["filename"], content))
    return parts


@pytest.mark.parametrize("seed", range(30))
async def test_a_form_is_parsed_however_it_is_cut_up_and_never_when_cut_short(seed):
    chance = random.Random(seed)
    near_misses = [b"\r", b"\r\n", b"\r\n--edg.", b"\r\n--edge-x", b"\r\n--edgeX", b"x--edge\r\n", b"\0"]
    parts = [
        (f'/a b;"{n}%41é', b"".join(chance.choices(near_misses, k=chance.randrange(9)))) for n in range(3)
    ]
    body = chance.choice([b"", b"preamble\r\n"])
    for name, content in parts:
        disposition = f'Content-Disposition: form-data; name=file; filename="{name.replace(chr(34), "%22")}"'
        body += b"--edge\r\n%b\r\n\r\n%b\r\n" % (disposition.encode(), content)
    body += b"--edge--"
    assert await parse(body + chance.choice([b"", b"\r\n"]), chance) == parts
    with pytest.raises(Refusal, match="ends before"):
        await parse(body[: chance.randrange(len(body))], chance)
