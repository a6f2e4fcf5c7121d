"""An emulated KVM host, for testing Firecracker and ublk on machines that can run neither.

QEMU's software emulation offers AMD-V, so the kernel inside has a working /dev/kvm. It sees this
machine's files read-only, and has one disk of its own. Its times say nothing about real hardware.
"""
