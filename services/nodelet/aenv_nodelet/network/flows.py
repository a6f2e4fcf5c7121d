"""Following a guest's TCP connection from the side, segment by segment, until its names are known.

Reading the first segment and then looking away is not enough. A guest can send an allowed hello that never
arrives, say with a short time to live, and then "resend" another in its place. So what was read is kept until
the server acknowledges it, a segment that differs from it is refused, and none passes ahead of the reader.
"""

import enum
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from aenv_nodelet.network.server_names import Reader, Refused

FIN, SYN, RST, ACK, URG = 0x1, 0x2, 0x4, 0x10, 0x20
# source port, destination port, sequence number, acknowledgement, header's length, flags
TCP_HEADER = struct.Struct("!HHIIBB")
# The slot's links carry less. This bounds the work that one segment can cause.
MAX_SEGMENT_BYTES = 2048
# Unacknowledged bytes: far fewer than would let sequence numbers wrap.
MAX_IN_FLIGHT = 1 << 28
# Of what was read and is unacknowledged. Beyond either, new segments are dropped until the server catches up.
MAX_KEPT_BYTES, MAX_KEPT_RUNS = 256 << 10, 1024


class Verdict(enum.IntEnum):
    """What becomes of a segment. The first three let it pass, and say which later ones must be shown."""

    SHOW_NONE = 0
    SHOW_GUESTS = 1
    SHOW_BOTH = 2
    REFUSE = 3
    DROP = 4


class Segment(NamedTuple):
    source: tuple[int, int]
    destination: tuple[int, int]
    sequence: int
    acknowledgement: int
    flags: int
    data: bytes

    @classmethod
    def of(cls, packet: bytes) -> Self:
        """From an IPv4 packet whose headers connection tracking has found whole."""
        start = (packet[0] & 0xF) * 4
        source, destination = struct.unpack_from("!II", packet, 12)
        from_port, to_port, sequence, acknowledgement, words, flags = TCP_HEADER.unpack_from(packet, start)
        data = packet[start + (words >> 4) * 4 :]
        return cls((source, from_port), (destination, to_port), sequence, acknowledgement, flags, data)


@dataclass
class Flow:
    # The sequence number of the guest's first byte, as the server's SYN gave it. Offsets count from there.
    first: int
    reader: Reader
    # The last one asked for.
    name: str = ""
    sent: int = 0
    acknowledged: int = 0
    # The unacknowledged runs of bytes that the reader has read, each after its offset. Bodies are not kept.
    kept: list[tuple[int, bytes]] = field(default_factory=list)
    ended: bool = False
    refused: bool = False

    @property
    def verdict(self) -> Verdict:
        if self.refused:
            return Verdict.REFUSE
        if self.reader.expects == "anything" and not self.kept:
            return Verdict.SHOW_NONE
        return Verdict.SHOW_BOTH if self.acknowledged < self.sent else Verdict.SHOW_GUESTS

    @property
    def is_settled(self) -> bool:
        """Whether no more segments need reading."""
        verdict = self.verdict
        return verdict in (Verdict.REFUSE, Verdict.SHOW_NONE) or (self.ended and verdict != Verdict.SHOW_BOTH)

    def from_server(self, segment: Segment) -> Verdict:
        # A FIN takes a number too.
        if segment.flags & ACK and (offset := self._offset(segment.acknowledgement)) <= self.sent + 1:
            self.acknowledged = done = max(self.acknowledged, min(offset, self.sent))
            self.kept = [
                (max(at, done), run[max(done - at, 0) :]) for at, run in self.kept if at + len(run) > done
            ]
        return self.verdict

    def from_guest(self, segment: Segment, allows: Callable[[str], bool]) -> Verdict:
        """Raises Refused, the first time."""
        if self.verdict in (Verdict.REFUSE, Verdict.SHOW_NONE):
            return self.verdict
        if segment.flags & RST:
            self.ended = True
            return self.verdict
        start = self._offset(segment.sequence)
        end = start + len(segment.data)
        if not self._can_take(start, end):
            return Verdict.DROP
        try:
            self._take(segment, start, end, allows)
        except Refused:
            self.refused, self.kept, self.reader.pending = True, [], b""
            raise
        return self.verdict

    def _can_take(self, start: int, end: int) -> bool:
        if end - start > MAX_SEGMENT_BYTES or start < max(self.acknowledged - MAX_IN_FLIGHT, 0):
            return False
        return end <= self.sent or (
            end <= self.acknowledged + MAX_IN_FLIGHT
            and (start <= self.sent + self.reader.body_bytes or self.reader.expects == "anything")
            and len(self.kept) < MAX_KEPT_RUNS
            and sum(len(run) for _, run in self.kept) < MAX_KEPT_BYTES
        )

    def _take(self, segment: Segment, start: int, end: int, allows: Callable[[str], bool]) -> None:
        if segment.flags & URG:
            raise Refused("it has urgent data, which a server takes out of the stream")
        for at, run in self.kept:
            low, high = max(at, start), min(at + len(run), end)
            if low < high and run[low - at : high - at] != segment.data[low - start : high - start]:
                raise Refused("it sent other bytes in place of earlier ones")
        reader = self.reader
        while self.sent < end:
            if reader.expects == "anything":
                count = end - self.sent
            elif count := min(reader.body_bytes, end - self.sent):
                reader.body_bytes -= count
            else:
                count = self._read(segment.data[self.sent - start :], allows)
            self.sent += count
        if segment.flags & FIN:
            if end < self.sent:
                raise Refused("it ended before bytes that it had sent")
            reader.end()
            self.ended = True

    def _read(self, data: bytes, allows: Callable[[str], bool]) -> int:
        # The server may have seen the end, and would take it for the end of whatever has arrived by then.
        if self.ended:
            raise Refused("it went on after its end")
        count, names = self.reader.read(data)
        for name in names:
            if not allows(name):
                raise Refused(f"the policy does not allow {name}")
            self.name = name
        at, run = self.sent, data[:count]
        if self.kept and self.kept[-1][0] + len(self.kept[-1][1]) == at:
            at, before = self.kept.pop()
            run = before + run
        self.kept.append((at, run))
        return count

    def _offset(self, number: int) -> int:
        """Of the many that a sequence number can stand for, the nearest."""
        return self.sent + (number - self.first - self.sent + 2**31) % 2**32 - 2**31
