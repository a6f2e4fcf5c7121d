"""The control loop: measure the node, decide, and act through each sandbox's owner.

A tick costs what has changed since the last one. Only while memory is lacking does it rank all that run.
"""

import contextlib
import time

from aenv_core.config import Settings
from aenv_core.tasks import set_or_timeout
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.pressure.decide import Load, Policy, decide, lacking_mib
from aenv_nodelet.pressure.hibernation import Hibernation
from aenv_nodelet.sandboxes.index import Sandboxes

TICK_SECONDS = 0.5
# While the node has memory to spare.
LONG_TICK_SECONDS = 1
# While sandboxes wait to wake, memory is lacking, or work is left over.
SHORT_TICK_SECONDS = 0.05
STALLED_SECONDS = 10


class ControlLoop:
    def __init__(self, sandboxes: Sandboxes, admission: Admission, settings: Settings) -> None:
        self._sandboxes = sandboxes
        self._admission = admission
        self._hibernation = Hibernation(sandboxes, admission, settings)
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
        with contextlib.suppress(OSError):  # as when it is out of descriptors: the last measurement stands
            admission.measure()
        load = Load(admission.wakes(), admission.granted_mib, hibernation.freeing_mib)
        lacking = lacking_mib(admission.measured, load, self._policy)
        candidates = hibernation.candidates(time.monotonic(), pressed=lacking > load.freeing_mib)
        load = load._replace(candidates=candidates, stored=len(sandboxes.evictable))

        decision = decide(admission.measured, load, self._policy)

        admission.answer(decision.wakes, found_room=decision.found_room)
        for candidate in candidates:
            if candidate.id in decision.looks:
                hibernation.look(candidate, pressed=decision.looks[candidate.id])
        sandboxes.evict(decision.forget)
        sandboxes.deps.warm_pool.has_room = decision.may_prewarm
        if lacking > 0 or load.wakes or decision.forget or hibernation.behind:
            return SHORT_TICK_SECONDS
        return LONG_TICK_SECONDS if decision.may_prewarm else TICK_SECONDS
