"""CRIU, which captures containers. It is built here, because programs notice a capture by the stock one.

A release can pass `criu check` on a newer kernel and then fail every dump, so only a real dump counts.
"""

import os
import re
import shlex
import shutil
from pathlib import Path

from aenv_cli.setup import debian
from aenv_cli.setup.cache import Piece
from aenv_cli.setup.programs import Report, contained, run
from aenv_core.assets import Criu
from aenv_core.errors import Unsupported

OLDEST = (4, 2, 1)
SUITE = "unstable"
ADDITIONS = Path(__file__).with_name("criu_additions")

_PACKAGES = [
    *("gcc", "libc6-dev", "make", "patch", "pkgconf", "xz-utils", "protobuf-c-compiler", "protobuf-compiler"),
    *(f"{name}-dev" for name in ("libcap", "libnet1", "libnl-3", "libprotobuf", "libprotobuf-c", "uuid")),
]
# These two run in a new Debian, which is thrown away.
_DOWNLOAD = (
    f"read -r _ mirror _ </etc/apt/sources.list; echo deb-src $mirror {SUITE} main >/etc/apt/sources.list; "
    "apt-get update; apt-get source --download-only --tar-only criu"
)
_BUILD = """
cd /build
tar --extract --strip-components=1 --file /criu_*.orig.tar.xz
patch --strip=0 --fuzz=0 <criu/aenv/hooks.patch
ln --symbolic --force /usr/include/google/protobuf/descriptor.proto images/google/protobuf/
make --jobs="$(nproc)" WERROR=0 criu
cd criu/aenv
gcc -O2 -D_GNU_SOURCE -o ../hold hold.c clocks.c images.c tracee.c transfers.c waits.c
strip ../criu ../hold
"""

# Runs as process 1 of new namespaces. The subject keeps a word in memory alone, and says it once restored.
_TRIAL = """
cd "$1"; shift
mount -t tmpfs tmpfs /run
ip link set lo up
mkfifo question answer
remember='word=$((6 * 7)); exec 3<>question; echo >ready; read _ <&3; echo $word >answer'
setsid sh -c "$remember" >/dev/null 2>&1 &
subject=$!
until [ -s ready ]; do sleep 0.01; done
options="--no-default-config --images-dir . --manage-cgroups=ignore --network-lock skip"
"$@" dump $options --tree $subject
wait $subject 2>/dev/null || true
"$@" restore $options --restore-detached
echo >question
read word <answer
[ "$word" = 42 ]
"""


def piece(cache: Path) -> Piece:
    additions = {file.name: file.read_text() for file in sorted(ADDITIONS.iterdir())}
    recipe = [SUITE, OLDEST, _PACKAGES, _DOWNLOAD, _BUILD, additions]
    return Piece.of(cache, "criu", f"CRIU, built from the source in Debian {SUITE}", recipe, _build)


def of_piece(folder: Path) -> Criu:
    """An option names the libraries, not a variable, so the programs that CRIU runs keep the host's."""
    lib = folder / "lib"
    loader = [str(lib / debian.LOADER), "--inhibit-cache", "--library-path", str(lib)]
    found = identify([*loader, str(folder / "criu")])
    found.hold = [*loader, str(folder / "hold")]
    return found


def identify(command: list[str]) -> Criu:
    output = run([*command, "--version"], "run CRIU", seconds=60)
    match = re.search(r"^Version: (\d+(?:\.\d+)*)", output, re.MULTILINE)
    if not match or tuple(map(int, match[1].split("."))) < OLDEST:
        raise Unsupported(
            f"{command[-1]} is not CRIU {'.'.join(map(str, OLDEST))} or newer: it says {output!r}"
        )
    return Criu(command=command, version=match[1])


def trial(cache: Path, criu: Criu) -> Piece:
    """An empty piece that exists once this CRIU has dumped and restored a process on this kernel."""

    def build(_: Path, work: Path, report: Report) -> None:
        namespaces = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*namespaces, "sh", "-ec", _TRIAL, "trial", str(work), *criu.command]
        run(command, f"dump and restore a process with CRIU {criu.version}", seconds=120)

    recipe = [criu.command, criu.version, os.uname().release]
    return Piece.of(cache, "criu-trial", f"A trial dump and restore with CRIU {criu.version}", recipe, build)


def _build(draft: Path, work: Path, report: Report) -> None:
    tree = work / "tree"
    options = ["--variant=apt", f"--include={','.join(_PACKAGES)}", "--dpkgopt=force-unsafe-io"]
    options.append(f'--customize-hook=chroot "$1" sh -ec {shlex.quote(_DOWNLOAD)}')
    debian.bootstrap(debian.STABLE, options, tree, report)
    shutil.copytree(ADDITIONS, tree / "build/criu/aenv")
    run(contained(["chroot", tree, "sh", "-ec", _BUILD]), "build CRIU with aenv's additions", report=report)
    binaries = [Path(shutil.copy(tree / "build/criu" / name, draft)) for name in ("criu", "hold")]
    debian.copy_libraries(tree, binaries, draft / "lib")
    of_piece(draft)
