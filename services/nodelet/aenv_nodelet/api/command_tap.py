"""Reads one command's request and reply as they pass through a tunnel, for the sandbox's trajectory."""

import base64
import binascii
import contextlib
import re

import httptools
from pydantic import BaseModel, ValidationError

from aenv_core.errors import AenvError
from aenv_nodelet.envd import commands
from aenv_nodelet.envd.commands import FRAME_HEAD, MAX_FRAME_BYTES
from aenv_nodelet.sandboxes.sandbox import Sandbox
from aenv_nodelet.sandboxes.trajectory import KEPT_BYTES, Recording

START = re.compile(rb"POST /process\.Process/Start[ ?]")
# Linux starts no program with more than 2 MiB, however JSON spells that.
MAX_REQUEST_BYTES = 16 << 20
# Each costs the node some time. Beyond these, envd is asked for the outcome instead.
MAX_FRAMES = 100_000
# A frame of output as envd writes it. Only the end of that is worth decoding.
_OUTPUT = re.compile(rb'\{"event":\{"data":\{"(stdout|stderr|pty)":"')
_AFTER_OUTPUT = b'"}}}'
_KEPT_DIGITS = (KEPT_BYTES // 3 + 2) * 4


class _Process(BaseModel):
    cmd: str = ""
    args: list[str] | None = None
    cwd: str | None = None
    envs: dict[str, str] | None = None


class _Start(BaseModel):
    process: _Process
    pty: object = None


class _Request:
    def __init__(self) -> None:
        self.user = ""
        self.body = bytearray()
        self.complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"authorization" and value[:6].lower() == b"basic ":
            with contextlib.suppress(ValueError):
                text = base64.b64decode(value[6:]).decode()
                self.user = text.rpartition(":")[0] if ":" in text else text

    def on_body(self, body: bytes) -> None:
        self.body += body[: MAX_REQUEST_BYTES - len(self.body)]

    def on_message_complete(self) -> None:
        self.complete = True


class CommandTap:
    """Whatever either side sends, this never raises, and never holds much."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._request: _Request | None = _Request()
        self._request_parser = httptools.HttpRequestParser(self._request)
        self._reply_parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._recording: Recording | None = None
        self._received = bytearray()
        self._frames = 0

    def note_sent(self, data: bytes) -> None:
        if not (request := self._request):
            return
        with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._request_parser.feed_data(data)
        size = FRAME_HEAD.size + int.from_bytes(request.body[1 : FRAME_HEAD.size])
        # envd starts the command once it has the message, whether or not the request has ended.
        if request.complete or len(request.body) >= size:
            self._request = None
            with contextlib.suppress(ValidationError):
                start = _Start.model_validate_json(request.body[FRAME_HEAD.size : size])
                it = start.process
                asked = commands.Command(
                    [it.cmd, *(it.args or ())], request.user, it.cwd or "", it.envs or {}
                )
                self._recording = self._sandbox.trajectory.begin(asked, terminal=start.pty is not None)
            request.body.clear()

    def note_received(self, data: bytes) -> None:
        if self._reply_parser and self._recording:
            try:
                self._reply_parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self.finish()

    def finish(self, cause: str = "envd did not answer that it had started") -> None:
        if self._recording:
            self._recording.note_left(cause)
        self._request = self._reply_parser = self._recording = None
        self._received.clear()

    def on_body(self, body: bytes) -> None:
        received = self._received
        received += body
        while (recording := self._recording) and len(received) >= FRAME_HEAD.size:
            end = FRAME_HEAD.size + FRAME_HEAD.unpack_from(received)[1]
            if end > MAX_FRAME_BYTES or self._frames >= MAX_FRAMES:
                self.finish()
            elif len(received) < end:
                return
            else:
                self._frames += 1
                try:
                    self._take_frame(recording, end)
                except (AenvError, binascii.Error) as error:
                    self.finish(str(error))

    def _take_frame(self, recording: Recording, end: int) -> None:
        received, stop = self._received, end - len(_AFTER_OUTPUT)
        if (output := _OUTPUT.match(received, FRAME_HEAD.size, end)) and received[stop:end] == _AFTER_OUTPUT:
            digits = received[max(output.end(), stop - _KEPT_DIGITS) : stop]
            recording.note_output(output[1].decode(), binascii.a2b_base64(digits))
            del received[:end]
        elif frame := commands.take_frame(received):
            if frame.error:
                raise frame.error.error()
            for event in frame.events():
                recording.note(event, self._sandbox.guest)
            if frame.event.end:
                self.finish()
