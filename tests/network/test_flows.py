"""Reading names from a connection's segments, with no kernel."""

import contextlib
import random

import h11
import pytest

from aenv_nodelet.network import inspector
from aenv_nodelet.network.flows import ACK, FIN, URG, Flow, Segment, Verdict
from aenv_nodelet.network.server_names import MAX_HEAD_BYTES, Reader, Refused
from tests.network.wire import ENCRYPTED_CLIENT_HELLO, get, hello, in_records, with_extension

GOOD, EVIL = "good.test", "evil.test"
CHUNKED = get(GOOD, "Transfer-Encoding: chunked", method="POST")
HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class FakeConnection:
    """Its sequence numbers wrap within the first hundred bytes."""

    def __init__(self, may_be_nameless=False):
        self.flow = Flow(2**32 - 100, Reader(may_be_nameless))
        self.asked = []

    def send(self, offset, data, flags=0):
        segment = Segment((0, 0), (0, 0), (self.flow.first + offset) % 2**32, 0, ACK | flags, data)
        with contextlib.suppress(Refused):
            return self.flow.from_guest(segment, lambda name: self.asked.append(name) or name == GOOD)
        return Verdict.REFUSE

    def acknowledge(self, offset):
        return self.flow.from_server(Segment((0, 0), (0, 0), 0, (self.flow.first + offset) % 2**32, ACK, b""))

    def carry(self, stream, chance):
        """In segments of any size. Returns how many bytes passed."""
        offset, most = 0, chance.choice([3, 40, 1400]) if len(stream) < 5000 else 1400
        while offset < len(stream):
            data = stream[offset : offset + chance.randint(1, most)]
            if self.send(offset, data) is Verdict.REFUSE:
                break
            offset += len(data)
            self.acknowledge(offset)
        return offset


PASSING = {
    "a hello": hello(GOOD),
    "a hello in many records": in_records(hello(GOOD), 3),
    "a browser's hello": with_extension(hello(GOOD), ENCRYPTED_CLIENT_HELLO, hello(EVIL) * 4),
    "case, a final dot and a port": get("Good.TEST.:8080"),
    "a request typed by hand": b"\r\nGET /\xc3\xbc HTTP/1.0\nhost:good.test\n\n",
    "an absolute target": get(GOOD, target=f"http://{GOOD}/?http://{EVIL}"),
    "a request as a body": get(GOOD, f"Content-Length: {len(get(EVIL))}") + get(EVIL) + get(GOOD),
    "chunks": CHUNKED + b"%x;a=b\r\n%b\r\n0\r\nSum: 1\r\n\r\n" % (len(get(EVIL)), get(EVIL)) + get(GOOD),
    "a WebSocket": get(GOOD, "Upgrade: websocket") + b"\x81\x85mask" + bytes(5),
    "a declined h2c": get(GOOD, "Upgrade: h2c") + get(GOOD),
    "a tunnel": get(GOOD, method="CONNECT", target=f"{GOOD}:443") + hello(GOOD),
}
REFUSED = {
    "a hello": hello(EVIL),
    "a hello in many records": in_records(hello(EVIL), 3),
    "no server name": hello(None),
    "two server names": with_extension(hello(EVIL), 0, b"\0\x0c\0\0\x09good.test"),
    "an alert before the hello": b"\x15\3\1\0\2\1\x5a" + hello(EVIL),
    "a record of an odd version": b"\x16\1\0" + hello(EVIL)[3:],
    "a request": get(EVIL),
    "a second request": get(GOOD) + get(EVIL),
    "a request after chunks": CHUNKED + b"1\r\nx\r\n0\r\n\r\n" + get(EVIL),
    "a request after a declined upgrade": get(GOOD, "Upgrade: websocket") + get(EVIL),
    "no protocol after a request": get(GOOD) + b"\0",
    "no host": b"GET / HTTP/1.0\r\n\r\n",
    "two hosts": get(GOOD, f"Host: {EVIL}"),
    "a folded host": get(GOOD, f" .{EVIL}"),
    "a space before the colon": get(GOOD, f"Host : {EVIL}"),
    "a bare carriage return": get(GOOD, f"A: b\rHost: {EVIL}"),
    "an absolute target": get(GOOD, target=f"http://{EVIL}/"),
    "a user in the target": get(GOOD, target=f"http://{GOOD}:80@{EVIL}/"),
    "a tunnel": get(GOOD, method="CONNECT", target=f"{EVIL}:443"),
    "a hello in a tunnel": get(GOOD, method="CONNECT", target=f"{GOOD}:443") + hello(EVIL),
    "HTTP/0.9": b"GET http://evil.test/\r\n",
    "HTTP/2": HTTP2[:16],
    "an accepted h2c": get(GOOD, "Upgrade: h2c") + HTTP2[:16],
    "a method that looks like SSH": get(EVIL, method="SSH-2.0-x"),
    "tabs in the first line": b"GET\t/\tHTTP/1.1\r\nHost: evil.test\r\n\r\n",
    "two lengths": get(GOOD, "Content-Length: 9", "Transfer-Encoding: chunked"),
    "a chunk that ends in a line feed": CHUNKED + b"1;\n",
    "an endless head": get(GOOD, "A: " + "a" * MAX_HEAD_BYTES),
}


@pytest.mark.parametrize("case", PASSING)
def test_an_allowed_name_passes_however_it_is_cut(case):
    for seed in range(5):
        connection = FakeConnection()
        assert connection.carry(PASSING[case], random.Random(seed)) == len(PASSING[case])
        assert set(connection.asked) == {GOOD}


@pytest.mark.parametrize("case", REFUSED)
def test_any_other_never_arrives_whole(case):
    for seed in range(5):
        connection = FakeConnection(may_be_nameless=True)
        assert connection.carry(REFUSED[case], random.Random(seed)) < len(REFUSED[case])


@pytest.mark.parametrize(
    ("stream", "on_web_ports"),
    [(b"SSH-2.0-OpenSSH_9.2\r\n", True), (b"EHLO me\r\n", False), (b"\0\0\0\x08\x04\xd2\x16\x2f", False)],
)
def test_a_protocol_with_no_name_is_left_alone_except_on_the_webs_ports(stream, on_web_ports):
    for may_be_nameless, passes in ((True, True), (False, on_web_ports)):
        connection = FakeConnection(may_be_nameless)
        connection.carry(stream, random.Random(0))
        assert connection.flow.verdict is (Verdict.SHOW_NONE if passes else Verdict.REFUSE)


def test_a_head_cannot_be_ended_by_a_close_or_changed_by_urgent_data():
    assert FakeConnection().send(0, get(EVIL)[:-2], FIN) is Verdict.REFUSE
    assert FakeConnection().send(0, get(GOOD), URG) is Verdict.REFUSE
    connection = FakeConnection()
    assert connection.send(0, get(GOOD)) is Verdict.SHOW_BOTH
    assert connection.send(0, get(GOOD)[:-6], FIN) is Verdict.REFUSE


def test_a_connection_is_left_alone_only_once_the_server_has_its_hello():
    connection, sent = FakeConnection(), hello(GOOD)
    assert connection.send(100, sent[100:]) is Verdict.DROP
    assert connection.send(0, sent) is connection.acknowledge(len(sent) - 1) is Verdict.SHOW_BOTH
    assert connection.acknowledge(len(sent)) is Verdict.SHOW_NONE


def hosts_served(stream):
    """As another parser reads it."""
    hosts = []
    with contextlib.suppress(h11.RemoteProtocolError):
        while stream:
            server = h11.Connection(h11.SERVER)
            server.receive_data(stream)
            while (event := server.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                if isinstance(event, h11.Request):
                    hosts += [value for name, value in event.headers if name == b"host"]
            stream = server.trailing_data[0] if server.their_state in (h11.DONE, h11.MUST_CLOSE) else b""
    return hosts


def test_no_damage_loss_or_resending_gets_another_host_to_a_server():
    chance, served = random.Random(1), 0
    parts = [stream for stream in (*PASSING.values(), *REFUSED.values()) if len(stream) < 600]
    for _ in range(1500):
        honest = bytearray(b"".join(chance.choices(parts, k=3)))
        for _ in range(chance.randrange(3)):
            at = chance.randrange(len(honest))
            honest[at : at + chance.randrange(2)] = chance.choice(
                [b"", b"\n", b"\r", b" ", b"1", b"\0", b":"]
            )
        streams = [bytes(honest.replace(b"evil", b"good")), bytes(honest.replace(b"good", b"evil"))]
        connection, arrived = FakeConnection(), b""
        for _ in range(30):
            start = max(0, chance.choice([len(arrived), connection.flow.sent]) + chance.choice([0, 0, -9, 9]))
            data = streams[chance.random() < 0.2][start : start + chance.randrange(1, 90)]
            if (verdict := connection.send(start, data)) is Verdict.REFUSE:
                break
            if verdict is not Verdict.DROP and start <= len(arrived) and chance.random() < 0.7:
                arrived += data[len(arrived) - start :]
                connection.acknowledge(len(arrived))
        hosts = hosts_served(arrived)
        assert not any(b"evil" in host for host in hosts), arrived
        served += len(hosts)
    assert served > 300


def test_a_damaged_hello_is_read_or_refused():
    chance, whole = random.Random(2), hello(GOOD)
    for _ in range(2000):
        damaged = bytearray(whole)
        for _ in range(chance.randint(1, 4)):
            damaged[chance.randrange(200)] = chance.choice([0, 1, 255, chance.randrange(256)])
        connection = FakeConnection()
        if connection.send(0, bytes(damaged)) is not Verdict.REFUSE:
            assert connection.asked == [GOOD] or connection.flow.reader.pending == damaged


def test_the_table_of_flows_is_bounded_and_outlives_its_nodelet(tmp_path):
    path, connection = tmp_path / "flows", FakeConnection()
    connection.carry(get(GOOD, "A: " + "\xff" * 30_000)[:-1], random.Random(0))
    table = inspector.FlowTable(path)
    for port in range(300):
        table.save({(port, 1, 80): connection.flow})
        assert path.stat().st_size < 3 * inspector.UNSETTLED_BYTES
    assert table.get((0, 1, 80)) is None
    with path.open("ab") as file:
        file.write(b'[[299,1,80],{"fir')
    assert inspector.FlowTable(path).get((299, 1, 80)) == connection.flow
