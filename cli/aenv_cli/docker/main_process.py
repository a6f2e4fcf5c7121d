"""A container's main process, which envd keeps with its log. docs/reference/envd.md has the protocol."""

import base64
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, NamedTuple, Self

from aenv_cli.client import envd
from aenv_cli.docker.errors import Cut, Refused
from aenv_cli.docker.process import Controls
from aenv_cli.docker.sandbox import Sandbox
from aenv_core.guest import MAIN_TAG

# As an offset: wherever the log ends now.
NOW = 1 << 62


class Run(NamedTuple):
    """The latest. Times are in nanoseconds, by the guest's clock."""

    # Counted from 1.
    number: int
    started: int
    # Where its output begins in the log.
    offset: int
    # 0 while it lasts.
    ended: int
    exit_code: int
    was_signalled: bool
    out_of_memory: bool

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Self:
        end = state.get("end") or {}
        times = [max(int(state.get(name, 0)), 0) % (1 << 63) for name in ("startedNs", "offset", "endedNs")]
        facts = envd.exit_code(end), bool(end) and not end.get("exited"), envd.is_for_memory(end)
        return cls(int(state["run"]), times[0], times[1], times[2], *facts)


class Piece(NamedTuple):
    """Of the log. One with no data only tells the offset."""

    stream: str
    data: bytes
    time: int
    # Of what follows.
    offset: int


class MainProcess(Controls):
    def __init__(self, sandbox: Sandbox, on_news: Callable[[Run], None], *, has_terminal: bool) -> None:
        super().__init__(sandbox, MAIN_TAG, has_terminal=has_terminal)
        self._on_news = on_news

    async def start(self, order: Mapping[str, Any], user: str, number: int) -> Run:
        """Starts the run with that number, exactly once. Raises Refused if its program cannot be run."""
        cuts = 0
        while True:
            try:
                frames = [
                    frame async for frame in self._sandbox.stream("/process.Process/Start", order, user)
                ]
                with envd.checking():
                    return Run.of(frames[0]["state"])
            except Cut as cut:
                cuts = await self._sandbox.recover(cut, cuts, revive=True)
            if (run := await self.look()).number >= number:
                return run

    async def look(self) -> Run:
        found: list[Run] = []
        async for _ in self._follow(None, False, found.append):
            pass
        if not found:
            raise Cut("the sandbox's envd did not tell of the main process")
        return found[-1]

    async def signal(self, number: int, *, stops: bool) -> None:
        with contextlib.suppress(Refused):  # it has just ended
            await self._sandbox.call("/aenv.Main/SendSignal", {"signal": number, "stops": stops})

    async def await_end(self) -> None:
        """Tells of the end sooner than the sandbox's events do. It cannot hibernate meanwhile."""
        async for _ in self._follow(None, True, self._on_news):
            pass

    def read(self, offset: int, *, to_end: bool) -> AsyncGenerator[Piece, None]:
        """The log from that offset: what there is, or with `to_end` all until this run has ended."""
        return self._follow(offset, to_end, self._on_news)

    async def _follow(
        self, offset: int | None, to_end: bool, on_news: Callable[[Run], None]
    ) -> AsyncGenerator[Piece, None]:
        cuts, has_begun = 0, False
        while True:
            try:
                stream = self._sandbox.stream("/aenv.Main/Follow", {"from": offset, "follow": to_end})
                async with contextlib.aclosing(stream) as frames:
                    async for frame in frames:
                        with envd.checking():
                            run, piece = "state" in frame and Run.of(frame["state"]), self._piece(frame)
                        if run:
                            has_begun = True
                            on_news(run)
                        if offset is not None and piece:
                            offset = piece.offset
                            yield piece
                return
            except Cut as cut:
                cuts = await self._sandbox.recover(cut, cuts, revive=not has_begun and not to_end)

    def _piece(self, frame: Mapping[str, Any]) -> Piece | None:
        if "offset" not in frame:
            return None
        stream, data = str(frame.get("stream", "stderr")), base64.b64decode(frame.get("data", ""))
        if "dropped" in frame:
            data = b"[aenv: %d bytes of output were dropped here]\n" % int(frame["dropped"])
        return Piece(stream, data, int(frame.get("timeNs", 0)) % (1 << 63), int(frame["offset"]))
