"""Finding Firecracker and the guest kernel, telling releases apart, and checks that need no guest."""

import asyncio
import os
import platform
import re
import stat
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import structlog

from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import Unsupported
from aenv_nodelet.children.process import Process

log = structlog.get_logger()

VERSION_SECONDS = 10
SET_UP = "run `aenv setup --runtime firecracker`"


class Version(NamedTuple):
    """All that differs between releases of Firecracker."""

    major: int
    minor: int
    patch: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"

    @classmethod
    def parse(cls, text: str) -> "Version":
        if not (match := re.search(r"([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", text)):
            raise Unsupported(f"cannot tell Firecracker's version from {text.strip()[:80]!r}")
        return cls(*map(int, match.groups()))

    @property
    def objection(self) -> str | None:
        """Why this release must not be used."""
        if self < (1, 12, 0):
            return "it is older than 1.12"
        if (1, 14, 0) <= self <= (1, 14, 1):
            return "it corrupts the snapshots of guests with more than 3 GiB of memory"
        return None

    @property
    def tried(self) -> bool:
        """Whether the tests have been run against this release."""
        return self in TRIED

    @property
    def dirty_tracking_field(self) -> str:
        """Of a request to load a snapshot."""
        return "track_dirty_pages" if self >= (1, 13, 0) else "enable_diff_snapshots"

    @property
    def tracks_all_received_frames(self) -> bool:
        """See `receive_ring`."""
        return self >= (1, 13, 0)

    @property
    def reports_free_pages(self) -> bool:
        return self >= (1, 14, 0)


TRIED = (Version(1, 12, 1), Version(1, 16, 1))


@dataclass(frozen=True)
class Installed:
    binary: Path
    jailer: Path
    kernel: Path
    initrd: Path
    version: Version


def check_kvm(cpuinfo: str, *, allow_pvm: bool) -> None:
    """Does not open /dev/kvm: where PVM provides it, a stock kernel crawls for long and then fails."""
    if platform.machine() == "x86_64" and not allow_pvm and not {"vmx", "svm"} & set(cpuinfo.split()):
        raise Unsupported(
            "the CPU shows neither vmx nor svm; use bare metal or turn on nested virtualisation "
            "(on a PVM host, set firecracker.allow_pvm, and name a PVM guest kernel and a Firecracker "
            "that is patched for PVM)"
        )
    if not os.path.exists("/dev/kvm"):
        raise Unsupported("there is no /dev/kvm; load the module kvm_intel or kvm_amd")


async def find(settings: Settings, assets: Assets) -> Installed:
    """Raises Unsupported, with the cure."""
    own, release, guest = settings.firecracker, assets.firecracker, assets.guest_kernel
    binary = _file("binary", own.binary or (release.binary if release else None))
    jailer = _file("jailer", own.jailer or (release.jailer if release else None))
    kernel = _file("kernel", own.kernel or (guest.kernel if guest else None))
    initrd = _file("initrd", own.initrd or (guest.initrd if guest else None))
    for path in (kernel, initrd):
        if not path.stat().st_mode & stat.S_IROTH:
            raise Unsupported(f"each microVM reads {path} under a uid of its own; run `chmod a+r` on it")

    return Installed(binary, jailer, kernel, initrd, await _usable_version(settings, binary, jailer))


async def find_others(settings: Settings, current: Installed) -> dict[str, Installed]:
    """The cache's other releases, by version. Each restores the memory that it saved, and boots nothing."""
    found = {}
    for folder in sorted(settings.cache.glob("firecracker-*/")):
        binary, jailer = (folder / "firecracker").resolve(), (folder / "jailer").resolve()
        try:
            version = await _usable_version(settings, binary, jailer)
        except Unsupported as error:
            log.warning("cannot use a release of Firecracker", folder=str(folder), error=str(error))
            continue
        if version != current.version:
            found[str(version)] = replace(current, binary=binary, jailer=jailer, version=version)
    return found


async def _usable_version(settings: Settings, binary: Path, jailer: Path) -> Version:
    seconds = VERSION_SECONDS * settings.deadline_scale
    version, jailers = await _version(binary, seconds), await _version(jailer, seconds)
    if version.objection:
        raise Unsupported(f"Firecracker {version} is refused: {version.objection}; use {TRIED[-1]}")
    if jailers != version:
        raise Unsupported(f"the jailer is release {jailers} and Firecracker {version}; use both from one")
    return version


def _file(setting: str, path: Path | None) -> Path:
    if path is None:
        raise Unsupported(f"Firecracker is not set up; {SET_UP}, or name a file in firecracker.{setting}")
    if not path.is_file():
        raise Unsupported(f"there is no file {path}; {SET_UP}, or name another in firecracker.{setting}")
    # The jailer names its folders after the file that a link leads to.
    return path.resolve()


async def _version(program: Path, seconds: float) -> Version:
    with open(os.memfd_create("version"), "rb", buffering=0) as output:
        try:
            process = Process.spawn([str(program), "--version"], output=output.fileno())
        except OSError as error:
            raise Unsupported(f"cannot run {program}: {error.strerror}") from None
        try:
            async with asyncio.timeout(seconds):
                await process.wait()
        except TimeoutError:
            raise Unsupported(f"`{program} --version` did not end within {seconds:g} s") from None
        finally:
            await process.kill()
        return Version.parse(os.pread(output.fileno(), 200, 0).decode(errors="replace"))
