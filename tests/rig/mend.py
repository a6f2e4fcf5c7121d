"""Takes out of the rig's copy of QEMU an instruction that hangs guests.

Having injected an interrupt into a nested guest, QEMU 10.0 (helper_vmrun) leaves its vector in
`exception_index`. If that CPU is asked to stop before its next exception, as all are whenever the cache of
translated code is full, the interrupt is delivered again, masked or not, and its handler may spin for ever on
a lock that it holds. Nothing needs the value, so the instruction that stores it is overwritten.

A build without these bytes is left alone; tests/firecracker/test_emulator.py tells if it has the fault.
"""

import re

from aenv_core.files import write_atomically
from tests.rig import layout

INJECTION = re.compile(
    rb"\x41\x0f\xb6\xf4"  # the vector, as the second argument
    rb"\x44\x89\xab...."  # error_code = ...
    rb"(\x89\xb3..\xff\xff)"  # exception_index = the vector
    rb"\xc7\x83....\0\0\0\0"  # exception_is_int = 0
    rb"\x48\xc7\x83....\xff\xff\xff\xff"  # exception_next_eip = -1
    rb"\xf6\x05.....\x0f\x85...."  # a message, if logging is on
    rb"\xba\x01\0\0\0\x48\x89\xdf\xe8",  # do_interrupt_x86_hardirq(env, the vector, 1)
    re.DOTALL,
)
NO_OPERATION = b"\x90"


def mend_qemu():
    program = bytearray(layout.QEMU.read_bytes())
    if found := INJECTION.search(program):
        program[found.start(1) : found.end(1)] = NO_OPERATION * len(found[1])
        write_atomically(layout.QEMU, bytes(program), mode=0o755)
