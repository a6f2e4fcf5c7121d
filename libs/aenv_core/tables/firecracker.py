"""The table `[firecracker]`."""

from pydantic import Field

from aenv_core.settings_types import AbsolutePath, Table


class FirecrackerSettings(Table):
    # None: what `aenv setup` installed.
    binary: AbsolutePath | None = None
    jailer: AbsolutePath | None = None
    kernel: AbsolutePath | None = None
    initrd: AbsolutePath | None = None
    # Added to the guest kernel's command line, which holds 2,048 bytes in all.
    extra_boot_args: str = Field("", max_length=1024, pattern=r"^[ -~]*$")
    # Use /dev/kvm though the CPU shows neither vmx nor svm. Such a host needs a guest kernel built for PVM.
    allow_pvm: bool = False
    # For each sandbox; the network's applies to each direction. 0: no limit.
    disk_mib_per_second: int = Field(0, ge=0, le=1 << 20)
    disk_operations_per_second: int = Field(0, ge=0, le=1 << 30)
    network_mib_per_second: int = Field(0, ge=0, le=1 << 20)
    # How often each guest is checked for memory to give back to the host.
    reclaim_seconds: int = Field(5, ge=1, le=3600)
    # While the host has less than this share of its memory available, idle guests give up their page cache.
    reclaim_cache_below_percent: int = Field(15, ge=0, le=100)
