"""A client that does random things to its own sandboxes, and knows what each must hold."""

import contextlib
import random
from dataclasses import dataclass, field

import httpx
from e2b import Sandbox

from aenv_core.ids import new_id
from tests.framework.waiting import SCALE, until

# One is on the disk, and one in memory.
FILES = "~/log /dev/shm/log"
PATIENCE = 15 * SCALE


@dataclass
class Known:
    # The lines that it must hold, and those whose writing was not acknowledged.
    sure: set[str] = field(default_factory=set)
    maybe: set[str] = field(default_factory=set)

    def copy(self):
        return Known(set(self.sure), set(self.maybe))


class Client:
    def __init__(self, cluster, seed):
        self._cluster, self._dice = cluster, random.Random(seed)
        self.sandboxes: dict[str, Known] = {}
        self.lifecycles = 0

    def step(self):
        """Any call may fail meanwhile, but no answer may be wrong."""
        if len(self.sandboxes) < 2:
            self._adopt(self._insist("POST", "/sandboxes", templateID="base", timeout=3600), Known())
            return
        sandbox_id = self._dice.choice(list(self.sandboxes))
        verbs = [self._use, self._use, self._pause, self._expire, self._kill]
        verbs += [self._fork, self._snapshot] if len(self.sandboxes) < 3 else [self._kill]
        self._dice.choice(verbs)(sandbox_id)

    def verify(self, lost_nodes):
        """With no fault left: each sandbox works and has its latest data, or has ended with its node."""
        for sandbox_id in list(self.sandboxes):

            def settled(sandbox_id=sandbox_id):
                last = self._insist("GET", f"/sandboxes/{sandbox_id}/events")[-1]
                if last["type"] != "ended":
                    return self._use(sandbox_id)
                assert (last["reason"], last["platformFault"]) == ("node_lost", True), last
                assert last["nodeID"] in lost_nodes(), last
                return self.sandboxes.pop(sandbox_id)

            until(settled, f"sandbox {sandbox_id} works", seconds=60)

    def kill_all(self):
        for sandbox_id in list(self.sandboxes):
            self._kill(sandbox_id)

    def _use(self, sandbox_id):
        known, line = self.sandboxes[sandbox_id], new_id()
        known.maybe.add(line)
        try:
            sandbox = Sandbox.connect(
                sandbox_id, timeout=3600, request_timeout=PATIENCE, **self._cluster.options
            )
            script = f"echo {line} | tee -a {FILES} >/dev/null; for f in {FILES}; do echo $(cat $f); done"
            printed = sandbox.commands.run(script, timeout=PATIENCE, request_timeout=PATIENCE).stdout
        except Exception as error:
            print(f"cannot use {sandbox_id}: {error!r}")
            return False
        known.sure.add(line)
        disk, memory = (set(text.split()) for text in printed.splitlines())
        assert known.sure <= disk & memory, f"sandbox {sandbox_id} has lost a write"
        assert disk | memory <= known.maybe, f"sandbox {sandbox_id} holds another's write"
        return True

    def _pause(self, sandbox_id):
        if self._use(sandbox_id):
            self._try("POST", f"/sandboxes/{sandbox_id}/pause", {"durable": self._dice.random() < 0.5})

    def _expire(self, sandbox_id):
        self._try("POST", f"/sandboxes/{sandbox_id}/timeout", {"timeout": 0})

    def _kill(self, sandbox_id):
        self._insist("DELETE", f"/sandboxes/{sandbox_id}")
        del self.sandboxes[sandbox_id]

    def _fork(self, sandbox_id):
        if self._use(sandbox_id):
            for child in self._insist("POST", f"/sandboxes/{sandbox_id}/fork", count=1, timeout=3600) or []:
                self._adopt(child.get("sandbox"), self.sandboxes[sandbox_id].copy())

    def _snapshot(self, sandbox_id):
        if self._use(sandbox_id) and (taken := self._insist("POST", f"/sandboxes/{sandbox_id}/snapshots")):
            made = self._insist("POST", "/sandboxes", templateID=taken["snapshotID"], timeout=3600)
            self._adopt(made, self.sandboxes[sandbox_id].copy())
            self._insist("DELETE", f"/templates/{taken['snapshotID']}")

    def _adopt(self, made, known):
        if made:
            self.sandboxes[made["sandboxID"]] = known
            self.lifecycles += 1

    def _insist(self, method, path, **body):
        """Repeats a call under one key until it is answered. None if its sandbox has ended or is paused."""
        headers = {"Idempotency-Key": new_id()}

        def answered():
            reply = self._try(method, path, body, headers)
            return reply if reply and reply.status_code < 429 else None

        reply = until(answered, f"{method} {path} is answered", seconds=90)
        assert reply.is_success or reply.status_code in (404, 409), reply.text
        return reply.json() if reply.is_success and reply.content else None

    def _try(self, method, path, body, headers=None):
        with contextlib.suppress(httpx.TransportError):
            return self._cluster.api.request(method, path, json=body or None, headers=headers)
        return None
