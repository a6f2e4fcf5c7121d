"""Following the requests and replies in a tunnel, to tell whom a failed one is to be blamed on.

A tunnel that closes in the middle of a request looks the same whether its client hung up or its gateway died.
So each gateway keeps one more connection open, its lifeline, and only the end of that is the platform's
fault. Nothing that a guest sends can cut a lifeline.
"""

import asyncio
import re
import time
from collections import deque

import httptools

from aenv_core.guest import ENVD_PORT
from aenv_nodelet.api import command_tap
from aenv_nodelet.sandboxes.sandbox import Sandbox
from aenv_nodelet.sandboxes.timeouts import OVERLAP_BYTES

# A dead gateway's tunnels may close this long before its lifeline does.
TOGETHER_SECONDS = 1
# How envd ends a stream whose timeout has run out.
TIMED_OUT = b'"deadline_exceeded"'
_REQUEST = re.compile(rb"[A-Z-]{3,16} /")
_COMMAND = b"POST /process.Process/"


class Exchanges:
    """Those of one tunnel, which carries one at a time."""

    def __init__(self, sandbox: Sandbox, port: int, gateway: bytes, lifelines: "Lifelines") -> None:
        self.sandbox = sandbox
        self.gateway = gateway
        self._to_envd = port == ENVD_PORT
        self._lifelines = lifelines
        self.is_open = self._is_head = self._answered = False
        # None unless a reply is awaited. After a change of protocol a request is open for good.
        self._parser: httptools.HttpResponseParser | None = None
        # From before the tunnel was joined, so that the first request counts the wait for its guest.
        self._before = sandbox.delays.read()
        # The end of a command's output so far. None if there is nothing to look for in the reply.
        self._tail: bytes | None = None
        self._tap: command_tap.CommandTap | None = None

    def note_sent(self, data: bytes) -> None:
        if self._answered:
            self._before, self._answered = self.sandbox.delays.read(), False
        if not self.is_open and _REQUEST.match(data):
            self.is_open, self._is_head = True, data.startswith(b"HEAD ")
            self._parser = httptools.HttpResponseParser(self)
            self._tail = b"" if self._to_envd and data.startswith(_COMMAND) else None
            self.sandbox.requests.begin()
            self._lifelines.open.add(self)
            if (
                self._to_envd
                and command_tap.START.match(data)
                and self.sandbox.trajectory.outbox.takes_commands
            ):
                self._tap = command_tap.CommandTap(self.sandbox)
        if self._tap:
            self._tap.note_sent(data)

    def note_received(self, data: bytes) -> None:
        """To be called before the bytes are passed on."""
        self._answered, delays = True, self.sandbox.delays
        if self._to_envd and delays.read().seconds > self._before.seconds:
            if TIMED_OUT in data:
                delays.note_given_up(self._before)
            elif self._tail is not None:
                output = self._tail + data
                self._tail = None if delays.note_output(self._before, output) else output[-OVERLAP_BYTES:]
        if self._tap:
            self._tap.note_received(data)
        if self._parser:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade:
                self._parser = None
            except httptools.HttpParserError:
                self.finish()

    def note_hang_up(self, *, reset: bool) -> None:
        """The gateway's side has closed. It resets a tunnel whose client has given up on a request."""
        if reset:
            self.sandbox.delays.note_given_up(self._before)
        if self.is_open:
            self._lifelines.note_dropped(self)
            self.finish()

    def finish(self) -> None:
        if self._tap:
            self._tap.finish()
            self._tap = None
        if self.is_open:
            self.is_open, self._parser = False, None
            self.sandbox.requests.end()
            self._lifelines.open.discard(self)

    def on_headers_complete(self) -> None:
        if self._is_head:
            self.on_message_complete()

    def on_message_complete(self) -> None:
        if self._parser and self._parser.get_status_code() >= 200:
            self.finish()


class Lifelines:
    def __init__(self, deadline_scale: float) -> None:
        self._together = TOGETHER_SECONDS * deadline_scale
        self.open: set[Exchanges] = set()
        # Those that a gateway has closed in the middle, and when.
        self._dropped: deque[tuple[float, Exchanges]] = deque()

    def note_dropped(self, exchanges: Exchanges) -> None:
        self._forget_old()
        self._dropped.append((time.monotonic(), exchanges))

    def note_lost(self, gateway: bytes) -> None:
        self._forget_old()
        cut = [*self.open, *(exchanges for _, exchanges in self._dropped)]
        for sandbox in {exchanges.sandbox for exchanges in cut if exchanges.gateway == gateway}:
            sandbox.requests.note_cut("a gateway stopped")

    def _forget_old(self) -> None:
        while self._dropped and self._dropped[0][0] < time.monotonic() - self._together:
            self._dropped.popleft()


class Lifeline(asyncio.Protocol):
    def __init__(self, gateway: bytes, lifelines: Lifelines) -> None:
        self._gateway = gateway
        self._lifelines = lifelines

    def connection_lost(self, exc: Exception | None) -> None:
        self._lifelines.note_lost(self._gateway)
