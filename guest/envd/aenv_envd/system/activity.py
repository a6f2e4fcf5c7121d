"""Signs that the sandbox is at work, from which its node decides whether it may hibernate."""

import os
import re

from aenv_envd import guest
from aenv_envd.system.small_files import read

_KERNEL_THREAD = 0x200000
_OWN_PORTS = (guest.ENVD_PORT, guest.CONTROL_PORT)
# As /proc/net/tcp numbers them: established, and the two states of connecting.
_OPEN = ("01", "02", "03")
_CONNECTING = _OPEN[1:]
_LISTENING = "0A"
# The flags of a Unix socket that listens.
_ACCEPTING = "00010000"
_ADDRESS = bytes(map(int, reversed(guest.ADDRESS.split(".")))).hex().upper()
# An IPv4 address, perhaps of an IPv6 socket, that is not loopback's. The first byte comes last.
_IPV4 = re.compile(r"(0{16}FFFF0000)?.{6}(?!7F)..")


def status(pid: str) -> list[str]:
    """The fields of /proc/<pid>/stat from the state on; none if it is gone."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _statuses() -> dict[str, list[str]]:
    statuses = {pid: status(pid) for pid in filter(str.isdigit, os.listdir("/proc"))}
    return {pid: fields for pid, fields in statuses.items() if fields and not int(fields[6]) & _KERNEL_THREAD}


def programs() -> list[str]:
    """The live processes, but for envd and the kernel's."""
    return [pid for pid, fields in _statuses().items() if int(pid) != os.getpid() and fields[0] != "Z"]


def processes() -> tuple[int, bool]:
    """The milliseconds of CPU that all but envd and the kernel have had, and whether any wants more now."""
    ticks, running = 0, False
    for pid, fields in _statuses().items():
        own = int(pid) == os.getpid()
        # The last two are for the children that it has reaped.
        ticks += sum(map(int, fields[13 if own else 11 : 15]))
        running |= not own and fields[0] in "RD"
    return ticks * 1000 // os.sysconf("SC_CLK_TCK"), running


def _rows(*tables: str) -> list[list[str]]:
    return [line.split() for table in tables for line in read(f"/proc/net/{table}").splitlines()[1:]]


def listening_sockets() -> set[str]:
    """As the links in /proc/<pid>/fd name them."""
    inodes = [row[9] for row in _rows("tcp", "tcp6") if row[3] == _LISTENING]
    inodes += [row[6] for row in _rows("unix") if row[3:4] == [_ACCEPTING]]
    return {f"socket:[{inode}]" for inode in inodes}


def is_roots_port(port: int) -> bool:
    """Whether root made the connection that leads from this port of 127.0.0.1 to envd."""
    ends = (f"0100007F:{port:04X}", f"{guest.ENVD_PORT:04X}")
    # A socket that has been closed shows as root's, and has no inode.
    return any((row[1], row[2][-4:]) == ends and row[7] == "0" and row[9] != "0" for row in _rows("tcp"))


def has_connections() -> bool:
    """Whether a restore would break one: it leads out of the sandbox, or has envd's bytes in flight.

    One in a private network outlasts a restore, but a guest that hibernates sends nothing again.
    """
    for _, local, remote, state, queues, *_ in _rows("tcp", "tcp6"):
        address, _, port = local.partition(":")
        is_private = state != _LISTENING and _IPV4.fullmatch(address) and not address.endswith(_ADDRESS)
        if is_private and (state in _CONNECTING or int(queues.partition(":")[0], 16)):
            return True
        if state not in _OPEN or not address.endswith(_ADDRESS) or remote.startswith(address):
            continue
        if int(port, 16) not in _OWN_PORTS:
            return True
        if int(port, 16) == guest.ENVD_PORT and queues.strip("0:"):
            return True
    return False
