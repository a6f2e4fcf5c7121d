"""Signs that the sandbox is at work, from which its node decides whether it may hibernate."""

import os

from aenv_envd import guest
from aenv_envd.system.small_files import read

_KERNEL_THREAD = 0x200000
_OWN_PORTS = (guest.ENVD_PORT, guest.CONTROL_PORT)
# As /proc/net/tcp numbers them: established, and the two states of connecting.
_OPEN = ("01", "02", "03")
_ADDRESS = bytes(map(int, reversed(guest.ADDRESS.split(".")))).hex().upper()


def processes() -> tuple[int, bool]:
    """The milliseconds of CPU that all but envd and the kernel have had, and whether any wants more now."""
    ticks, running = 0, False
    for pid in filter(str.isdigit, os.listdir("/proc")):
        fields = read(f"/proc/{pid}/stat").rpartition(")")[2].split()
        if not fields or int(fields[6]) & _KERNEL_THREAD:
            continue
        own = int(pid) == os.getpid()
        # The last two are for the children that it has reaped.
        ticks += sum(map(int, fields[13 if own else 11 : 15]))
        running |= not own and fields[0] in "RD"
    return ticks * 1000 // os.sysconf("SC_CLK_TCK"), running


def has_connections() -> bool:
    """Whether a restore would break one: it leads out of the sandbox, or has envd's bytes in flight."""
    for table in ("tcp", "tcp6"):
        for line in read(f"/proc/net/{table}").splitlines()[1:]:
            local, remote, state, queues = line.split()[1:5]
            address, _, port = local.partition(":")
            if state not in _OPEN or not address.endswith(_ADDRESS) or remote.startswith(address):
                continue
            if int(port, 16) not in _OWN_PORTS:
                return True
            if int(port, 16) == guest.ENVD_PORT and queues.strip("0:"):
                return True
    return False
