"""What a sandbox is told and owed for the time that its node has made it wait."""

from collections.abc import Callable

from aenv_core.v1.sandbox_pb2 import Notice
from aenv_nodelet.guests.delays import Delay

# Less than this is as a busy CPU, and goes unmentioned.
NOTABLE_SECONDS = 1
# A guest whose clocks run through a longer wait may have had its own timeouts run out.
HARMFUL_SECONDS = 30


class DelayAccount:
    def __init__(self, notify: Callable[[Notice.Kind.ValueType, str], None], deadline_scale: float) -> None:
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

    def note_given_up(self, delay_at_request: float) -> None:
        """A request has timed out, or its client has hung up. It began when the delay's total was that."""
        if (seconds := self.delay.seconds - delay_at_request) >= NOTABLE_SECONDS * self._scale:
            detail = (
                f"a request was given up after its node, short of room, had delayed it by {seconds:.0f} s"
            )
            self._notify(Notice.KIND_STARVED, detail)

    def _note_wait(self, seconds: float, clocks_ran: bool) -> None:
        total = self.delay.seconds
        if clocks_ran and seconds > HARMFUL_SECONDS * self._scale:
            self._notify(
                Notice.KIND_STARVED, f"its node, short of room, stopped it for {seconds:.0f} s of its time"
            )
        elif total >= max(NOTABLE_SECONDS * self._scale, 2 * self._told):
            self._told = total
            self._notify(
                Notice.KIND_DELAYED, f"its node was short of room, and has delayed it by {total:.0f} s"
            )
