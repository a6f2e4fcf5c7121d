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
        flags |= NLM_F_REQUEST | NLM_F_ACK
        self.socket.send(HEADER.pack(HEADER.size + len(body), kind, flags, 0, 0) + body)
        replies: list[bytes] = []
        while True:
            data, offset = self.socket.recv(32768), 0
            while offset < len(data):
                length, reply, *_ = HEADER.unpack_from(data, offset)
                payload = data[offset + HEADER.size : offset + length]
                if reply in (NLMSG_ERROR, NLMSG_DONE):
                    if number := -struct.unpack_from("=i", payload)[0]:
                        raise OSError(number, f"cannot {action}: {os.strerror(number)}")
                    return replies
                replies.append(payload)
                offset += length + -length % 4
