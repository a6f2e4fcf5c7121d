"""The checks behind `aenv doctor`. None changes the host."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from aenv_cli.setup import host, tuning
from aenv_cli.setup.findings import Finding, Status, kernel_version
from aenv_cli.setup.programs import ProgramFailed, run
from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import AenvError, NotFound

OLDEST_KERNEL = (6, 1)
CONTROLLERS = ["cpu", "memory", "pids"]
# One sandbox of the default size can fill the first; below the second, hardly a snapshot fits.
LOW_SPACE = 10 << 30
NO_SPACE = 512 << 20
PROBE_SECONDS = 60

_SETUP = "run `aenv setup`"
_NAT = (
    "add table ip t; add chain ip t c { type nat hook postrouting priority 100; }; add rule ip t c masquerade"
)


def examine(settings: Settings) -> list[Finding]:
    if sys.platform != "linux":
        return [
            Finding("kernel", "problem", "sandboxes run on Linux only", "run the cluster on a Linux host")
        ]
    common = [
        kernel(os.uname().release),
        cgroups(Path("/sys/fs/cgroup")),
        packages(),
        assets(settings.cache),
        disk_space(settings.home),
    ]
    if os.geteuid():
        return [Finding("root", "problem", "a node needs root, as do the other checks", "use sudo"), *common]

    from aenv_cli import forwarding

    found = [Finding("root", "ok", "running as root"), *common, *devices(settings), nftables()]
    obstacles, node = _probe(settings), settings.node
    found.append(transport := ublk(settings))
    found += tuning.examine(
        node,
        containers=node.runtime == "container" or (node.runtime == "auto" and bool(obstacles["firecracker"])),
        ublk=node.disk_transport != "fuse" and transport.status == "ok",
    )
    problems = forwarding.problems(settings)
    found += [Finding("forwarding", "warning", problem) for problem in problems]
    if not problems:
        found.append(Finding("forwarding", "ok", "sandboxes' traffic can leave this host"))
    return [*found, kvm(), *runtimes(obstacles, node.runtime)]


def kernel(release: str) -> Finding:
    if kernel_version(release) >= OLDEST_KERNEL:
        return Finding("kernel", "ok", f"Linux {release}")
    oldest = ".".join(map(str, OLDEST_KERNEL))
    return Finding("kernel", "warning", f"Linux {release} is older than {oldest}", "install a newer kernel")


def cgroups(root: Path) -> Finding:
    if unified := (root / "cgroup.controllers").exists():
        needed, present = CONTROLLERS, (root / "cgroup.controllers").read_text().split()
    else:
        needed = [*CONTROLLERS, "freezer"]
        present = [name for name in needed if (root / name / "cgroup.procs").exists()]
    if missing := ", ".join(name for name in needed if name not in present):
        cure = "remove cgroup_disable from the kernel's command line, or give this container the controller"
        return Finding("cgroups", "problem", f"{root} has no controller for {missing}", cure)
    if os.statvfs(root if unified else root / "cpu").f_flag & os.ST_RDONLY:
        return Finding("cgroups", "problem", f"{root} is read-only", "mount it writable in this container")
    return Finding("cgroups", "ok", f"v{2 if unified else 1}, with {', '.join(needed)}")


def packages() -> Finding:
    if missing := host.missing(host.TO_RUN):
        return Finding("packages", "problem", f"missing: {', '.join(missing)}", _SETUP)
    return Finding("packages", "ok", ", ".join(host.TO_RUN))


def assets(cache: Path) -> Finding:
    try:
        files = Assets.load(cache).files()
    except NotFound:
        return Finding("assets", "problem", f"{cache} holds no complete set-up", _SETUP)
    for paths in files.values():
        for path in paths:
            if not path.exists():
                return Finding("assets", "problem", f"{path} is gone", _SETUP)
    return Finding("assets", "ok", f"{', '.join(files).replace('_', ' ')} in {cache}")


def disk_space(home: Path) -> Finding:
    free = shutil.disk_usage(next(path for path in (home, *home.parents) if os.path.exists(path))).free
    detail = f"{free / 2**30:.1f} GiB free for {home}"
    if free >= LOW_SPACE:
        return Finding("disk", "ok", detail)
    status: Status = "warning" if free >= NO_SPACE else "problem"
    return Finding("disk", status, detail, f"free {LOW_SPACE >> 30} GiB, or name another folder in AENV_HOME")


def devices(settings: Settings, dev: Path = Path("/dev")) -> list[Finding]:
    def check(name: str, path: str, module: str, use: str, needed: bool) -> Finding:
        try:
            os.close(os.open(dev / path, os.O_RDWR))
        except OSError as error:
            cure = f"run `modprobe {module}`, or give this container the device"
            detail = f"{dev / path} ({use}): {error.strerror}"
            return Finding(name, "problem" if needed else "warning", detail, cure)
        return Finding(name, "ok", f"{dev / path} ({use})")

    node = settings.node
    return [
        check("fuse", "fuse", "fuse", "disks and memory files", True),
        check("loop", "loop-control", "loop", "containers' disks", node.runtime == "container"),
        check("tun", "net/tun", "tun", "microVMs' network", node.runtime == "firecracker"),
    ]


def ublk(settings: Settings) -> Finding:
    """Has the nodelet make the trial that it makes when it starts, which has its own deadline."""
    if (wanted := settings.node.disk_transport) == "fuse":
        return Finding("ublk", "ok", "not tried, as node.disk_transport is fuse")
    try:
        obstacle = _ask_nodelet("devices.choice", settings).strip()
    except AenvError as error:
        obstacle = f"cannot try it: {error}"
    if not obstacle:
        return Finding("ublk", "ok", "a trial device works, so disks use ublk")
    if wanted == "ublk":
        return Finding("ublk", "problem", obstacle, 'set node.disk_transport to "auto"')
    return Finding("ublk", "warning", f"disks use FUSE instead: {obstacle}")


def nftables() -> Finding:
    try:
        run(["unshare", "--net", "nft", _NAT], "add a NAT rule in a new network namespace", seconds=30)
    except (ProgramFailed, OSError) as error:
        cure = f"{_SETUP} and `modprobe nft_masq`; a container needs CAP_SYS_ADMIN and CAP_NET_ADMIN"
        return Finding("nftables", "problem", str(error).partition("\n")[0], cure)
    return Finding("nftables", "ok", "network namespaces and NAT work")


def kvm() -> Finding:
    if reason := host.why_no_kvm():
        cure = (
            "for Firecracker, use bare metal or turn on nested virtualisation, then load kvm_intel or kvm_amd"
        )
        return Finding("kvm", "warning", reason, cure)
    return Finding("kvm", "ok", "the CPU can virtualise, and /dev/kvm is there")


def runtimes(obstacles: Mapping[str, str | None], chosen: str) -> list[Finding]:
    """A runtime that cannot run is a problem only if a node would have no other."""
    usable = {name for name, obstacle in obstacles.items() if not obstacle}
    found = []
    for name, obstacle in obstacles.items():
        needed = name == chosen or (chosen == "auto" and not usable)
        status: Status = "ok" if not obstacle else "problem" if needed else "warning"
        found.append(Finding(name, status, obstacle or "can run sandboxes"))
    return found


def _probe(settings: Settings) -> Mapping[str, str | None]:
    try:
        return dict(json.loads(_ask_nodelet("probe", settings)))
    except AenvError as error:
        return dict.fromkeys(("firecracker", "container"), f"cannot probe the runtime: {error}")


def _ask_nodelet(module: str, settings: Settings) -> str:
    """The nodelet alone knows the runtimes and the transports, and the command may not import it."""
    seconds = PROBE_SECONDS * settings.deadline_scale
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-m", f"aenv_nodelet.{module}"],
            env={**os.environ, "AENV_CACHE": str(settings.cache)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise AenvError(f"no answer in {seconds:g} s") from None
    if probe.returncode:
        raise AenvError(probe.stderr.strip().rpartition("\n")[2] or f"exit status {probe.returncode}")
    return probe.stdout
