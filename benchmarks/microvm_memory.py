"""What a microVM costs its host after a build, with and without dropping its cold page cache.

These are counts, which emulation does not distort. `make bench-firecracker` runs it.
"""

import io
import signal
import tarfile
import time

from benchmarks import beside_docker
from benchmarks.targets import running
from tests.firecracker.microvm import MIB, MicroVm, fields, layer_bytes, sandbox_record
from tests.framework.isolation import isolate
from tests.framework.sandboxes import create, resume, sh, store

LONG = {"user": "root", "timeout": 1800}
REST_SECONDS = 180
COMPILE = """cd /root
printf '#include <stdio.h>\\nint main(void) { return puts("built") < 0; }' >main.c
gcc -O2 main.c && ./a.out"""
BUILD = f"tar -xf /opt/compiler.tar -C / --skip-old-files --keep-directory-symlink && {COMPILE} && sync"
WORK = {"A build": (BUILD, COMPILE), "A short command": ("python3 -c pass", "python3 -c pass")}


def with_compiler():
    """A snapshot that has the compiler's archive on its disk, and not in its memory."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.add(beside_docker.COMPILER / "usr", "usr")
    sandbox = create()
    sandbox.files.write("/opt/compiler.tar", content.getvalue(), user="root", request_timeout=1800)
    sh(sandbox, "sync; dd if=/opt/compiler.tar iflag=nocache count=0", **LONG)
    snapshot = sandbox.create_snapshot(request_timeout=1800).snapshot_id
    sandbox.kill()
    return snapshot


def wakeups(cluster, vm):
    text = cluster.host.sh(f"grep -h ^voluntary_ctxt /proc/{vm.pid}/task/*/status")
    return sum(int(line.split()[1]) for line in text.splitlines())


def read_mib(sandbox):
    return fields(sh(sandbox, "cat /proc/vmstat"))["pgpgin"] / 1024


def captured_mib(cluster, sandbox):
    """The size of the memory layer that a capture adds."""
    before = {layer.id for layer in MicroVm(cluster, sandbox).below().machine.memory.layers}
    store(sandbox)
    layers = sandbox_record(cluster, sandbox).paused.machine.memory.layers
    return layer_bytes(cluster, [layer for layer in layers if layer.id not in before]) / MIB


def measure(cluster, snapshot, variant):
    sandboxes = {work: create(snapshot) for work in WORK}
    vms = {work: MicroVm(cluster, sandbox) for work, sandbox in sandboxes.items()}
    for work, (script, _) in WORK.items():
        sh(sandboxes[work], script, **LONG)
    rows = {work: [vm.private_bytes() / MIB] for work, vm in vms.items()}
    woken = {work: wakeups(cluster, vm) for work, vm in vms.items()}
    time.sleep(REST_SECONDS)
    for work, vm in vms.items():
        rows[work] += [vm.private_bytes() / MIB, (wakeups(cluster, vm) - woken[work]) / REST_SECONDS]
    for work, sandbox in sandboxes.items():
        rows[work] += [captured_mib(cluster, sandbox), captured_mib(cluster, resume(sandbox))]
        before = read_mib(resume(sandbox))
        sh(sandbox, WORK[work][1], **LONG)
        rows[work].append(read_mib(sandbox) - before)
        print(f"| {work} | {variant} |", *(f"{count:.1f} |" for count in rows[work]), flush=True)
    cluster.kill_all()


def main():
    with running() as cluster:
        snapshot = with_compiler()
        print(
            f"| Work | Cold cache | Private MiB at once | After {REST_SECONDS} s | Wakeups a second "
            "| MiB that a capture writes | A second one | MiB read by the next command |"
        )
        print("|---" * 8 + "|")
        measure(cluster, snapshot, "Dropped")
        cluster.host.restart_nodelet(cluster, signal.SIGTERM, AENV_FIRECRACKER_COLD_CACHE_SECONDS="0")
        measure(cluster, snapshot, "Kept")


if __name__ == "__main__":
    isolate()
    main()
