"""A TCP relay before MinIO that misbehaves on request, as S3 and the way to it do."""

import asyncio
import contextlib

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
_THROTTLED = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s"


class FlakyNetwork:
    def __init__(self, port):
        self._port = port
        self.down = False
        # Each names the next request that starts so: to refuse it, or to pass it on and lose its reply.
        self.throttle, self.lose_reply = [], []
        # Cuts a connection after this many more bytes from the server.
        self.cut_after = []
        # Nothing reaches the server while this is clear.
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.held = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self._relays = set()
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.flowing.set()
        for writer in self._relays:
            writer.close()

    async def _relay(self, reader, writer):
        upstream_reader, upstream = await asyncio.open_connection("127.0.0.1", self._port)
        self._relays.add(writer)
        losing = False

        async def requests():
            nonlocal losing
            while (data := await reader.read(1 << 18)) and not self.down:
                if _take(self.throttle, data):
                    writer.write(_THROTTLED % (len(_SLOW_DOWN), _SLOW_DOWN))
                    while await reader.read(1 << 18):
                        pass
                    return
                losing = losing or _take(self.lose_reply, data)
                self.held += not self.flowing.is_set()
                await self.flowing.wait()
                upstream.write(data)
                await upstream.drain()

        async def replies():
            while data := await upstream_reader.read(1 << 18):
                if losing and b" 200 OK" in data:
                    return
                if self.cut_after:
                    self.cut_after[0] -= len(data)
                    if self.cut_after[0] < 0:
                        del self.cut_after[0]
                        return
                writer.write(data)
                await writer.drain()

        async def until_closed(direction):
            with contextlib.suppress(OSError):
                await direction()
            writer.close()
            upstream.close()

        await asyncio.gather(until_closed(requests), until_closed(replies))


def _take(faults, data):
    return bool(faults) and data.startswith(faults[0]) and bool(faults.pop(0))
