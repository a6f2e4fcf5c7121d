"""Resume, pause and fork on Firecracker, as ratios to bare Firecracker on the same host.

That is this machine if its KVM is usable, and otherwise the emulated host, whose times mean nothing.
Run it with `make bench-firecracker`.
"""

import asyncio
import contextlib
import json
import os
import shlex
import sys
import tempfile
from pathlib import Path

from aenv_cli.bench.client import Client
from aenv_cli.bench.report import CROWD, Samples
from aenv_cli.client.login import Login
from aenv_core import guest
from aenv_core.assets import Assets
from aenv_core.config import load_settings
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.runtimes.firecracker import devices
from aenv_nodelet.runtimes.firecracker.installed import Version
from benchmarks.targets import running
from overlaybd import Layer, Stack
from tests.framework.isolation import isolate
from tests.framework.sandboxes import create
from tests.framework.waiting import until
from tests.rig.host import machine, runtime_variables

ROUNDS = 5
TARGET = 2
LIFE = {"timeout": 3600}
# Of the 200 that one CPU has in two seconds. An idle emulated host uses a quarter of them.
QUIET_TICKS = 130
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


def floor_script(cluster, folder):
    """What runs one round of bare Firecracker on the node."""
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
    plan |= {"network": NETWORK, "envd": [guest.ADDRESS, guest.ENVD_PORT], "children": CROWD}
    script, work = Path(__file__).with_name("bare_firecracker.py"), host.node_folder(cluster) / "floor"
    command = shlex.join([sys.executable, "-IS", str(script), json.dumps(plan, default=str)])
    return f"mkdir -p {work}; cd {work}; {command}"


def settle(host):
    """Waits until the node has done what the last step left to the background."""

    def is_quiet():
        lines = host.sh("head -1 /proc/stat; sleep 2; head -1 /proc/stat").splitlines()
        before, after = (sum(map(int, line.split()[1:4])) for line in lines)
        return after - before < QUIET_TICKS

    until(is_quiet, "the node is quiet")


async def our_round(cluster, samples):
    path = f"/sandboxes/{create().sandbox_id}"
    with contextlib.closing(Client(Login(cluster.url, cluster.api_key, cure=""))) as client:
        for step, route, body in (
            ("pause", f"{path}/pause", {}),
            ("resume", f"/v2{path}/connect", LIFE),
            ("fork", f"{path}/fork", {"count": CROWD, **LIFE}),
        ):
            await asyncio.to_thread(settle, cluster.host)
            reply = await client.timed(route, body)
            samples.add(step, reply.milliseconds, reply.stages)
    assert all(result.get("sandbox") for result in reply.body), reply.body
    cluster.kill_all()


def main():
    bare, ours = Samples(), Samples()
    # The floor too has its VMMs started beforehand.
    variables = {"AENV_NODE_POOL_SIZE": str(CROWD)}
    # So a pause ends in a capture, and a resume is a restore, as the floor's are.
    variables["AENV_NODE_KEEP_FROZEN_SECONDS"] = "0"
    # The emulated host sees this folder.
    with tempfile.TemporaryDirectory(dir=load_settings().cache) as scratch, running(**variables) as cluster:
        script = floor_script(cluster, Path(scratch))
        # In turn, as the machine's speed may drift.
        for _ in range(ROUNDS):
            settle(cluster.host)
            for step, seconds in json.loads(cluster.host.sh(script)).items():
                bare.add(step, seconds * 1000)
            asyncio.run(our_round(cluster, ours))
    print("| Step | Times the floor | Target | | Stages, as multiples of the floor |\n|---|---|---|---|---|")
    for name, step in ours.summary().items():
        floor = bare.summary()[name].p50
        stages = ", ".join(f"{stage} {ms / floor:.2f}" for stage, ms in step.stages.items())
        verdict = "met" if step.p50 <= TARGET * floor else "**missed**"
        print(f"| {name} | {step.p50 / floor:.2f} | at most {TARGET} | {verdict} | {stages} |")


if __name__ == "__main__":
    isolate()
    main()
