"""As much of the E2B API as the benchmark times, with none of an SDK's own cost."""

import json
import time
from dataclasses import dataclass
from typing import Any

import httpx

from aenv_cli.client.envd import FRAME_HEAD, frames
from aenv_cli.client.login import Login
from aenv_core import timings
from aenv_core.errors import AenvError, Unavailable
from aenv_core.guest import ENVD_PORT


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


class Client:
    def __init__(self, login: Login) -> None:
        self._key = {"X-API-Key": login.key}
        self._http = httpx.AsyncClient(
            base_url=login.url,
            timeout=600,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=300),
            verify=login.tls(),
            trust_env=False,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def call(self, method: str, path: str, body: object = None) -> Any:
        reply = await self._send(method, path, headers=self._key, json=body)
        return reply.json() if reply.content else None

    async def timed(self, path: str, body: object) -> Timed:
        """A POST, and what the cluster says of where its time went."""
        began = time.perf_counter()
        reply = await self._send("POST", path, headers=self._key | {timings.ASK_HEADER: "1"}, json=body)
        milliseconds = (time.perf_counter() - began) * 1000
        stages = timings.parse(reply.headers.get(timings.ANSWER_HEADER, ""))
        return Timed(reply.json() if reply.content else None, milliseconds, stages)

    async def run(self, sandbox: Sandbox, command: str) -> None:
        """Runs it in a login shell, as the SDKs do. Raises unless it succeeds."""
        request = json.dumps({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", command]}, "stdin": False})
        headers = {
            "E2b-Sandbox-Id": sandbox.id,
            "E2b-Sandbox-Port": str(ENVD_PORT),
            "X-Access-Token": sandbox.token,
            "Content-Type": "application/connect+json",
        }
        content = FRAME_HEAD.pack(0, len(request)) + request.encode()
        data = (await self._send("POST", "/process.Process/Start", headers=headers, content=content)).content
        for message in frames([data]):
            if (end := message.get("event", {}).get("end")) is not None and not end.get("exitCode"):
                return
        raise AenvError(f"the command {command!r} failed in sandbox {sandbox.id}")

    async def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            reply = await self._http.request(method, path, **options)
        except httpx.HTTPError as error:
            raise Unavailable(
                f"cannot reach {self._http.base_url}: {error or type(error).__name__}"
            ) from None
        if reply.is_error:
            raise AenvError(f"{method} {path} failed with {reply.status_code}: {reply.text[:500]}")
        return reply
