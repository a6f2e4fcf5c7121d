"""Telling why a microVM has ended, from what it left behind."""

import re
import signal

from aenv_core.v1 import sandbox_pb2 as pb
from aenv_nodelet.runtimes.interface import Ending

# Firecracker has no power button to offer, so a guest that is shut down stops where it is.
HALTED = re.compile(rb"reboot: (System halted|Power down|Power off not available[^\n]*)\s*$")
SHUT_DOWN = Ending(pb.END_REASON_GUEST_CRASHED, "its guest shut itself down")
QUOTED_LINES = 12
QUOTED_CHARACTERS = 1500
_STAMP = re.compile(r"^\[ *[0-9.]+\] ")
_PANIC = "Kernel panic - not syncing: "


def explain(returncode: int | None, oom_kills: int, console: str, log: str) -> Ending:
    """`returncode` is None for a VMM that an earlier nodelet started."""
    if oom_kills:
        return Ending(
            pb.END_REASON_OUT_OF_MEMORY, "the host killed its Firecracker process for lack of memory"
        )
    if returncode in (0, None):
        if _PANIC in console:
            cause = console.rpartition(_PANIC)[2].partition("\n")[0][:200]
            return Ending(pb.END_REASON_GUEST_CRASHED, f"its guest's kernel panicked: {cause}")
        if returncode == 0 or "reboot: Restarting system" in console:
            return Ending(pb.END_REASON_GUEST_CRASHED, "its guest rebooted")
    if returncode is None:
        how = "ended"
    elif returncode < 0:
        how = f"was killed by signal {-returncode} ({signal.strsignal(-returncode)})"
    else:
        how = f"exited with status {returncode}"
    last_words = "".join(f": {line[:300]}" for line in log.splitlines()[-1:] if (returncode or 1) > 0)
    return Ending(pb.END_REASON_NODE_FAULT, f"its Firecracker process {how}{last_words}")


def quote(console: str, log: str) -> str:
    """The lines most likely to say what went wrong. After a panic's own line come only registers."""
    before, panic, after = console.rpartition(_PANIC)
    if panic:
        console = before + panic + after.partition("\n")[0]
    lines = [*console.splitlines()[-QUOTED_LINES:], *log.splitlines()[-3:]]
    return "\n".join(_STAMP.sub("", line) for line in lines if line.strip())[-QUOTED_CHARACTERS:]
