"""The Python on the guest-tools drive, which touches no file of the image it runs in.

glibc has no switch for /etc/ld.so.preload, and its other switches are environment variables, which
process 1 is not given. So the few paths that it reads by itself are rewritten in our copies.
"""

import re
import shutil
from pathlib import Path

from aenv_cli.setup import debian
from aenv_cli.setup.cache import Piece
from aenv_cli.setup.programs import Report, run
from aenv_core.errors import AenvError
from aenv_core.guest import TOOLS_MOUNT

PACKAGES = ["busybox-static", "python3", "python3-httptools", "python3-zstandard"]
# Not "python", which commands are apt to kill by name.
PROGRAM = f"{TOOLS_MOUNT}/bin/envd"
# The piece is a root to chroot into, with the drive's files here.
DRIVE = TOOLS_MOUNT.lstrip("/")

_LIBRARY_CACHE = f"{TOOLS_MOUNT}/cache"
_REWRITES = {
    f"lib/{debian.LOADER}": {
        "/etc/ld.so.preload": f"{TOOLS_MOUNT}/preload",
        "/etc/ld.so.cache": _LIBRARY_CACHE,
    },
    "lib/libc.so.6": {
        # Finding no locale, Python takes UTF-8 and does not put LC_CTYPE in its environment.
        "/usr/lib/locale": f"{TOOLS_MOUNT}/none",
        "/usr/share/locale": f"{TOOLS_MOUNT}/absent",
        "/etc/localtime": f"{TOOLS_MOUNT}/utc",
    },
}
# Without OpenSSL, hashlib uses Python's own code, and asyncio loads less for each capture to copy.
_EXTENSIONS = ["_asyncio", "_contextvars", "_ctypes", "_queue", "mmap", "resource", "termios"]
# For the archives that a build unpacks. envd loads neither.
_EXTENSIONS += ["_bz2", "_lzma"]
_LEFT_OUT = [
    *("__pycache__", "__phello__", "_pyrepl", "config-*", "curses", "dbm", "ensurepip", "lib-dynload"),
    *("multiprocessing", "pydoc*", "sitecustomize.py", "sqlite3", "test", "tkinter", "turtle*", "unittest"),
    *("venv", "wsgiref", "xml", "xmlrpc", "zoneinfo", "doctest.py", "pdb.py", "EXTERNALLY-MANAGED"),
]


def piece(cache: Path) -> Piece:
    recipe = [debian.STABLE, PACKAGES, PROGRAM, _REWRITES, _EXTENSIONS, _LEFT_OUT]
    return Piece.of(cache, "interpreter", "The guest tools' interpreter", recipe, _build)


def modules_of(root: Path) -> Path:
    return next((root / DRIVE).glob("lib/python3.*"))


def compile_modules(root: Path, folder: Path, *options: str) -> None:
    inside = Path("/", folder.relative_to(root))
    command = ["-ISB", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", *options, str(inside)]
    run(["chroot", root, PROGRAM, *command], f"compile {folder.name} for the guest")


def _build(root: Path, work: Path, report: Report) -> None:
    tree = work / "tree"
    debian.extract(debian.STABLE, PACKAGES, tree, report)
    drive = root / DRIVE
    python = (tree / "usr/bin/python3").resolve()

    source, modules = tree / "usr/lib" / python.name, drive / "lib" / python.name
    shutil.copytree(source, modules, ignore=shutil.ignore_patterns(*_LEFT_OUT))
    for package in ("httptools", "zstandard"):
        shutil.copytree(tree / "usr/lib/python3/dist-packages" / package, modules / package)
    (modules / "lib-dynload").mkdir()
    for extension in (source / "lib-dynload").iterdir():
        if extension.name.partition(".")[0] in _EXTENSIONS:
            shutil.copy(extension, modules / "lib-dynload")

    # glibc loads libgcc_s when a thread exits.
    unwinder = debian.library_folder(tree) / "libgcc_s.so.1"
    debian.copy_libraries(tree, [python, *modules.rglob("*.so")], drive / "lib")
    shutil.copy(unwinder, drive / "lib")
    index = ["ldconfig", "-X", "-r", str(root), "-C", _LIBRARY_CACHE, "-f", "/none", f"{TOOLS_MOUNT}/lib"]
    run(index, "index the guest tools' libraries")

    program = root / PROGRAM.lstrip("/")
    program.parent.mkdir()
    # The shell for images that have none.
    shutil.copy(tree / "usr/bin/busybox", program.with_name("sh"))
    shutil.copy(python, program)
    loader = re.search(rb"/lib(64)?/ld-linux[\w.-]+", program.read_bytes())
    assert loader, "Debian's Python is linked dynamically"
    _rewrite(program, {loader[0].decode(): f"{TOOLS_MOUNT}/lib/{debian.LOADER}".ljust(len(loader[0]), "\0")})
    for name, paths in _REWRITES.items():
        _rewrite(drive / name, paths)

    report("compiling the standard library")
    compile_modules(root, modules, "-b", "-o", "2")
    for module in list(modules.rglob("*.py")):
        module.unlink()


def _rewrite(binary: Path, paths: dict[str, str]) -> None:
    data = binary.read_bytes()
    for old, new in paths.items():
        assert len(old) == len(new), "nothing in the file may move"
        if old.encode() not in data:
            raise AenvError(f"cannot prepare the guest tools: Debian's {binary.name} no longer names {old}")
        data = data.replace(old.encode(), new.encode())
    binary.write_bytes(data)
