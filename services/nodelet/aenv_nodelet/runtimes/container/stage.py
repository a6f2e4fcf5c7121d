"""Stages: the small mount namespaces that CRIU runs in, and that guests are assembled in.

A guest's namespace starts as a copy of its maker's. If that were the host's, each start would copy every
other sandbox's mounts, and hold their disks while it did. So the node has one stage, with the host's
programs and the tools drives; each cell copies it and adds its own mounts, and drops the copy once the
guest runs. Nothing is mounted in the host's table, and whatever a crash leaves goes with the guest.

Every method blocks, and leaves its thread in another namespace: call it through `Threads`.
"""

import contextlib
import os
import stat
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

from aenv_core.errors import AenvError, InvalidArgument
from aenv_nodelet.children.process import ENVIRONMENT
from aenv_nodelet.linux import detached_mounts as detached
from aenv_nodelet.linux import mounts
from aenv_nodelet.linux.cgroups import CONTROLLERS, Cgroup
from aenv_nodelet.linux.loop import block_device, set_read_ahead
from aenv_nodelet.linux.mounts import pivot_root
from aenv_nodelet.linux.namespaces import CLONE_FS, CLONE_NEWNS, setns, unshare
from aenv_nodelet.runtimes.container import layout
from aenv_nodelet.runtimes.container.handles import FOLDER
from aenv_nodelet.runtimes.container.state import open_below
from aenv_nodelet.runtimes.interface import Drive, Hardware

HOST_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/dev")
INERT = detached.NOSUID | detached.NODEV | detached.NOEXEC
# A running sandbox does not outlive its host, so a flush has nothing to protect. The image must not be
# able to ask for a panic, and zeroing inode tables would only fill the top layer.
ROOT_OPTIONS = ("nobarrier", "errors=remount-ro", "noinit_itable", "no_prefetch_block_bitmaps")
# Each page fault reads this much. With the megabytes that a loop device defaults to, a guest that is out of
# memory always has fresh pages to reclaim, and thrashes for minutes instead of losing the offender.
READ_AHEAD_BYTES = 128 << 10


class NodeStage:
    def __init__(self, cache: Path) -> None:
        self._tools: dict[tuple[int, int], str] = {}
        self._tools_lock = threading.Lock()
        # Only its map is used, for id-mapped mounts.
        self.user_namespace = _user_namespace()
        try:
            self.fd = _build(cache)
        except BaseException:
            os.close(self.user_namespace)
            raise

    def enter(self) -> None:
        _enter(self.fd)

    def tools(self, image: Path) -> int:
        """A detached mount of the drive. Guests share its one superblock, and so its page cache."""
        status = image.stat()
        identity = (status.st_dev, status.st_ino)
        with self._tools_lock:
            if identity not in self._tools:
                attributes = detached.READ_ONLY | detached.NOSUID | detached.NODEV
                with _device(f"the tools drive {image}", image, writable=False) as device:
                    options = [f"source={device}", "ro", "errors=continue"]
                    tree = detached.create("ext4", options, attributes, self.user_namespace)
                self.enter()
                point = f"/tools/{status.st_dev}-{status.st_ino}"
                _attach(tree, point)
                self._tools[identity] = point
        self.enter()
        return detached.clone(self._tools[identity])

    def close(self) -> None:
        os.close(self.fd)
        os.close(self.user_namespace)


class CellStage:
    def __init__(self, node: NodeStage) -> None:
        self._node = node
        self.fd = -1

    def build(self, cgroup: Cgroup) -> None:
        """Mounts all that is the same whichever guest comes."""
        folders = {f"{layout.CGROUP}/{name}": getattr(cgroup, name) for name in CONTROLLERS}
        with contextlib.ExitStack() as stack:
            views = {}
            for point, folder in ({layout.CGROUP: cgroup.cpu} if cgroup.unified else folders).items():
                views[point] = detached.clone(folder, detached.READ_ONLY | INERT)
                stack.callback(os.close, views[point])
            self._node.enter()
            unshare(CLONE_NEWNS)
            self.fd = os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)
            for point, tree in views.items():
                detached.attach(os.dup(tree), point)
        options = ["mode=755", f"size={layout.MAX_BYTES}", f"nr_inodes={layout.MAX_FILES}"]
        detached.attach(detached.create("tmpfs", options, detached.NOSUID | detached.NOEXEC), layout.FILES)
        layout.make_devices()

    def add_disks(self, hardware: Hardware, memory_bytes: int) -> None:
        """The thread ends up in this stage."""
        with contextlib.ExitStack() as stack:
            root = self._mount("the sandbox's disk", hardware.disk, stack, writable=True)
            trees = [
                self._mount(f"the drive for {drive.mount_path}", drive.disk, stack, writable=drive.writable)
                for drive in hardware.drives
            ]
            stack.callback(os.close, tools := self._node.tools(hardware.tools))
            _enter(self.fd)
            detached.attach(os.dup(root), layout.ROOT)
            detached.attach(os.dup(tools), layout.TOOLS)
            for number, (tree, drive) in enumerate(zip(trees, hardware.drives, strict=True)):
                _attach_drive(tree, drive, layout.drive(number))
        # Half of memory, as in a virtual machine: its pages outlive the process that the kernel kills.
        options = [f"size={memory_bytes // 2}", f"nr_inodes={memory_bytes // 8192}", "mode=1777"]
        options += [f"uid={layout.FIRST_ID}", f"gid={layout.FIRST_ID}"]
        detached.attach(detached.create("tmpfs", options, detached.NOSUID | detached.NODEV), layout.SHM)

    def _mount(self, what: str, disk: Path, stack: contextlib.ExitStack, *, writable: bool) -> int:
        # The image may hold device nodes. The guest cannot lift NODEV: a user namespace locks it.
        attributes = detached.NODEV | detached.NOATIME | (0 if writable else detached.READ_ONLY)
        with _device(what, disk, writable=writable) as device:
            options = [f"source={device}", *ROOT_OPTIONS, "rw" if writable else "ro"]
            tree = detached.create("ext4", options, attributes, self._node.user_namespace)
            stack.callback(os.close, tree)
        return tree

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


@contextlib.contextmanager
def _device(what: str, disk: Path, *, writable: bool) -> Iterator[Path]:
    try:
        with block_device(disk, writable=writable) as device:
            set_read_ahead(device, READ_AHEAD_BYTES)
            yield device
    except OSError as error:
        raise AenvError(f"cannot use {what}: {error.strerror}") from None


def _enter(namespace: int) -> None:
    unshare(CLONE_FS)
    setns(namespace, CLONE_NEWNS)
    os.umask(0o022)


def _attach(tree: int, point: str) -> None:
    os.makedirs(point, exist_ok=True)
    detached.attach(tree, point)


def _attach_drive(tree: int, drive: Drive, point: str) -> None:
    # Older kernels bind only from a mount that is attached.
    _attach(os.dup(tree), f"{point}-whole")
    try:
        folder = open_below(tree, os.fsencode(drive.sub_path or ".").split(b"/"), FOLDER)
    except (FileNotFoundError, NotADirectoryError):
        raise InvalidArgument(f"the drive for {drive.mount_path} has no folder {drive.sub_path}") from None
    try:
        _attach(detached.clone(f"/proc/thread-self/fd/{folder}"), point)
    finally:
        os.close(folder)


def _build(cache: Path) -> int:
    unshare(CLONE_FS | CLONE_NEWNS)
    os.umask(0o022)
    mounts.mount("", "/", flags=mounts.MS_REC | mounts.MS_PRIVATE)
    links = {folder: os.readlink(folder) for folder in HOST_FOLDERS if os.path.islink(folder)}
    shown = [folder for folder in HOST_FOLDERS if folder not in links and os.path.isdir(folder)]
    trees = {folder: detached.clone(folder, detached.READ_ONLY) for folder in [*shown, str(cache)]}
    # A user namespace may mount these two only where they are already shown whole.
    trees |= {
        point: detached.create(kind, [], INERT) for point, kind in (("/proc", "proc"), ("/sys", "sysfs"))
    }
    trees["/dev/pts"] = detached.create("devpts", [], detached.NOSUID | detached.NOEXEC)

    # Being a tmpfs, it lets CRIU keep what it learns about the kernel in /run, which saves 45 ms a run.
    mounts.mount("stage", "/sys", "tmpfs", options="mode=755")
    os.chdir("/sys")
    pivot_root()
    for link, target in links.items():
        os.symlink(target, link)
    cgroups = [f"{layout.CGROUP}/{name}" for name in CONTROLLERS]
    for folder in ("/run", "/tmp", layout.ROOT, layout.TOOLS, layout.SHM, layout.FILES, *cgroups):
        os.makedirs(folder)
    os.chmod("/tmp", stat.S_ISVTX | 0o777)
    for point, tree in trees.items():
        _attach(tree, point)
    return os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)


def _user_namespace() -> int:
    command = ["unshare", "--user", "/bin/sh", "-c", "echo; read -r _"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=ENVIRONMENT
    ) as child:
        assert child.stdout
        if complaint := child.stdout.readline().strip():
            raise AenvError(f"cannot make a user namespace: {complaint.decode(errors='replace')}")
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{child.pid}/{name}").write_text(layout.ID_MAP)
        return os.open(f"/proc/{child.pid}/ns/user", os.O_RDONLY)
