"""One round of the benchmark: a sandbox's life, with each step timed."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterator
from urllib.parse import quote

from aenv_cli.bench.client import Client, Sandbox
from aenv_core.errors import AenvError

FORKS = 16
# Lets the node finish what the last step left in the background, so that each step is timed alone.
SETTLE_SECONDS = 0.25


class Benchmark:
    def __init__(self, client: Client, template: str) -> None:
        self._client = client
        self._template = template
        self.runtime = ""
        self.milliseconds: dict[str, list[float]] = {}

    async def round(self) -> None:
        client = self._client
        async with contextlib.AsyncExitStack() as stack:

            def own(body: dict[str, object]) -> Sandbox:
                sandbox = Sandbox.of(body)
                stack.push_async_callback(client.call, "DELETE", f"/sandboxes/{sandbox.id}")
                return sandbox

            async with self._alone("create"):
                order = {"templateID": self._template, "autoPause": False, "timeout": 3600}
                sandbox = own(await client.call("POST", "/v2/sandboxes", order))
            with self._timed("first command"):
                await client.run(sandbox, "true")
            async with self._alone("later command"):
                await client.run(sandbox, "true")
            path = f"/sandboxes/{sandbox.id}"
            self.runtime = (await client.call("GET", path))["runtime"]

            async with self._alone("pause"):
                await client.call("POST", f"{path}/pause")
            async with self._alone("resume"):
                await client.call("POST", f"/v2{path}/connect", {"timeout": 3600})
            async with self._alone("snapshot"):
                snapshot = await client.call("POST", f"{path}/snapshots", {})
            stack.push_async_callback(
                client.call, "DELETE", f"/templates/{quote(snapshot['snapshotID'], '')}"
            )
            async with self._alone("rollback"):
                await client.call("POST", f"{path}/rollback", {"snapshotID": snapshot["snapshotID"]})
            async with self._alone(f"fork of {FORKS}"):
                results = await client.call("POST", f"{path}/fork", {"count": FORKS, "timeout": 3600})
            children = [own(result["sandbox"]) for result in results if result.get("sandbox")]
            if len(children) < FORKS:
                raise AenvError(next(result["error"]["message"] for result in results if result.get("error")))
            await asyncio.gather(*(client.run(child, "true") for child in children))
        await asyncio.sleep(4 * SETTLE_SECONDS)

    @contextlib.asynccontextmanager
    async def _alone(self, step: str) -> AsyncIterator[None]:
        await asyncio.sleep(SETTLE_SECONDS)
        with self._timed(step):
            yield

    @contextlib.contextmanager
    def _timed(self, step: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.milliseconds.setdefault(step, []).append((time.perf_counter() - began) * 1000)


def percentile(samples: list[float], rank: int) -> float:
    """The smallest sample that at least `rank` percent of them do not exceed."""
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]
