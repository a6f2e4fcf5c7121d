"""Running a workload in a sandbox, undisturbed or under the platform's acts, and collecting all that it left.

A workload is a script in `workloads/`. It calls `think` where an agent would wait for its model, and a
disturbed run lets the sandbox hibernate there.
"""

import collections
import contextlib
import os
import time
from pathlib import Path

from e2b import Sandbox

from tests.contract.test_rollback import roll_back
from tests.framework import toolbox
from tests.framework.hibernation import await_sleep
from tests.framework.sandboxes import create, fork, make_durable, resume, sh
from tests.framework.waiting import SCALE, until

HERE = Path(__file__).parent
WORKLOADS = sorted(path.stem for path in HERE.glob("workloads/*.sh"))
# A pause ends in a thaw, and a store in a restore.
ACTS = ("pause", "store", "snapshot", "fork", "rollback")
# A socket's timeout starts again at each capture, so they must stop some time.
MAX_ACTS = int(os.environ.get("AENV_TEST_TWIN_ACTS", "20" if SCALE == 1 else "5"))
# Few workloads have a timer of their own that keeps them awake for longer.
HIBERNATION_SECONDS = 8

# No command stays open, as that would keep the sandbox awake.
_START = f"""
chmod +x /tmp/bin/*
mkdir work && cd work && mkfifo /tmp/thought
think() {{ echo thinking >/tmp/phase; read -r _ </tmp/thought; }}
export -f think
export SCALE={SCALE:g} PATH=/tmp/bin:$PATH TERM=xterm LANG=C.UTF-8
echo working >/tmp/phase
setsid bash -c 'bash -e /tmp/workload &>/tmp/output; echo $? >/tmp/status; echo done >/tmp/phase' \\
    &>/dev/null &
"""
_TREE = r"cd work; find . -printf '%p %y %m %u %n %l\n' | sort; find . -type f -exec cksum {} + | sort -k3"


def install_waits(sandbox):
    for name, options in {"waits": (), "waits32": ("-m32",)}.items():
        sandbox.files.write(f"/tmp/bin/{name}", toolbox.compiled(HERE / "waits.c", "-w", *options))


def start(cluster, workload, **options):
    sandbox = create(toolbox.add_to(cluster), **options)
    install_waits(sandbox)
    sandbox.files.write("/tmp/workload", (HERE / "workloads" / f"{workload}.sh").read_text())
    sh(sandbox, _START)
    return sandbox


def advance(sandbox, while_thinking=lambda: None):
    """Whether the workload is done. It is answered if it thinks."""
    if (phase := sandbox.files.read("/tmp/phase").strip()) == "thinking":
        while_thinking()
        sh(sandbox, "echo working >/tmp/phase; echo >/tmp/thought")
    return phase == "done"


def describe(sandbox):
    look = "cat /tmp/output; ps axfo pid,stat,wchan,args; busybox netstat -an; tmux capture-pane -p; true"
    return sh(sandbox, look)


def result(sandbox):
    """Lets the workload end, with no further act."""
    try:
        until(lambda: advance(sandbox) or time.sleep(0.1 * SCALE), "the workload ends", seconds=90)
    except AssertionError as error:
        error.add_note(describe(sandbox))
        raise
    found = {name: sandbox.files.read(f"/tmp/{name}") for name in ("output", "status")}
    found["tree"] = sh(sandbox, _TREE)
    sandbox.kill()
    return found


def undisturbed(cluster, workload):
    return result(start(cluster, workload, metadata={"aenv.hibernate": "false"}))


class Disturbed:
    def __init__(self, cluster, workload, chance):
        self._cluster, self._chance = cluster, chance
        self.sandbox = start(cluster, workload)
        self.acts = collections.Counter()
        # Of the last fork: its parent, if the acts went on with the child, and otherwise its child.
        self._other = None

    def results(self):
        """One for the sandbox, and one for the copy that was left alone."""
        acts, deadline = [], time.monotonic() + 150 * SCALE
        while not advance(self.sandbox, self._think):
            time.sleep(self._chance.uniform(0, 0.2) * SCALE)
            if self.acts.total() < MAX_ACTS:
                acts = acts or self._chance.sample(ACTS, len(ACTS))
                self._act(acts.pop())
            assert time.monotonic() < deadline, f"{self.acts}\n{describe(self.sandbox)}"
        return [result(sandbox) for sandbox in (self.sandbox, self._other) if sandbox]

    def _think(self):
        with contextlib.suppress(AssertionError):
            await_sleep(self._cluster, self.sandbox, HIBERNATION_SECONDS)
            self.acts["hibernate"] += 1
        self._act(self._chance.choice(["pause", "store", "rollback"]))

    def _act(self, name):
        getattr(self, f"_{name}")()
        self.acts[name] += 1

    def _pause(self, meanwhile=lambda: None):
        self.sandbox.pause()
        meanwhile()
        resume(self.sandbox)

    def _store(self):
        def capture():
            reply = make_durable(self.sandbox)
            assert reply.status_code in (204, 409), reply.text
            self.acts["uncaptured"] += reply.status_code == 409

        self._pause(capture)

    def _snapshot(self):
        self._with_snapshot(lambda _: None)

    def _rollback(self):
        self._with_snapshot(lambda it: roll_back(self._cluster, self.sandbox, it).raise_for_status())

    def _with_snapshot(self, use):
        with self._unless_refused():
            path, wait = f"/sandboxes/{self.sandbox.sandbox_id}/snapshots", self._chance.random() < 0.5
            reply = self._cluster.api.post(path, json={"wait": wait})
            assert reply.is_success, reply.text
            use(snapshot := reply.json()["snapshotID"])
            Sandbox.delete_snapshot(snapshot)

    def _fork(self):
        with self._unless_refused():
            copies = [self.sandbox, *fork(self.sandbox, 1)]
            if self._other:
                self._other.kill()
            self.sandbox, self._other = self._chance.sample(copies, 2)

    @contextlib.contextmanager
    def _unless_refused(self):
        """A refusal changes nothing, which the comparison shows."""
        try:
            yield
        except Exception as error:
            if "409" not in str(error):
                raise
            print(error)
            self.acts["refused"] += 1
