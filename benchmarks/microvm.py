"""Resume, pause and fork on Firecracker, as ratios to bare Firecracker on the same host.

That is this machine if its KVM is usable, and otherwise the emulated host, whose times mean nothing.
Run it with `make bench-firecracker`.
"""

import json
import os
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path

from aenv_core import guest
from aenv_core.assets import Assets
from aenv_core.config import load_settings
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.runtimes.firecracker import devices
from aenv_nodelet.runtimes.firecracker.versions import Version
from benchmarks.table import milliseconds
from benchmarks.targets import running
from overlaybd import Layer, Stack
from tests.framework.isolation import isolate
from tests.framework.sandboxes import create, fork, resume
from tests.rig.host import machine, needs_rig, runtime_variables

ROUNDS = 5
CHILDREN = 16
TARGET = 2
NETWORK = f"""tuntap add tap mode tap
link set tap address {guest.ROUTER_MAC} up
address add {guest.ROUTER_ADDRESS}/{guest.PREFIX_LENGTH} dev tap
neighbour add {guest.ADDRESS} lladdr {guest.MAC} dev tap
"""


def flatten(base, path):
    stack = Stack.of([Layer.open(base.path)])
    with path.open("wb") as disk:
        disk.truncate(base.disk_size)
        for start, end, source, position in stack.locate(0, base.disk_size):
            os.pwrite(disk.fileno(), source.pread(position, end - start), start)


def floor(cluster, folder):
    settings, host = load_settings(), cluster.host
    assets, binary = Assets.load(settings.cache), runtime_variables()["AENV_FIRECRACKER_BINARY"]
    version, kernel = Version.parse(host.sh(f"{binary} --version")), assets.guest_kernel
    flatten(assets.base, folder / "disk")
    load = devices.load(version, "first.state")
    load.body["mem_backend"]["backend_path"] = "first.memory"
    files = {devices.KERNEL: kernel.kernel, devices.INITRD: kernel.initrd, devices.TOOLS: assets.tools.path}
    boot = devices.core(Resources(cpu_count=1, memory_mib=512), machine().boot_args)
    boot += [*devices.peripherals(settings.firecracker, version, "tap"), devices.START]
    plan = {"binary": binary, "disk": folder / "disk", "files": files, "boot": boot, "load": load}
    plan |= {
        "network": NETWORK,
        "envd": [guest.ADDRESS, guest.ENVD_PORT],
        "rounds": ROUNDS,
        "children": CHILDREN,
    }
    script, work = Path(__file__).with_name("bare_firecracker.py"), host.node_folder(cluster) / "floor"
    command = shlex.join([sys.executable, "-IS", str(script), json.dumps(plan, default=str)])
    return json.loads(host.sh(f"mkdir {work}; cd {work}; {command}"))


def ours(cluster):
    samples = {"resume": [], "pause": [], "fork": []}
    for _ in range(ROUNDS):
        sandbox = create()
        for name, work in (
            ("pause", type(sandbox).pause),
            ("resume", resume),
            ("fork", lambda it: fork(it, CHILDREN)),
        ):
            time.sleep(10 if needs_rig() else 1)
            samples[name].append(milliseconds(work, sandbox) / 1000)
        cluster.kill_all()
    return {name: statistics.median(times) for name, times in samples.items()}


if __name__ == "__main__":
    isolate()
    # The emulated host sees this folder.
    with tempfile.TemporaryDirectory(dir=load_settings().cache) as scratch, running() as cluster:
        bare, seconds = floor(cluster, Path(scratch)), ours(cluster)
    for name in seconds:
        print(f"{name}: {seconds[name] / bare[name]:.1f} times bare Firecracker; the target is {TARGET}")
