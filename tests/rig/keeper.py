"""The process that owns the rig. A machine has one rig, which lives as long as anyone uses it.

It runs in a network namespace of its own with no route out. Each user connects to its socket, is told
its pid and a free address, and holds the connection for as long as it needs the rig.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.rig import layout
from tests.rig.remote import RemoteProcess

MEMORY = "6G"
DISK_BYTES = 32 << 30
BOOT_SECONDS = 600
# Emulated, five levels of page tables are slower than four, and `rep movsb` moves one byte at a time.
CPU = "max,la57=off,erms=off,fsrm=off,fzrm=off,fsrs=off,fsrc=off"


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True)


@contextlib.contextmanager
def running(program, *arguments, pass_fds):
    """Runs one of Debian's programs with Debian's libraries. It cannot outlive this process."""
    libraries = layout.DEBIAN / "usr/lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    command = ["setpriv", "--pdeathsig", "KILL", *loader, program, *arguments]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=pass_fds) as process:
        try:
            yield process
        finally:
            process.kill()


def share_root(stack):
    """Returns a socket on which virtiofsd serves this machine's files, read-only."""
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind("\0virtiofsd")
    listener.listen()
    client = stack.enter_context(socket.socket(socket.AF_UNIX))
    client.connect("\0virtiofsd")
    options = ["--shared-dir=/", "--readonly", "--sandbox=none", "--seccomp=none", "--rlimit-nofile=0"]
    options += ["--inode-file-handles=prefer", "--no-announce-submounts", "--log-level=error"]
    fd = listener.fileno()
    stack.enter_context(running(layout.VIRTIOFSD, f"--fd={fd}", *options, pass_fds=[fd]))
    return client.fileno()


def empty_disk(stack):
    disk = stack.enter_context(tempfile.TemporaryFile(dir=layout.CACHE))  # noqa: SIM115
    disk.truncate(DISK_BYTES)
    sh(f"mke2fs -qF -t ext4 -O ^has_journal /proc/{os.getpid()}/fd/{disk.fileno()}")
    return disk.fileno()


def start_qemu(stack):
    sh(f"""
        ip link set lo up
        ip link add switch type bridge
        ip tuntap add rig mode tap
        ip link set rig master switch up
        ip address add {layout.KEEPER_ADDRESS}/24 dev switch
        ip link set switch address 02:00:00:00:00:01 up
    """)
    files, disk = share_root(stack), empty_disk(stack)
    here = Path(__file__).parent
    # Not init_on_alloc=0: with it, programs that are run from virtiofs crash on this kernel.
    kernel_line = (
        "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests nosoftlockup "
        "rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable no_timer_check transparent_hugepage=madvise "
        f"root=outer rootfstype=virtiofs ro init={layout.DEBIAN}/usr/bin/busybox "
        f"DEBIAN={layout.DEBIAN} DISK={layout.DISK} ADDRESS={layout.RIG_ADDRESS} PORT={layout.AGENT_PORT} "
        f"-- sh {here}/init.sh {sys.executable} -I -S {here}/agent.py"
    )
    options = [
        ("-L", layout.DEBIAN / "usr/share/qemu"),
        ("-L", layout.DEBIAN / "usr/share/seabios"),
        ("-machine", "q35,memory-backend=ram"),
        ("-accel", "tcg,thread=multi"),
        ("-cpu", CPU),
        # One is left idle: see init.sh.
        ("-smp", "3"),
        ("-m", MEMORY),
        ("-object", f"memory-backend-memfd,id=ram,size={MEMORY},share=on"),
        ("-kernel", next(layout.DEBIAN.glob("boot/vmlinuz-*"))),
        ("-append", kernel_line),
        ("-chardev", f"socket,id=files,fd={files}"),
        ("-device", "vhost-user-fs-pci,chardev=files,tag=outer"),
        ("-drive", f"file=/proc/self/fd/{disk},format=raw,if=virtio,cache=unsafe"),
        ("-netdev", "tap,id=link,ifname=rig,script=no,downscript=no"),
        ("-device", "virtio-net-pci,netdev=link,romfile="),
        ("-serial", f"file:{layout.CONSOLE}"),
        ("-display", "none"),
        ("-nodefaults", "-no-user-config", "-no-reboot"),
    ]
    arguments = [word for option in options for word in option]
    return stack.enter_context(running(layout.QEMU, *arguments, pass_fds=[files, disk]))


def wait_for_agent(qemu):
    deadline = time.monotonic() + BOOT_SECONDS
    while qemu.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            RemoteProcess(["true"], env={}).wait()
            # The emulated clock chip counts whole seconds.
            RemoteProcess(["date", f"--set=@{time.time()}"], env={}).wait()
            return
        time.sleep(0.2)
    raise SystemExit(f"the rig did not boot:\n{layout.CONSOLE.read_text(errors='replace')[-3000:]}")


def serve(listener, qemu):
    ended = os.pidfd_open(qemu.pid)
    users = []
    last_number = 0
    while True:
        ready, _, _ = select.select([listener, ended, *users], [], [])
        if ended in ready:
            return
        users = [user for user in users if user not in ready]
        if listener in ready:
            users.append(listener.accept()[0])
            # In turn, so that the rig has forgotten an address by the time that it is given out again.
            last_number = (last_number + 1) % 240
            with contextlib.suppress(ConnectionError):
                users[-1].sendall(b"%d %d\n" % (os.getpid(), 10 + last_number))
        if not users:
            return


def main():
    with socket.socket(fileno=int(sys.argv[1])) as listener, contextlib.ExitStack() as stack:
        qemu = start_qemu(stack)
        wait_for_agent(qemu)
        serve(listener, qemu)


if __name__ == "__main__":
    main()
