"""What a service's process shows to Prometheus and to probes. docs/reference/monitoring.md lists it.

It is served on the service's own event loop, so an answer proves that the loop turns.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from http import HTTPStatus

from prometheus_client import REGISTRY, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from aenv_core import timings
from aenv_core.errors import AenvError, Unavailable
from aenv_core.settings_types import Address

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
_MAX_HEAD_BYTES = 16384
_CHECK_SECONDS = 5
_REQUEST_SECONDS = 30

disable_created_metrics()  # type: ignore[no-untyped-call]
CALLS = Histogram("aenv_call_seconds", "Calls that were served", ["call", "status"], buckets=_BUCKETS)
_STAGES = Histogram("aenv_stage_seconds", "Stages of operations", ["stage"], buckets=_BUCKETS)


class _Vitals(Collector):
    def __init__(self) -> None:
        self.gauges: dict[str, tuple[str, str, Callable[[], Mapping[str, float]]]] = {}
        self.started = False
        self.check: Callable[[], Awaitable[object]] | None = None

    def collect(self) -> Iterator[CounterMetricFamily | GaugeMetricFamily]:
        for name, (meaning, label, read) in self.gauges.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, meaning, labels=[label])
            for key, value in read().items():
                family.add_metric([key], value)
            yield family


REGISTRY.register(_vitals := _Vitals())


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
    finally:
        seconds = time.monotonic() - began
        _STAGES.labels(name).observe(seconds)
        timings.add(name, seconds * 1000)


def gauge(name: str, meaning: str, label: str, read: Callable[[], Mapping[str, float]]) -> None:
    """`read` is called at each scrape, and gives a number for each value of the label. `_total` counts."""
    _vitals.gauges[name] = (meaning, label, read)


def ready(check: Callable[[], Awaitable[object]] | None = None) -> None:
    """From now on the service is ready, except while `check` raises."""
    _vitals.started, _vitals.check = True, check


@contextlib.asynccontextmanager
async def serve(listen: Address, stop: asyncio.Event) -> AsyncIterator[None]:
    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        broken = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
        with contextlib.closing(writer), contextlib.suppress(*broken):
            async with asyncio.timeout(_REQUEST_SECONDS):
                method, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")
                status, body = await _answer(rest.partition(b" ")[0].partition(b"?")[0], stop)
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
                    "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if method == b"HEAD" else body))
                await writer.drain()

    try:
        server = await asyncio.start_server(handle, listen.host, listen.port, limit=_MAX_HEAD_BYTES)
    except OSError as error:
        raise Unavailable(f"cannot listen on {listen} (metrics_listen): {error.strerror}") from None
    with contextlib.closing(server):
        yield


async def _answer(path: bytes, stop: asyncio.Event) -> tuple[HTTPStatus, bytes]:
    if path == b"/metrics":
        return HTTPStatus.OK, generate_latest()
    if path not in (b"/livez", b"/readyz"):
        return HTTPStatus.NOT_FOUND, b"there are only /metrics, /livez and /readyz\n"
    if path == b"/readyz" and (problem := await _why_not_ready(stop)):
        return HTTPStatus.SERVICE_UNAVAILABLE, f"{problem}\n".encode()
    return HTTPStatus.OK, b"ok\n"


async def _why_not_ready(stop: asyncio.Event) -> str:
    if stop.is_set() or not _vitals.started:
        return "it is stopping" if stop.is_set() else "it is starting"
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            if _vitals.check:
                await _vitals.check()
    except (AenvError, TimeoutError) as error:
        return str(error) or f"what it depends on did not answer within {_CHECK_SECONDS} s"
    return ""
