"""Where the rig's parts are, on this machine and inside."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]

CACHE = Path(os.environ.get("AENV_TEST_RIG_CACHE", "/var/cache/aenv-rig"))
DEBIAN = CACHE / "debian"
QEMU = DEBIAN / "usr/bin/qemu-system-x86_64"
VIRTIOFSD = DEBIAN / "usr/libexec/virtiofsd"
FIRECRACKER = CACHE / "firecracker"
JAILER = CACHE / "jailer"
CONSOLE = CACHE / "console.log"
KEEPER_SOCKET = CACHE / "keeper.sock"

# The rig's own disk, which is empty at every boot.
DISK = Path("/run/disk")

# One link joins the rig, its keeper, and each process that uses it.
NETWORK = "10.98.0"
KEEPER_ADDRESS = f"{NETWORK}.1"
RIG_ADDRESS = f"{NETWORK}.2"
AGENT_PORT = 7000
