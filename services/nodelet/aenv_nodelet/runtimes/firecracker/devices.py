"""What a microVM is made of, as requests to Firecracker's API. Nothing here does any I/O."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from aenv_core import guest
from aenv_core.tables import FirecrackerSettings
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.runtimes.firecracker.balloon import LONGEST_PERIOD
from aenv_nodelet.runtimes.firecracker.installed import Version
from aenv_nodelet.runtimes.interface import Drive

# Names in the jail. A snapshot records those of the drives, so they are the same in every jail.
KERNEL, INITRD, DISK, TOOLS, MEMORY = "kernel", "initrd", "disk", "tools", "memory"
# In the guest, after the root disk and the tools.
DRIVE_DEVICES = [f"/dev/vd{letter}" for letter in "cdefghijklmn"]

BOOT_ARGS = (
    "console=ttyS0 quiet pci=off",
    # A panic or a reboot makes Firecracker exit at once.
    "reboot=k panic=-1",
    # Probing for hardware that is not there, and self-tests.
    "i8042.noaux i8042.nokbd i8042.nomux i8042.nopnp swiotlb=noforce cryptomgr.notests",
    # The TSC runs on through a freeze, but not between a capture and a restore.
    "clocksource=kvm-clock",
    # The clock may jump at a restore, which is no stall.
    "nosoftlockup rcupdate.rcu_cpu_stall_suppress=1",
    # Each of these would write to pages that nobody uses, which the host then has to keep and to capture.
    "init_on_alloc=0 transparent_hugepage=madvise kfence.sample_interval=0",
)


class Request(NamedTuple):
    method: str
    path: str
    body: dict[str, Any]


class Rates(BaseModel):
    """Each is for one second. 0: no limit."""

    disk_bytes: int
    disk_operations: int
    network_bytes: int

    @classmethod
    def of(cls, settings: FirecrackerSettings) -> "Rates":
        return cls(
            disk_bytes=settings.disk_mib_per_second << 20,
            disk_operations=settings.disk_operations_per_second,
            network_bytes=settings.network_mib_per_second << 20,
        )

    def of_disk(self, name: str) -> dict[str, Any]:
        limiter = {"bandwidth": _bucket(self.disk_bytes), "ops": _bucket(self.disk_operations)}
        return {"drive_id": name, "rate_limiter": limiter}

    def of_network(self) -> dict[str, Any]:
        limiter = {"bandwidth": _bucket(self.network_bytes)}
        return {"iface_id": "eth0", "rx_rate_limiter": limiter, "tx_rate_limiter": limiter}


def _bucket(per_second: int) -> dict[str, int]:
    return {"size": per_second, "refill_time": 1000}


def drive_name(number: int) -> str:
    return f"drive{number}"


def core(resources: Resources, boot_args: str) -> list[Request]:
    size = {"vcpu_count": resources.cpu_count, "mem_size_mib": resources.memory_mib}
    line = " ".join((*BOOT_ARGS, boot_args)).strip()
    return [
        Request("PUT", "/machine-config", size | {"track_dirty_pages": True}),
        Request(
            "PUT", "/boot-source", {"kernel_image_path": KERNEL, "initrd_path": INITRD, "boot_args": line}
        ),
    ]


def peripherals(
    settings: FirecrackerSettings, version: Version, tap: str, drives: Sequence[Drive] = ()
) -> list[Request]:
    rates = Rates.of(settings)
    # The guest's flushes stop here: a running sandbox does not outlive its host anyway.
    drive = {"is_root_device": False, "cache_type": "Unsafe", "io_engine": "Sync"}
    tools = {"drive_id": TOOLS, "path_on_host": TOOLS, "is_read_only": True}
    link = {"host_dev_name": tap, "guest_mac": guest.MAC}
    balloon = {"amount_mib": 0, "deflate_on_oom": True, "stats_polling_interval_s": LONGEST_PERIOD}
    if version.reports_free_pages:
        balloon["free_page_reporting"] = True
    further = {
        drive_name(number): {"path_on_host": drive_name(number), "is_read_only": not each.writable}
        for number, each in enumerate(drives)
    }
    # The guest numbers the drives in this order.
    return [
        Request("PUT", f"/drives/{DISK}", drive | rates.of_disk(DISK) | {"path_on_host": DISK}),
        Request("PUT", f"/drives/{TOOLS}", drive | tools),
        *(
            Request("PUT", f"/drives/{name}", drive | rates.of_disk(name) | own)
            for name, own in further.items()
        ),
        Request("PUT", "/network-interfaces/eth0", link | rates.of_network()),
        Request("PUT", "/balloon", balloon),
    ]


def load(version: Version, state_file: str) -> Request:
    memory = {"backend_type": "File", "backend_path": MEMORY}
    body = {"snapshot_path": state_file, "mem_backend": memory, "resume_vm": False}
    return Request("PUT", "/snapshot/load", body | {version.dirty_tracking_field: True})


def save(state_file: str, memory_file: str) -> Request:
    body = {"snapshot_type": "Diff", "snapshot_path": state_file, "mem_file_path": memory_file}
    return Request("PUT", "/snapshot/create", body)


def change_rates(rates: Rates, disks: Iterable[str]) -> list[Request]:
    return [
        *(Request("PATCH", f"/drives/{name}", rates.of_disk(name)) for name in disks),
        Request("PATCH", "/network-interfaces/eth0", rates.of_network()),
    ]


START = Request("PUT", "/actions", {"action_type": "InstanceStart"})
PAUSE = Request("PATCH", "/vm", {"state": "Paused"})
RESUME = Request("PATCH", "/vm", {"state": "Resumed"})
