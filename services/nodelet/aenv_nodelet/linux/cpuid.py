"""x86's CPUID, as a process on this host sees it and as KVM offers it to a guest."""

import ctypes
import fcntl
import mmap
import struct
from typing import NamedTuple

from aenv_nodelet.linux import libc

# void (leaf, subleaf, uint32_t out[4])
_CPUID = bytes.fromhex(
    "53 89f8 89f1 4989d0"  # push rbx; eax = leaf; ecx = subleaf; r8 = out
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx
    "5b c3"  # pop rbx; ret
)
# uint32_t (void): ecx = 0; xgetbv; ret
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")
_OSXSAVE = 1 << 27

_KVM_GET_SUPPORTED_CPUID = 0xC008AE05
_KVM_GET_MSRS = 0xC008AE88
_KVM_MAX_CPUID_ENTRIES = 256
# struct kvm_cpuid2 and struct kvm_msrs both open with a count.
_COUNT = struct.Struct("I4x")
# struct kvm_cpuid_entry2: leaf, subleaf, and the four registers.
_CPUID_ENTRY = struct.Struct("II4x4I12x")
# struct kvm_msr_entry: number and value.
_MSR_ENTRY = struct.Struct("I4xQ")
_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_GUEST_PERM = 0x1025
_XFEATURE_TILE_DATA = 18


class Registers(NamedTuple):
    eax: int = 0
    ebx: int = 0
    ecx: int = 0
    edx: int = 0


def of_host(leaf: int, subleaf: int) -> Registers:
    """Zeros for a leaf beyond the CPU's last, for which Intel would repeat the last."""
    return _execute(leaf, subleaf) if leaf <= _execute(leaf & 0x80000000, 0).eax else Registers()


def enabled_xsave_components() -> int:
    """XCR0: a bit for each set of registers that the host's kernel has turned on."""
    return _call(_XGETBV) if of_host(1, 0).ecx & _OSXSAVE else 0


def of_kvm() -> dict[tuple[int, int], Registers]:
    """By leaf and subleaf."""
    # KVM offers AMX only to a process that has asked, as Firecracker does. Without AMX the call fails.
    libc.syscall(_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_GUEST_PERM, _XFEATURE_TILE_DATA)
    table = bytearray(_COUNT.pack(_KVM_MAX_CPUID_ENTRIES) + bytes(_KVM_MAX_CPUID_ENTRIES * _CPUID_ENTRY.size))
    _ask_kvm(_KVM_GET_SUPPORTED_CPUID, table)
    entries = list(_CPUID_ENTRY.iter_unpack(table[_COUNT.size :]))[: _COUNT.unpack_from(table)[0]]
    return {(leaf, subleaf): Registers(*registers) for leaf, subleaf, *registers in entries}


def feature_msr_of_kvm(number: int) -> int:
    """Zero if KVM has no such MSR."""
    request = bytearray(_COUNT.pack(1) + _MSR_ENTRY.pack(number, 0))
    _ask_kvm(_KVM_GET_MSRS, request)
    return int(_MSR_ENTRY.unpack_from(request, _COUNT.size)[1])


def _ask_kvm(request: int, buffer: bytearray) -> None:
    with open("/dev/kvm", "r+b", buffering=0) as kvm:
        fcntl.ioctl(kvm, request, buffer)


def _execute(leaf: int, subleaf: int) -> Registers:
    out = (ctypes.c_uint32 * 4)()
    _call(_CPUID, ctypes.c_uint32(leaf), ctypes.c_uint32(subleaf), out)
    return Registers(*out)


def _call(code: bytes, *arguments: object) -> int:
    """/proc/cpuinfo has only the kernel's names for some features, and nothing of XSAVE's layout."""
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    with mmap.mmap(-1, len(code), mmap.MAP_PRIVATE, access) as page:
        page.write(code)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        return int(ctypes.CFUNCTYPE(ctypes.c_uint32)(address)(*arguments))
