"""The scheduler's timeouts and intervals, in seconds."""

from aenv_core.config import Settings


class Timeouts:
    def __init__(self, settings: Settings) -> None:
        scale = settings.deadline_scale
        timeout = settings.scheduler.node_timeout_seconds
        self.node_timeout = timeout * scale
        self.queue = settings.scheduler.queue_seconds * scale
        # Between rounds of upkeep, and of the part of it that seldom finds work.
        self.tick = min(1, timeout / 10)
        self.slow_tick = 3 * self.tick
        # A node that has been silent for this long gets sandboxes only if no other can take them.
        self.late = min(4, timeout / 2) * scale
        # After this long with no word from its replica, an operation is taken to be abandoned.
        self.lease = min(10, timeout / 3) * scale
        # For a report that a node's reply has shown to be on its way.
        self.report = 5 * scale
        # For a call that only looks something up, for one that may wait for a capture, and for one that
        # may move a sandbox's memory to or from the store.
        self.lookup = 20 * scale
        self.call = 60 * scale
        self.transfer = 900 * scale
        # For a node that does not answer to come back or be declared lost. Under the 60 s that clients wait.
        self.verdict = min(timeout + 10, 45) * scale
        # For the store to take a paused state, in a drain.
        self.upload = 100 * scale
