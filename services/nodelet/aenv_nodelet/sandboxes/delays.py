"""What a sandbox is told and owed for the time that its node has made it wait."""

from collections.abc import Callable
from typing import NamedTuple

from aenv_core.v1.sandbox_pb2 import Notice
from aenv_nodelet.guests.delays import Delay
from aenv_nodelet.sandboxes.timeouts import shows_timeout

# Less than this is as a busy CPU, and goes unmentioned.
NOTABLE_SECONDS = 1
# If its clocks or its peers run through a longer wait, a timeout is taken to have run out, sign or no sign.
HARMFUL_SECONDS = 30


class Reading(NamedTuple):
    """A sandbox's delay so far, as a request begins."""

    seconds: float
    felt_seconds: float


class DelayAccount:
    def __init__(
        self,
        notify: Callable[[Notice.Kind.ValueType, str], None],
        deadline_scale: float,
        peers: Callable[[], list["DelayAccount"]] = list,
    ) -> None:
        """`peers` gives those of its private network. While one of them waits, so may this sandbox."""
        self._peers = peers
        self.delay = Delay()
        self.delay.on_wait = self._note_wait
        self._notify = notify
        self._scale = deadline_scale
        # The delay's total when it was last mentioned, and when the deadline was last set.
        self._told = self._settled = 0.0

    def owed(self) -> float:
        """Seconds to add to the deadline, so that the sandbox has all the time that its user gave it."""
        seconds = self.delay.seconds - self._settled
        return (
            max(seconds, 1) if seconds >= NOTABLE_SECONDS * self._scale or not self.delay.over.is_set() else 0
        )

    def settle(self) -> None:
        self._settled = self.delay.seconds

    def read(self) -> Reading:
        theirs = sum(peer.delay.seconds for peer in self._peers())
        return Reading(self.delay.seconds + theirs, self.delay.felt_seconds + theirs)

    def note_output(self, before: Reading, output: bytes) -> bool:
        """Takes the blame if a command that was delayed tells of a timeout. Returns whether it did."""
        seconds = self.read().felt_seconds - before.felt_seconds
        if starved := seconds >= NOTABLE_SECONDS * self._scale and shows_timeout(output):
            detail = f"a command showed a timeout after its node, short of room, had cost it {seconds:.0f} s"
            self._notify(Notice.KIND_STARVED, detail)
        return starved

    def note_given_up(self, before: Reading) -> None:
        """A request has timed out, or its client has hung up."""
        if (seconds := self.read().seconds - before.seconds) >= NOTABLE_SECONDS * self._scale:
            detail = (
                f"a request was given up after its node, short of room, had delayed it by {seconds:.0f} s"
            )
            self._notify(Notice.KIND_STARVED, detail)

    def _note_wait(self, seconds: float, clocks_ran: bool) -> None:
        total = self.delay.seconds
        if (clocks_ran or self._peers()) and seconds > HARMFUL_SECONDS * self._scale:
            self._notify(
                Notice.KIND_STARVED, f"its node, short of room, stopped it for {seconds:.0f} s of its time"
            )
        elif total >= max(NOTABLE_SECONDS * self._scale, 2 * self._told):
            self._told = total
            self._notify(
                Notice.KIND_DELAYED, f"its node was short of room, and has delayed it by {total:.0f} s"
            )
