"""The little that a hub reads and writes of IPv4 packets, whose headers the kernel has checked. No I/O."""

import struct

_ICMP, _TCP = 1, 6
_ECHO_REQUEST, _UNREACHABLE, _NO_HOST = 8, 3, 1
_SYN = 0x2
# version and length, TOS, total length, id, fragment, TTL, protocol, checksum, source, destination
_IP_HEADER = struct.Struct("!BBHHHBBH4s4s")


def has_news(packet: bytes) -> bool:
    """False for a TCP segment that neither opens a connection nor carries data, and for an ICMP error."""
    payload = _payload(packet)
    if packet[9] == _TCP and len(payload) >= 20:
        return bool(payload[13] & _SYN) or len(payload) > (payload[12] >> 4) * 4
    return packet[9] != _ICMP or payload[:1] == bytes([_ECHO_REQUEST])


def unreachable(packet: bytes) -> bytes | None:
    """The ICMP error that says no host has the packet's destination. None for what gets no such answer."""
    if packet[9] == _ICMP and not has_news(packet):
        return None
    quoted = packet[: len(packet) - len(_payload(packet)) + 8]
    message = _with_checksum(bytes([_UNREACHABLE, _NO_HOST]) + bytes(6) + quoted, 2)
    size = _IP_HEADER.size + len(message)
    head = _IP_HEADER.pack(0x45, 0, size, 0, 0, 64, _ICMP, 0, packet[16:20], packet[12:16])
    return _with_checksum(head, 10) + message


def _with_checksum(data: bytes, at: int) -> bytes:
    """The one's complement sum of words is their number modulo 0xFFFF."""
    checksum = -int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF
    return data[:at] + checksum.to_bytes(2) + data[at + 2 :]


def _payload(packet: bytes) -> bytes:
    return packet[(packet[0] & 0xF) * 4 :]
