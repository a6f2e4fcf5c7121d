"""As much of the E2B API as the benchmark times, with none of an SDK's own cost.

It speaks HTTP through h11, as httpx would add a few milliseconds of its own to each step.
"""

import asyncio
import json
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import h11

from aenv_cli.client.envd import FRAME_HEAD, frames
from aenv_cli.client.login import Login
from aenv_core import timings
from aenv_core.errors import AenvError, Unavailable
from aenv_core.guest import ENVD_PORT

REQUEST_SECONDS = 600
_READ_BYTES = 1 << 16


@dataclass(frozen=True)
class Sandbox:
    id: str
    token: str

    @classmethod
    def of(cls, body: dict[str, Any]) -> "Sandbox":
        return cls(body["sandboxID"], body["envdAccessToken"])

    @property
    def path(self) -> str:
        return f"/sandboxes/{self.id}"


@dataclass(frozen=True)
class Timed:
    body: Any
    milliseconds: float
    stages: dict[str, float]


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self._http = h11.Connection(h11.CLIENT)

    async def exchange(self, request: h11.Request, body: bytes) -> tuple[h11.Response, bytes]:
        http, content = self._http, b""
        self.writer.write(http.send(request) + http.send(h11.Data(body)) + http.send(h11.EndOfMessage()))
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await self.reader.read(_READ_BYTES))
            elif isinstance(event, h11.Response):
                head = event
            elif isinstance(event, h11.Data):
                content += event.data
        if http.our_state is http.their_state is h11.DONE:
            http.start_next_cycle()
        else:
            self.writer.close()
        return head, content


class Client:
    def __init__(self, login: Login) -> None:
        self._key = {"X-API-Key": login.key, "Content-Type": "application/json"}
        self._url = urlsplit(login.url)
        self._tls = login.tls() if self._url.scheme == "https" else None
        self._idle: list[_Connection] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop().writer.close()

    async def call(self, method: str, path: str) -> Any:
        _, content = await self._send(method, path, self._key)
        return json.loads(content) if content else None

    async def timed(self, path: str, body: object) -> Timed:
        """A POST, with the cluster's own timing of each stage."""
        headers, began = self._key | {timings.ASK_HEADER: "1"}, time.perf_counter()
        head, content = await self._send("POST", path, headers, json.dumps(body).encode())
        milliseconds = (time.perf_counter() - began) * 1000
        stages = timings.parse(dict(head.headers).get(timings.ANSWER_HEADER.encode(), b"").decode())
        return Timed(json.loads(content) if content else None, milliseconds, stages)

    async def run(self, sandbox: Sandbox, command: str) -> None:
        """Runs a command in a login shell, as the SDKs do. Raises unless it succeeds."""
        request = json.dumps({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", command]}, "stdin": False})
        headers = {
            "E2b-Sandbox-Id": sandbox.id,
            "E2b-Sandbox-Port": str(ENVD_PORT),
            "X-Access-Token": sandbox.token,
            "Content-Type": "application/connect+json",
        }
        body = FRAME_HEAD.pack(0, len(request)) + request.encode()
        _, content = await self._send("POST", "/process.Process/Start", headers, body)
        for message in frames([content]):
            if (end := message.get("event", {}).get("end")) is not None and not end.get("exitCode"):
                return
        raise AenvError(f"the command {command!r} failed in sandbox {sandbox.id}")

    async def _send(
        self, method: str, path: str, headers: dict[str, str], body: bytes = b""
    ) -> tuple[h11.Response, bytes]:
        fields = [("Host", self._url.netloc), ("Content-Length", str(len(body))), *headers.items()]
        connection = None
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                connection = await self._connection()
                request = h11.Request(method=method, target=self._url.path + path, headers=fields)
                head, content = await connection.exchange(request, body)
            self._idle.append(connection)
            connection = None
        except (OSError, h11.ProtocolError) as error:
            cause = str(error) or type(error).__name__
            raise Unavailable(f"cannot reach {self._url.geturl()}: {cause}") from None
        finally:
            if connection:
                connection.writer.close()
        if head.status_code >= 300:
            text = content[:500].decode(errors="replace")
            raise AenvError(f"{method} {path} failed with {head.status_code}: {text}")
        return head, content

    async def _connection(self) -> _Connection:
        while self._idle:
            connection = self._idle.pop()
            if not connection.reader.at_eof() and not connection.writer.is_closing():
                return connection
            connection.writer.close()
        port = self._url.port or (443 if self._tls else 80)
        return _Connection(*await asyncio.open_connection(self._url.hostname, port, ssl=self._tls))
