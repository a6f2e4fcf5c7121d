"""What has happened to the socket's containers, images and networks, for `docker events` and Compose."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from typing import Any

KEPT = 1024

Event = dict[str, Any]


class Events:
    def __init__(self) -> None:
        self._kept: deque[Event] = deque(maxlen=KEPT)
        self._queues: set[asyncio.Queue[Event]] = set()

    def add(self, kind: str, action: str, actor: str, attributes: Mapping[str, str]) -> None:
        now = time.time_ns()
        event: Event = {
            "Type": kind,
            "Action": action,
            "Actor": {"ID": actor, "Attributes": dict(attributes)},
        }
        event |= {"scope": "local", "time": now // 10**9, "timeNano": now}
        if kind != "network":
            event |= {"status": action, "id": actor} | (
                {"from": attributes["image"]} if "image" in attributes else {}
            )
        self._kept.append(event)
        for queue in self._queues:
            if queue.full():  # its reader has stalled
                queue.get_nowait()
            queue.put_nowait(event)

    async def follow(self, since: int, until: int) -> AsyncGenerator[Event | None, None]:
        """Between those times, of which 0 means now and never. None comes first, once none can be missed."""
        earlier = [it for it in self._kept if since and since <= it["timeNano"] <= (until or it["timeNano"])]
        self._queues.add(queue := asyncio.Queue[Event](64 * KEPT))
        try:
            for old in (None, *earlier):
                yield old
            while not until or (left := until - time.time_ns()) > 0:
                try:
                    async with asyncio.timeout(left / 1e9 if until else None):
                        new = await queue.get()
                except TimeoutError:
                    return
                yield new
        finally:
            self._queues.remove(queue)
