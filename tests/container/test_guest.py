"""What programs find in a container, and what they are refused."""

import errno
import json
import os
import signal
import socket

import pytest

from aenv_core.errors import AenvError
from aenv_core.v1.sandbox_pb2 import END_REASON_GUEST_CRASHED
from aenv_nodelet.linux import mounts
from aenv_nodelet.linux.loop import block_device
from tests.container.node import Capture, status_of

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(params=["booted", "restored"])
def start(request, node):
    async def start(capture=None):
        guest = await node.start(capture or node.base())
        await guest.sh("true")
        return guest if request.param == "booted" else await node.start(await guest.pause())

    return start


async def edited_base(node, edit):
    disk = await node.disks.open_disk("edit", node.base().stack, node.assets.base.disk_size)
    with block_device(disk, writable=True) as device:
        mounts.mount(device, root := node.new_folder(), "ext4")
    try:
        edit(root)
    finally:
        mounts.unmount(root)
    stack = await node.seal("edit")
    await node.disks.close("edit")
    return Capture(stack, None, node.base().resources)


async def test_everyday_programs_work(start):
    guest = await start()
    assert await guest.sh("sudo -u user sudo id -u") == "0"
    assert await guest.sh("stat -c %U /home/user /etc/shadow | xargs") == "user root"
    assert await guest.sh("touch /tmp/f; chown 1000000:1000000 /tmp/f; stat -c %u /tmp/f") == "1000000"
    assert await guest.sh("cat <(echo in) >/dev/stdout; head -c4 /dev/urandom /dev/zero >/dev/null") == "in"
    await guest.sh(
        "cd /tmp; git init -q r; git -C r -c user.name=a -c user.email=a@b commit --allow-empty -m x"
    )
    await guest.sh("sudo -u user python3 -c 'import multiprocessing as m, pty; m.Lock(); pty.openpty()'")
    await guest.sh(
        "cd /tmp; mkdir -p p/DEBIAN p/opt; touch p/opt/installed; "
        r"printf 'Package: p\nVersion: 1\nArchitecture: all\nDescription: a\n' >p/DEBIAN/control; "
        "dpkg-deb -b p && dpkg -i p.deb && test -e /opt/installed"
    )
    ping = "s = socket.socket(2, 2, 1); s.sendto(b'\\x08' + bytes(7), ('127.0.0.1', 0)); s.recv(9)"
    await guest.sh(f'sudo -u user python3 -c "import socket; {ping}"')


async def test_the_guest_sees_its_own_size(start):
    guest = await start()
    assert await guest.sh("nproc; getconf _NPROCESSORS_ONLN") == "1\n1"
    assert await guest.sh("awk '/MemTotal/ {print $2}' /proc/meminfo") == str(256 << 10)
    limit = "memory.max" if guest.cell.cgroup.unified else "memory/memory.limit_in_bytes"
    assert await guest.sh(f"cat /sys/fs/cgroup/{limit}") == str(256 << 20)
    assert "Read-only" in (await guest.attempt(f"echo 1G >/sys/fs/cgroup/{limit}"))[1]


async def test_the_guest_is_apart_from_the_host(start, monkeypatch):
    monkeypatch.setenv("AENV_TEST_SECRET", "secret")
    handler = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        guest = await start()
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert not int(status_of(guest.pid)["SigIgn"], 16) & 1 << signal.SIGUSR1 - 1
    for kind in ("user", "pid", "mnt", "uts", "ipc", "net", "cgroup", "time"):
        assert os.readlink(f"/proc/{guest.pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    assert os.stat(f"/proc/{guest.pid}").st_uid == 0x70000000
    assert await guest.sh("cat /proc/1/environ") == ""
    files = await guest.sh("readlink /proc/1/fd/* | grep -v '^socket:\\|^pipe:' | sort -u; true")
    assert files.split() == ["/dev/console", "/dev/null"]
    points = (await guest.sh("cut -d' ' -f5 /proc/1/mountinfo")).split()
    assert [point for point in points if not point.startswith(("/dev", "/proc", "/sys"))] == ["/"]
    for path in ("/dev/.aenv/file", "/proc/meminfo"):
        assert (await guest.attempt(f"echo >>{path}"))[0]
    for command in ("rm /dev/null", "mknod /dev/disk b 7 0", "sudo -u user touch /dev/file"):
        assert (await guest.attempt(command))[0]


async def test_what_is_dangerous_or_cannot_be_captured_is_refused(start):
    guest = await start()
    await guest.py("import ctypes; libc = ctypes.CDLL(None, use_errno=True)")
    refusals = {
        "unshare(0x10000000)": errno.EPERM,
        "unshare(0x20000)": errno.EPERM,
        "mount(b'none', b'/tmp', b'tmpfs', 0, None)": errno.EPERM,
        "umount(b'/dev/.aenv')": errno.EPERM,
        "syscall(425, 1, None)": errno.ENOSYS,
        "syscall(435, None, 0)": errno.ENOSYS,
        f"socket({socket.AF_INET}, {socket.SOCK_STREAM}, {socket.IPPROTO_MPTCP})": errno.EPROTONOSUPPORT,
        f"socket({socket.AF_PACKET}, {socket.SOCK_RAW}, 0)": errno.EAFNOSUPPORT,
    }
    for call, number in refusals.items():
        assert await guest.value(f"libc.{call}, ctypes.get_errno()") == [-1, number], call
    capabilities = int(await guest.sh("awk '/CapEff/ {print $2}' /proc/self/status"), 16)
    assert not capabilities & 1 << 12, "CAP_NET_ADMIN"


async def test_links_and_devices_in_an_image_lead_nowhere(node, start, tmp_path):
    def edit(root):
        (root / "proc").rmdir()
        for name in ("dev", "sys"):
            (root / name).rename(root / f"old-{name}")
        (root / "dev").symlink_to(tmp_path)
        (root / "sys").write_text("a file")
        os.mknod(root / "zero", 0o20666, os.makedev(1, 5))
        (root / "tmp").rename(root / "scratch")
        (root / "tmp").symlink_to("/usr")

    guest = await start(await edited_base(node, edit))
    assert await guest.sh("stat -c %F /proc /sys /dev | sort -u") == "directory"
    assert "Permission denied" in (await guest.attempt("head -c1 /zero"))[1]
    assert not list(tmp_path.iterdir())


async def test_a_disk_that_is_not_ext4_is_refused(node):
    with pytest.raises(AenvError, match="cannot use the sandbox's disk: cannot mount it as ext4"):
        await node.start(Capture([], None, node.base().resources))


async def test_a_guest_that_cannot_start_says_why(node):
    with pytest.raises(AenvError, match=r"cannot boot the container: .*No such file.*/dev/\.aenv/init"):
        await node.start(await edited_base(node, lambda root: (root / "usr/bin/python3").unlink()))


async def test_a_crash_is_reported_with_the_last_words(start):
    guest = await start()
    _, writer = await guest.connect()
    writer.write(json.dumps("os.write(2, b'last \\x1bwords'); os._exit(3)").encode() + b"\n")
    ending = await guest.machine.wait()
    writer.close()
    assert ending.reason == END_REASON_GUEST_CRASHED
    assert ending.detail == "the guest's first process exited with status 3"
    await guest.machine.stop()
    assert guest.machine.diagnosis() == "last ?words"
