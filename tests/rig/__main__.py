"""`python -m tests.rig -- COMMAND` runs a command in the rig, in this folder and with its AENV_* variables.

With no command it keeps the rig booted until it is interrupted, so that other runs start at once.
"""

import contextlib
import os
import signal
import sys

from tests.framework.isolation import isolate
from tests.rig.connection import Connection
from tests.rig.remote import RemoteProcess


def main():
    command = sys.argv[2:] if sys.argv[1:2] == ["--"] else sys.argv[1:]
    isolate()
    with contextlib.closing(Connection()):
        if not command:
            print("The rig is up.", flush=True)
            signal.pause()
        env = {name: value for name, value in os.environ.items() if name.startswith("AENV_")}
        env["PATH"] = f"{os.path.dirname(sys.executable)}:/usr/sbin:/usr/bin:/sbin:/bin"
        return RemoteProcess(command, env=env, cwd=os.getcwd(), output=sys.stdout.buffer).wait()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main())
