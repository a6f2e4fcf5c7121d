"""Checking the names that a guest asks of the addresses that its domains have opened.

This is no proxy. The firewall holds a connection's segments for a verdict until its names are known, and then
leaves it alone. So the guest talks to the server itself, a connection costs the nodelet no descriptor, and
while there is no nodelet the held segments are merely lost, which TCP mends.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import structlog
from cachetools import LRUCache
from pydantic import ConfigDict, TypeAdapter, ValidationError

from aenv_core import guest
from aenv_core.files import write_atomically
from aenv_nodelet.network import plumbing, rules
from aenv_nodelet.network.flows import ACK, SYN, Flow, Segment, Verdict
from aenv_nodelet.network.nfqueue import Packet, Queue
from aenv_nodelet.network.server_names import Reader, Refused

log = structlog.get_logger()

# Where servers are shared by name, so that a protocol with no name is suspect.
WEB_PORTS = (80, 443)
TURN_SECONDS = 0.002
# For each slot. A flow that is pushed out of the first is reset when it next sends.
UNSETTLED_BYTES, SETTLED_BYTES = 4 << 20, 512 << 10
# What a flow costs beyond its line.
ENTRY_BYTES = 256

_GUEST = int.from_bytes(socket.inet_aton(guest.ADDRESS))
# The guest's port, and the server's address and port.
Key = tuple[int, int, int]
_LINE = TypeAdapter(tuple[Key, Flow], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))


@dataclass(frozen=True)
class Policy:
    # See `rules.policy_mark`.
    mark: int
    allows_name: Callable[[str], bool]
    # The names whose lookups gave an address.
    names_at: Callable[[int], list[str]]


class Turns:
    """Shares at most half of the event loop's time among a node's inspectors, in order of arrival."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._owed = 0.0

    async def take(self, work: Callable[[], None]) -> None:
        async with self._lock:
            started = time.thread_time()
            work()
            self._owed += time.thread_time() - started
            if self._owed >= TURN_SECONDS:
                rest, self._owed = self._owed, 0
                await asyncio.sleep(rest)


class FlowTable:
    """A slot's flows, as lines of JSON. Each change is appended to a file, for the next nodelet."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unsettled, self._settled = (
            LRUCache[Key, bytes](most, lambda line: len(line) + ENTRY_BYTES)
            for most in (UNSETTLED_BYTES, SETTLED_BYTES)
        )
        # How much may be appended before the file is written afresh.
        self._room = 0
        with contextlib.suppress(FileNotFoundError):
            for line in path.read_bytes().splitlines(keepends=True):
                # A line is torn only if its nodelet died before it let the segment pass.
                with contextlib.suppress(ValidationError):
                    self._put(*_LINE.validate_json(line))

    def get(self, key: Key) -> Flow | None:
        line = self._unsettled.get(key) or self._settled.get(key)
        return _LINE.validate_json(line)[1] if line else None

    def save(self, flows: dict[Key, Flow]) -> None:
        lines = b"".join(self._put(key, flow) for key, flow in flows.items())
        try:
            if len(lines) > self._room:
                whole = b"".join([*self._settled.values(), *self._unsettled.values()])
                write_atomically(self._path, whole)
                self._room = len(whole) + SETTLED_BYTES
            elif lines:
                with self._path.open("ab") as file:
                    file.write(lines)
                self._room -= len(lines)
        except OSError as error:
            # The next nodelet must not trust a file that is behind.
            self._path.unlink(missing_ok=True)
            self._room = 0
            log.warning("cannot note a sandbox's connections", error=str(error))

    def _put(self, key: Key, flow: Flow) -> bytes:
        """Returns the line, if it is new."""
        line = _LINE.dump_json((key, flow)) + b"\n"
        before = self._unsettled.pop(key, None) or self._settled.pop(key, None)
        (self._settled if flow.is_settled else self._unsettled)[key] = line
        return b"" if line == before else line


class Inspector:
    def __init__(self, namespace: Path, table: Path, turns: Turns, policy: Policy) -> None:
        self.policy = policy
        self._table = FlowTable(table)
        self._turns = turns
        self._loop = asyncio.get_running_loop()
        self._turn: asyncio.Task[None] | None = None
        with plumbing.inside(namespace):
            self._queue = Queue()
        self._loop.add_reader(self._queue.socket.fileno(), self._get_in_line)

    async def close(self) -> None:
        self._loop.remove_reader(self._queue.socket.fileno())
        self._queue.socket.close()
        if self._turn:
            self._turn.cancel()
            await asyncio.wait([self._turn])

    def _get_in_line(self) -> None:
        self._loop.remove_reader(self._queue.socket.fileno())
        self._turn = self._loop.create_task(self._turns.take(self._work))

    def _work(self) -> None:
        self._loop.add_reader(self._queue.socket.fileno(), self._get_in_line)
        flows: dict[Key, Flow] = {}
        marks: list[tuple[Packet, int | None]] = []
        deadline = time.monotonic() + TURN_SECONDS
        while time.monotonic() < deadline and (packet := self._queue.receive()):
            verdict = self._judge(packet, flows)
            marks.append((packet, None if verdict is Verdict.DROP else self.policy.mark | verdict))
        # First, so that the next nodelet knows of every byte that a server has.
        self._table.save(flows)
        self._queue.answer(marks)

    def _judge(self, packet: Packet, flows: dict[Key, Flow]) -> Verdict:
        """`flows` holds those of this turn. The packet's mark is its connection's."""
        segment = Segment.of(packet.data)
        outbound = segment.source[0] == _GUEST
        client, server = (segment.source, segment.destination)[:: 1 if outbound else -1]
        key = (client[1], *server)
        flow = flows.get(key) or self._table.get(key)
        if segment.flags & SYN:
            if outbound or not segment.flags & ACK:
                return Verdict.DROP
            if not flow or flow.acknowledged or flow.first != segment.acknowledgement:
                flow = Flow(segment.acknowledgement, Reader(may_be_nameless=server[1] not in WEB_PORTS))
        shown = packet.mark & rules.VERDICT_BITS
        if packet.mark - shown != self.policy.mark and not self._outlives_its_policy(flow, server[0]):
            return Verdict.REFUSE
        if shown not in (Verdict.SHOW_GUESTS, Verdict.SHOW_BOTH) and not segment.flags & SYN:
            return Verdict.SHOW_NONE
        if not flow:
            return Verdict.REFUSE
        flows[key] = flow
        try:
            return (
                flow.from_guest(segment, self.policy.allows_name) if outbound else flow.from_server(segment)
            )
        except Refused as reason:
            log.debug("refused a guest's connection", reason=str(reason))
            return Verdict.REFUSE

    def _outlives_its_policy(self, flow: Flow | None, address: int) -> bool:
        allowed = [self.policy.allows_name(name) for name in self.policy.names_at(address)]
        if not flow:
            # It was opened unread, and may be for any of the names.
            return any(allowed) and all(allowed)
        return any(allowed) and (not flow.name or self.policy.allows_name(flow.name))
