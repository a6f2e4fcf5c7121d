"""The kernel that Firecracker boots, and the initramfs that takes it from there to the guest tools.

Debian's cloud kernel has its virtio drivers as modules and cannot configure a network by itself, so it
needs an initramfs. That also keeps every image free of anything to do with booting. The other modules go
on the guest-tools drive, which follows saved memory from node to node, so they always fit the running kernel.
"""

import lzma
import platform
import re
import stat
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import zstandard

from aenv_cli.setup import debian, tools
from aenv_cli.setup.cache import Piece
from aenv_cli.setup.programs import Report, run
from aenv_core import guest
from aenv_core.assets import GuestKernel
from aenv_core.errors import Corrupt, Unsupported

PACKAGES = ["linux-image-cloud-amd64", "busybox-static"]
MODULES = ["virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon"]

# Fields of the x86 boot protocol's header.
SETUP_SECTORS_AT = 0x1F1
PAYLOAD_AT = 0x248
SECTOR = 512

# If a step fails, process 1 exits and the kernel panics, with the step's message on the console.
# The runtime's probe boots with `aenv_trial` on the command line, and looks for that exit status.
INIT = f"""#!/busybox sh
[ -z "$aenv_trial" ] || exit "$aenv_trial"
# A kernel that the settings name refuses these, and has to have the drivers built in.
for module in /modules/*; do insmod "$module"; done
set -e
mount -t devtmpfs -o nosuid,mode=755 dev /dev

mount -t ext4 -o noatime,noinit_itable /dev/vda /image
cd /image
# The mode tells a build that the image did not have them.
mkdir -p -m 0 dev proc sys
mount -t proc -o nosuid,nodev,noexec proc proc
mount -t sysfs -o nosuid,nodev,noexec sys sys
mount -t cgroup2 -o nosuid,nodev,noexec cgroup2 sys/fs/cgroup

mkdir /dev/pts /dev/shm {guest.TOOLS_MOUNT}
mount -t devpts -o nosuid,noexec,gid=5,mode=620,ptmxmode=666 devpts /dev/pts
mount -t tmpfs -o nosuid,nodev,mode=1777 shm /dev/shm
mount -t ext4 -o ro,noatime /dev/vdb {guest.TOOLS_MOUNT}
read -r release <proc/sys/kernel/osrelease
if [ -d "{guest.TOOLS_MOUNT}/lib/modules/$release" ]; then
  echo {tools.MODPROBE} >proc/sys/kernel/modprobe
fi
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
[ ! -e /dev/fuse ] || chmod 666 /dev/fuse

[ ! -d proc/sys/net/ipv6 ] || echo 1 >proc/sys/net/ipv6/conf/eth0/disable_ipv6
ip link set lo up
ip address add {guest.ADDRESS}/{guest.PREFIX_LENGTH} dev eth0
ip link set eth0 up
ip route add default via {guest.ROUTER_ADDRESS}

mount -o move /dev dev
cd /
ulimit -Hn 524288
exec /busybox env -i /busybox switch_root /image {guest.INIT}
"""
APPLETS = ["chmod", "insmod", "ip", "ln", "mkdir", "mount"]


def piece(cache: Path) -> Piece:
    recipe = [debian.STABLE, PACKAGES, MODULES, APPLETS, INIT]
    return Piece.of(cache, "guest-kernel", "The guest kernel", recipe, _build)


def of_piece(folder: Path) -> GuestKernel:
    modules = next(folder.glob("modules/*"))
    return GuestKernel(kernel=folder / "vmlinux", initrd=folder / "initrd", modules=modules)


def _build(draft: Path, work: Path, report: Report) -> None:
    if platform.machine() != "x86_64":
        raise Unsupported(
            f"cannot make a guest kernel for {platform.machine()}: name one in the settings "
            "firecracker.kernel and firecracker.initrd"
        )
    packages, kernel, initrd = work / "packages", draft / "vmlinux", draft / "initrd"
    debian.extract(debian.STABLE, PACKAGES, packages, report)
    kernel.write_bytes(unpack_kernel(next(packages.glob("boot/vmlinuz-*"))))
    initrd.write_bytes(initramfs(packages))
    # Each microVM reads them under a uid of its own.
    for path in (kernel, initrd):
        path.chmod(0o644)
    (modules,) = packages.glob("usr/lib/modules/*")
    report("indexing its modules")
    depmod: list[str | Path] = [packages / "usr/bin/busybox", "depmod", "-b", packages / "usr", modules.name]
    run(depmod, "index the guest kernel's modules")
    modules.parent.rename(draft / "modules")


def unpack_kernel(path: Path) -> bytes:
    """The ELF file inside a bzImage, which is what Firecracker can boot."""
    image = path.read_bytes()
    try:
        offset, length = struct.unpack_from("<II", image, PAYLOAD_AT)
        start = (image[SETUP_SECTORS_AT] + 1) * SECTOR + offset
        stream = zstandard.ZstdDecompressor().decompressobj()
        kernel = stream.decompress(image[start : start + length])
        if stream.eof and kernel.startswith(b"\x7fELF"):
            return kernel
    except (struct.error, zstandard.ZstdError):
        pass
    raise Corrupt(f"cannot unpack {path.name}: it is not a whole kernel compressed with zstd")


def initramfs(packages: Path) -> bytes:
    entries = dict.fromkeys(("bin", "dev", "image", "modules"), (stat.S_IFDIR | 0o755, b""))
    entries["init"] = (stat.S_IFREG | 0o755, INIT.encode())
    entries["busybox"] = (stat.S_IFREG | 0o755, (packages / "usr/bin/busybox").read_bytes())
    entries |= {f"bin/{applet}": (stat.S_IFLNK | 0o777, b"/busybox") for applet in APPLETS}
    for position, (name, code) in enumerate(modules_in_order(packages, MODULES).items()):
        entries[f"modules/{position:02}-{name}.ko"] = (stat.S_IFREG | 0o644, code)
    return cpio(entries)


def modules_in_order(packages: Path, wanted: Iterable[str]) -> dict[str, bytes]:
    """The code of each module, after that of the modules which it needs."""
    files = {
        path.name.split(".")[0].replace("-", "_"): path
        for path in packages.glob("usr/lib/modules/*/kernel/**/*.ko.xz")
    }
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered:
            return
        if name not in files:
            raise Corrupt(f"cannot make the guest's initramfs: Debian's kernel has no module {name}")
        code = lzma.decompress(files[name].read_bytes())
        needs = re.search(rb"\0depends=([\w,-]+)\0", code)
        for other in needs[1].decode().split(",") if needs else ():
            add(other.replace("-", "_"))
        ordered[name] = code

    for name in wanted:
        add(name)
    return ordered


def cpio(entries: Mapping[str, tuple[int, bytes]]) -> bytes:
    """A "newc" archive of paths, each with its mode and content, all owned by root."""
    archive = bytearray()
    for inode, (path, (mode, content)) in enumerate([*entries.items(), ("TRAILER!!!", (0, b""))], 1):
        name = path.encode() + b"\0"
        # inode, mode, uid, gid, links, time, size, four device numbers, the name's size, checksum
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name), 0)
        for part in (b"070701" + b"".join(b"%08x" % field for field in fields) + name, content):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)
