"""`python -m tests.rig.suite [PYTEST ARGUMENTS]` is what `make test-firecracker` runs.

With no arguments: the disk tests on ublk, the tests that are marked `core`, and tests/firecracker. With
`--smoke`: those of them that are marked `smoke`. With `--run MODULE`: that module, not pytest.
"""

import os
import subprocess
import sys

from tests.framework.isolation import isolate
from tests.rig import layout
from tests.rig.connection import Connection
from tests.rig.host import needs_rig
from tests.rig.remote import RemoteProcess

RIG_SCALE = "10"
# At the default, checking on sixteen guests takes much of an emulated nodelet's time.
IN_THE_RIG = {"AENV_TEST_SCALE": RIG_SCALE, "AENV_FIRECRACKER_RECLAIM_SECONDS": "10"}
# Tests of the warm pool ask for one. It would blur the others' counts of jails and pages.
ON_FIRECRACKER = {"AENV_TEST_RUNTIME": "firecracker", "AENV_NODE_WARM_POOL_SIZE": "0"}
SUITES = [
    f"tests/{name}" for name in ("client", "contract", "docker_api", "e2b", "firecracker", "twins", "upgrade")
]
SUITES += ["tests/envd/test_captures.py", "tests/beside_docker/test_scripts.py"]
MARKS = {(): "core or smoke", ("--smoke",): "smoke"}
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", "--durations=15"]


def test_ublk(selection):
    command = [*PYTEST, *selection, "tests/disks/test_choice.py", "tests/disks/test_transports.py"]
    env = {"AENV_TEST_DISK_TRANSPORTS": "ublk"}
    if os.path.exists("/dev/ublk-control"):
        return subprocess.call(command, env=os.environ | env, cwd=layout.CHECKOUT)
    env |= dict.fromkeys(("AENV_TEST_SCALE", "AENV_DEADLINE_SCALE"), RIG_SCALE)
    return RemoteProcess(command, env=env, cwd=layout.CHECKOUT, output=sys.stdout.buffer).wait()


def main():
    arguments = sys.argv[1:]
    mark = MARKS.get(tuple(arguments))
    isolate()
    env = ON_FIRECRACKER | (IN_THE_RIG if needs_rig() else {})
    # Held until the end, so that the rig boots once.
    rig = Connection() if needs_rig() or (mark and not os.path.exists("/dev/ublk-control")) else None
    selection = ["-m", mark, *SUITES] if mark else arguments
    command = [sys.executable, "-m", *arguments[1:]] if selection[0] == "--run" else [*PYTEST, *selection]
    status = subprocess.call(command, env=env | os.environ)
    if mark:
        status = test_ublk(["-m", mark] if mark == "smoke" else []) or status
    if rig:
        rig.close()
    return status


if __name__ == "__main__":
    sys.exit(main())
