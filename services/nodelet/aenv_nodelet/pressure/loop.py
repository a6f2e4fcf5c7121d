"""The control loop: measure the node, decide, and act through each sandbox's owner.

A tick costs what has changed since the last one. Only while room is lacking does it rank all that run.
"""

import contextlib
import time

from aenv_core.config import Settings
from aenv_core.tasks import set_or_timeout
from aenv_nodelet.pressure import frozen
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.pressure.contention import Contention
from aenv_nodelet.pressure.decide import Policy, decide, lacking_mib, unwanted_frozen_mib
from aenv_nodelet.pressure.hibernation import Hibernation
from aenv_nodelet.pressure.limits import Limits
from aenv_nodelet.pressure.offloading import Offloading
from aenv_nodelet.sandboxes.index import Sandboxes

TICK_SECONDS = 0.5
# While the node has memory to spare.
LONG_TICK_SECONDS = 1
# While anything waits for room, memory is lacking, or work is left over.
SHORT_TICK_SECONDS = 0.05
STALLED_SECONDS = 10


class ControlLoop:
    def __init__(
        self, sandboxes: Sandboxes, admission: Admission, limits: Limits, settings: Settings
    ) -> None:
        self._sandboxes = sandboxes
        self._admission = admission
        self._limits = limits
        self._scale = settings.deadline_scale
        self._hibernation = Hibernation(sandboxes, admission, settings)
        self._contention = Contention(sandboxes, settings)
        self._offloading = Offloading(sandboxes, settings)
        sandboxes.deps.guests.throttling.on_throttle = admission.changed.set
        # By throttled guests, as of the last tick.
        self._wanted_mib = 0
        node = settings.node
        self._policy = Policy(
            node.hibernate_below_percent, STALLED_SECONDS * settings.deadline_scale, node.paused_cache_size
        )

    async def run_forever(self) -> None:
        try:
            while True:
                self._admission.changed.clear()
                seconds = self.tick()
                await set_or_timeout(self._admission.changed, seconds)
        finally:
            self._admission.close()

    def tick(self) -> float:
        """Returns how long the next tick may wait."""
        sandboxes, admission, hibernation = self._sandboxes, self._admission, self._hibernation
        guests = sandboxes.deps.guests
        with contextlib.suppress(OSError):  # as when it is out of descriptors: the last measurement stands
            admission.measure(self._contention.largest_capture_mib(admission.measured), guests.loaded_mib)
        node = admission.measured
        load = admission.load()
        unwanted_mib = unwanted_frozen_mib(node, load._replace(wanted_mib=self._wanted_mib), self._policy)
        going_mib = frozen.make_room(sandboxes, admission, unwanted_mib)
        load = load._replace(freeing_mib=going_mib + hibernation.leaving_mib + self._contention.freeing_mib)
        load = self._contention.settle(node, load)
        load = load._replace(freeing_mib=going_mib + hibernation.freeing_mib + self._contention.freeing_mib)
        self._wanted_mib = load.wanted_mib
        lacking = lacking_mib(node, load, self._policy)
        candidates = hibernation.candidates(time.monotonic(), pressed=lacking > load.freeing_mib)
        load = load._replace(candidates=candidates, stored=len(sandboxes.evictable))

        decision = decide(node, load, self._policy)

        admission.contended = load.wanted_mib > 0
        admission.grant(decision.grants)
        self._limits.follow(node, admission.granted)
        for candidate in candidates:
            if candidate.id in decision.looks:
                hibernation.look(candidate, pressed=decision.looks[candidate.id])
        sandboxes.evict(decision.forget)
        sandboxes.deps.warm_pool.has_room = decision.may_prewarm
        self._contention.survey(admission.forecast)
        if node.disk_is_filling:
            self._offloading.make_room()
        if lacking > 0 or load.line or guests.throttling.throttled or decision.forget or hibernation.behind:
            return SHORT_TICK_SECONDS * self._scale
        return LONG_TICK_SECONDS if decision.may_prewarm else TICK_SECONDS
