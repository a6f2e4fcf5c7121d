"""The little of DNS's wire format (RFC 1035, RFC 6891) that a forwarder needs.

A guest's query is never passed on: a new one is made from its question, so nothing else in it gets out.
"""

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass

# id, flags, and the counts of questions, answers, authority records and additional records
HEADER = struct.Struct("!6H")
# type, class, time to live, length of the data
RECORD = struct.Struct("!HHIH")
RESPONSE, OPCODE, RECURSION_DESIRED, RECURSION_AVAILABLE, RCODE = 0x8000, 0x7800, 0x100, 0x80, 0xF
NOERROR, SERVFAIL, REFUSED = 0, 2, 5
A, PTR, OPT, SVCB, HTTPS, IXFR, AXFR = 1, 12, 41, 64, 65, 251, 252
INTERNET = 1
# The largest answer that crosses any path whole.
MAX_UDP_BYTES = 1232
# As many addresses as fit 512 bytes beside the longest name.
MAX_ANSWERS = 15
# Stands for the name in the question.
_AS_ASKED = b"\xc0\x0c"


@dataclass(frozen=True)
class Query:
    id: bytes
    # The name, type and class, as they came.
    question: bytes
    # Lower case. A byte that no host name has is written \xNN, so a dot always parts two labels.
    name: str
    # The largest answer that the asker takes over UDP, if it said.
    udp_bytes: int | None

    @property
    def is_ordinary(self) -> bool:
        kind, family = struct.unpack("!HH", self.question[-4:])
        return family == INTERNET and kind not in (IXFR, AXFR)

    @property
    def asks_for_bindings(self) -> bool:
        """Service bindings (RFC 9460) offer a client QUIC, and the keys with which to encrypt its hello."""
        return int.from_bytes(self.question[-4:-2]) in (SVCB, HTTPS)

    def onward(self, new_id: bytes) -> bytes:
        extension = b"\0" + RECORD.pack(OPT, self.udp_bytes, 0, 0) if self.udp_bytes else b""
        head = HEADER.pack(int.from_bytes(new_id), RECURSION_DESIRED, 1, 0, 0, bool(extension))
        return head + _folded(self.question) + extension

    def is_answered_by(self, reply: bytes, sent_id: bytes) -> bool:
        echoed = reply[HEADER.size : HEADER.size + len(self.question)]
        is_response = bool(int.from_bytes(reply[2:4]) & RESPONSE)
        return reply[:2] == sent_id and is_response and _folded(echoed) == _folded(self.question)

    def relayed(self, reply: bytes) -> bytes:
        return self.id + reply[2 : HEADER.size] + self.question + reply[HEADER.size + len(self.question) :]

    def failure(self, code: int) -> bytes:
        return self._reply(code, [])

    def answer(self, kind: int, values: Iterable[bytes]) -> bytes:
        """For a name that has records of only this kind. No cache keeps them."""
        asked = values if int.from_bytes(self.question[-4:-2]) == kind else ()
        return self._reply(
            NOERROR, [_AS_ASKED + RECORD.pack(kind, INTERNET, 0, len(it)) + it for it in asked]
        )

    def _reply(self, code: int, records: list[bytes]) -> bytes:
        flags = RESPONSE | RECURSION_DESIRED | RECURSION_AVAILABLE | code
        head = HEADER.pack(int.from_bytes(self.id), flags, 1, len(records), 0, 0)
        return b"".join([head, self.question, *records])


def encode_name(name: str) -> bytes:
    return b"".join(bytes([len(label)]) + label for label in name.encode().split(b".")) + b"\0"


def read_query(message: bytes) -> Query | None:
    """None unless it is a standard query with one question."""
    if len(message) < HEADER.size:
        return None
    _, flags, questions, *_ = HEADER.unpack_from(message)
    if flags & (RESPONSE | OPCODE) or questions != 1:
        return None
    labels, offset = [], HEADER.size
    while offset < len(message) and (length := message[offset]):
        label = message[offset + 1 : offset + 1 + length].lower()
        labels.append(re.sub(rb"[^a-z0-9_-]", lambda odd: b"\\x%02x" % odd[0][0], label))
        offset += 1 + length
        if length > 63 or offset - HEADER.size > 254:
            return None
    end = offset + 5
    if end > len(message):
        return None
    udp_bytes = None
    if message[end : end + 3] == b"\0" + OPT.to_bytes(2):
        udp_bytes = min(max(int.from_bytes(message[end + 3 : end + 5]), 512), MAX_UDP_BYTES)
    return Query(message[:2], message[HEADER.size : end], b".".join(labels).decode(), udp_bytes)


def response_code(reply: bytes) -> int:
    return reply[3] & RCODE


def addresses(reply: bytes) -> list[int]:
    """The IPv4 addresses among the answers, up to any damage.

    Whose they are is not checked: the owner of a name could give it any address, through a CNAME or not.
    """
    found = []
    try:
        _, _, _, answers, _, _ = HEADER.unpack_from(reply)
        offset = _after_name(reply, HEADER.size) + 4
        for _ in range(answers):
            offset = _after_name(reply, offset)
            kind, family, _, length = RECORD.unpack_from(reply, offset)
            offset += RECORD.size
            if (kind, family, length) == (A, INTERNET, 4):
                found.append(struct.unpack_from("!I", reply, offset)[0])
            offset += length
    except (IndexError, struct.error):
        pass
    return found


def _after_name(message: bytes, offset: int) -> int:
    while 0 < message[offset] < 0xC0:
        offset += 1 + message[offset]
    return offset + (2 if message[offset] else 1)


def _folded(question: bytes) -> bytes:
    return question[:-4].lower() + question[-4:]
