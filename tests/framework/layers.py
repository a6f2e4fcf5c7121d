"""OCI layers, made offline."""

import functools
import io
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.images.prepare import program

MTIME = 1_700_000_000


def entry(name, kind, data=b"", xattrs=None, **fields):
    """`fields` are those of a TarInfo."""
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = kind, len(data), MTIME
    for key, value in fields.items():
        setattr(info, key, value)
    for key, value in (xattrs or {}).items():
        info.pax_headers[f"SCHILY.xattr.{key}"] = value.decode("utf-8", "surrogateescape")
    return info, data


def file(name, data=b"", **fields):
    return entry(name, tarfile.REGTYPE, data.encode() if isinstance(data, str) else data, **fields)


def folder(name, mode=0o755, **fields):
    return entry(name, tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target, **fields):
    return entry(name, tarfile.SYMTYPE, linkname=target, **fields)


def hardlink(name, target):
    return entry(name, tarfile.LNKTYPE, linkname=target)


def layer(*entries):
    """An uncompressed tar."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for info, data in entries:
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def _skeleton():
    names = ("etc", "usr", "usr/bin", "usr/lib", "usr/lib64", "root")
    return [
        *map(folder, names),
        folder("tmp", 0o1777),
        *(symlink(name, f"usr/{name}") for name in ("bin", "lib", "lib64")),
        file("etc/passwd", "root:x:0:0:root:/root:/bin/sh\n"),
        file("etc/group", "root:x:0:\n"),
    ]


@functools.cache
def busybox():
    """A whole system with no bash, no C library and no Python."""
    applets = subprocess.check_output([program("busybox"), "--list"], text=True).split()
    links = [symlink(f"usr/bin/{name}", "busybox") for name in applets if name != "busybox"]
    return layer(*_skeleton(), file("usr/bin/busybox", program("busybox").read_bytes(), mode=0o755), *links)


@functools.cache
def debian():
    """This machine's bash and everyday commands, with its glibc."""
    names = "bash cat chmod chown cp date df env find grep head id ln ls mkdir mv rm sed sleep stat tar touch"
    programs = {f"usr/bin/{name}": shutil.which(name) for name in [*names.split(), "true", "false", "whoami"]}
    linked = subprocess.check_output(["ldd", *programs.values()], text=True)
    files = programs | {path[1:]: path for path in re.findall(r"(/\S+) \(0x", linked)}
    copies = [file(name, Path(path).read_bytes(), mode=0o755) for name, path in sorted(files.items())]
    return layer(*_skeleton(), *copies, symlink("usr/bin/sh", "bash"))
