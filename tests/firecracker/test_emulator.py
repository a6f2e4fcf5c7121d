"""That the rig can be believed: a fault of the emulator would look like one of ours."""

import pytest

from tests.firecracker.microvm import python
from tests.framework.sandboxes import PATIENCE
from tests.rig.host import needs_rig

pytestmark = pytest.mark.skipif(not needs_rig(), reason="this machine's own KVM runs the guests")

# QEMU stops every other CPU to carry out an atomic instruction whose operand is not aligned.
STOP_THE_OTHER_CPUS = """
import ctypes, mmap, os, time
os.sched_setaffinity(0, {0})
memory = mmap.mmap(-1, 8192, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
memory.write(bytes.fromhex("f0ff07 c3"))  # lock incl (%rdi); ret
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
increment = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
for _ in range(5000):
    increment(address + 4096 + 62)
    time.sleep(0.001)
"""
TAKE_INTERRUPTS = "echo begun; until [ -e stop ]; do read -t 0.001 <>/dev/ptmx; done; echo alive"


def test_a_guest_survives_when_the_emulator_stops_its_cpu_amid_interrupts(cluster, sandbox):
    command = sandbox.commands.run(TAKE_INTERRUPTS, background=True, timeout=PATIENCE)
    next(out for out, _, _ in command if out)

    python(cluster, STOP_THE_OTHER_CPUS)

    sandbox.files.write("stop", "")
    assert command.wait().stdout == "begun\nalive\n"
