"""What a guest sees of the CPU, and so may still rely on after a restore.

The flags of /proc/cpuinfo will not do: a new kernel adds and drops names, and new microcode adds controls
that only a kernel uses. So features are CPUID's own bits, less those that are known to be out of a guest's
reach. A bit that nobody has listed counts, which errs towards refusing a restore.
"""

import hashlib
import platform
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

from aenv_core.runtimes import FEATURE_WORDS
from aenv_core.v1.sandbox_pb2 import RuntimeInfo
from aenv_nodelet.linux import cpuid
from aenv_nodelet.linux.cpuid import Registers

# From a leaf and a subleaf.
Cpuid = Callable[[int, int], Registers]

_XSAVE_LEAF = 0xD
_ADDRESS_SIZES_LEAF = 0x80000008
# An MSR that tells a kernel which flaws the CPU is free of, and the bit of CPUID that announces it.
_ARCH_CAPABILITIES = 0x10A
_HAS_ARCH_CAPABILITIES = 29


def _bits(*positions: int) -> int:
    return sum(1 << position for position in positions)


_ALL = 0xFFFFFFFF
# Paging, power, tracing, virtualisation and speculation control: a container's programs cannot use them.
_FOR_KERNELS = {
    "1.0.ecx": _bits(*range(2, 9), 10, 11, 14, 15, 17, 18, 21, 24, 31),
    "1.0.edx": _ALL & ~_bits(0, 4, 8, 11, 15, 19, 23, 24, 25, 26),
    "6.0.eax": _ALL,
    "7.0.ebx": _bits(1, 7, 10, 12, 15, 20, 25),
    "7.0.ecx": _bits(2, 13, 16, 24, 30, 31),
    "7.0.edx": _bits(9, 10, 11, 13, 15, 18, 19, *range(26, 32)),
    "7.2.edx": _ALL,
    "d.1.eax": _bits(3, 4),
    "40000001.0.eax": _ALL,
    "80000001.0.ecx": _bits(1, 2, 3, 4, 9, 10, 12, 13, 17, 19, 22, 23, 24, 26, 27, 28, 30),
    "80000001.0.edx": _ALL & ~_bits(11, 22, 27, 29, 30, 31),
    "80000007.0.edx": _ALL & ~_bits(8),
    "80000008.0.ebx": _ALL & ~_bits(0, 4, 8),
    "80000021.0.eax": _bits(0, 1, 3, *range(5, 10), 17, 18, 24, *range(27, 32)),
    "80000021.0.ecx": _ALL,
}
# Firecracker sets or clears these whatever KVM offers: PDCM, TSC deadline, hypervisor, HTT, the two
# deprecations in x87, WAITPKG, and topology extensions.
_FIXED_BY_FIRECRACKER = {
    "1.0.ecx": _bits(15, 24, 31),
    "1.0.edx": _bits(28),
    "7.0.ebx": _bits(6, 13),
    "7.0.ecx": _bits(5),
    "80000001.0.ecx": _bits(22),
}


def of_containers() -> RuntimeInfo:
    """Only the fields about the CPU."""
    info = seen_by_container(cpuid.of_host, cpuid.enabled_xsave_components())
    info.cpu = _hash_of_flags()
    return info


def of_microvms() -> RuntimeInfo:
    """Only the fields about the CPU."""
    info = RuntimeInfo()
    if platform.machine() == "x86_64":
        offered, capabilities = cpuid.of_kvm(), cpuid.feature_msr_of_kvm(_ARCH_CAPABILITIES)
        info = seen_by_microvm(lambda leaf, subleaf: offered.get((leaf, subleaf), Registers()), capabilities)
    info.cpu = _hash_of_flags()
    return info


def seen_by_container(ask: Cpuid, xcr0: int) -> RuntimeInfo:
    """More XSAVE components are as bad as fewer: programs have sized their buffers and signal stacks."""
    traits = [_vendor(ask), f"xcr0={xcr0:#x}", *_xsave_layout(ask, xcr0)]
    return RuntimeInfo(cpu_traits=traits, cpu_features=_features(ask, _FOR_KERNELS, 0))


def seen_by_microvm(ask: Cpuid, arch_capabilities: int) -> RuntimeInfo:
    """A restored microVM keeps its CPUID and its XCR0, so it never meets a component that it did not have."""
    hidden = dict(_FIXED_BY_FIRECRACKER)
    if (vendor := _vendor(ask)) == "AuthenticAMD":
        # Some kernels emulate it there, and Firecracker hides it.
        hidden["7.0.edx"], arch_capabilities = _bits(_HAS_ARCH_CAPABILITIES), 0
    traits = [vendor, f"address_bits={ask(_ADDRESS_SIZES_LEAF, 0).eax & 0xFF}"]
    traits += _xsave_layout(ask, ask(_XSAVE_LEAF, 0).eax)
    return RuntimeInfo(cpu_traits=traits, cpu_features=_features(ask, hidden, arch_capabilities))


def _vendor(ask: Cpuid) -> str:
    name = ask(0, 0)
    return struct.pack("3I", name.ebx, name.edx, name.ecx).decode(errors="replace")


def _xsave_layout(ask: Cpuid, components: int) -> list[str]:
    """The size and offset of each. Those of the first two, x87 and SSE, are the same on every CPU."""
    found = {number: ask(_XSAVE_LEAF, number) for number in range(2, 32) if components >> number & 1}
    return [f"xsave{number}={place.eax}@{place.ebx}" for number, place in found.items()]


def _features(ask: Cpuid, hidden: Mapping[str, int], arch_capabilities: int) -> list[int]:
    def read(word: str) -> int:
        if word == f"msr.{_ARCH_CAPABILITIES:x}":
            return arch_capabilities
        leaf, subleaf, register = word.split(".")
        return int(getattr(ask(int(leaf, 16), int(subleaf, 16)), register))

    return [read(word) & ~hidden.get(word, 0) for word in FEATURE_WORDS]


def _hash_of_flags() -> str:
    """Stored manifests without traits are matched by this, so it must stay as it is."""
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())
    }
    vendor = fields.get("vendor_id") or fields.get("CPU implementer", "unknown")
    features = sorted((fields.get("flags") or fields.get("Features", "")).split())
    return f"{platform.machine()}-{vendor}-{hashlib.sha256(' '.join(features).encode()).hexdigest()[:12]}"
