"""Netlink's framing: requests, replies and attributes. See netlink(7)."""

import os
import socket
import struct
from typing import Self

ROUTE = 0
NETFILTER = 12

NLM_F_REQUEST = 0x1
NLM_F_ACK = 0x4
NLM_F_REPLACE = 0x100
NLM_F_EXCL = 0x200
NLM_F_CREATE = 0x400
NLM_F_DUMP = 0x300
NLMSG_ERROR = 2
NLMSG_DONE = 3
NLA_F_NESTED = 0x8000
NLA_TYPE_MASK = 0x3FFF

# length, type, flags, sequence number, port
HEADER = struct.Struct("=IHHII")
# length, type
ATTRIBUTE = struct.Struct("=HH")
u32 = struct.Struct("=I").pack


def attribute(kind: int, value: bytes) -> bytes:
    return ATTRIBUTE.pack(ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *members: bytes) -> bytes:
    return attribute(kind | NLA_F_NESTED, b"".join(members))


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    found = {}
    while offset < len(data):
        length, kind = ATTRIBUTE.unpack_from(data, offset)
        found[kind & NLA_TYPE_MASK] = data[offset + ATTRIBUTE.size : offset + length]
        offset += length + -length % 4
    return found


def message(kind: int, body: bytes, flags: int = 0) -> bytes:
    return HEADER.pack(HEADER.size + len(body), kind, flags | NLM_F_REQUEST, 0, 0) + body


def check(reply: bytes, action: str) -> None:
    """If the message is a refusal, raises an OSError that says "cannot `action`"."""
    if HEADER.unpack_from(reply)[1] in (NLMSG_ERROR, NLMSG_DONE):
        number = -struct.unpack_from("=i", reply, HEADER.size)[0]
        if number:
            raise OSError(number, f"cannot {action}: {os.strerror(number)}")


class Netlink:
    """A blocking socket, which stays in the network namespace of the thread that made it."""

    def __init__(self, protocol: int) -> None:
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def request(self, action: str, kind: int, body: bytes, flags: int = 0) -> list[bytes]:
        """Returns the bodies of the replies. A refusal is an OSError that says "cannot `action`"."""
        self.socket.send(message(kind, body, flags | NLM_F_ACK))
        replies: list[bytes] = []
        while True:
            data, offset = self.socket.recv(32768), 0
            while offset < len(data):
                length, reply, *_ = HEADER.unpack_from(data, offset)
                if reply in (NLMSG_ERROR, NLMSG_DONE):
                    check(data[offset:], action)
                    return replies
                replies.append(data[offset + HEADER.size : offset + length])
                offset += length + -length % 4
