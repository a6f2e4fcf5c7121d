"""CRIU, which captures containers.

A release can pass `criu check` on a newer kernel and then fail every dump, so only a real dump counts.
"""

import os
import re
import shutil
from pathlib import Path

from aenv_cli.setup import debian, libraries
from aenv_cli.setup.cache import Piece
from aenv_cli.setup.programs import ProgramFailed, Report, find, run
from aenv_core.assets import Criu
from aenv_core.errors import Unsupported

OLDEST = (4, 2, 1)
SUITE = "unstable"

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


def of_host() -> Criu | None:
    """The host's own, if it is new enough."""
    program = find("criu")
    try:
        return identify([program]) if program else None
    except (ProgramFailed, Unsupported):
        return None


def piece(cache: Path) -> Piece:
    return Piece.of(cache, "criu", f"CRIU, from Debian {SUITE}", [SUITE, OLDEST], _build)


def of_piece(folder: Path) -> Criu:
    """An option names the libraries, not a variable, so the programs that CRIU runs keep the host's."""
    lib = folder / "lib"
    loader = [str(lib / libraries.LOADER), "--inhibit-cache", "--library-path", str(lib)]
    return identify([*loader, str(folder / "criu")])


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
    debian.extract(SUITE, ["criu"], tree, report)
    binary = Path(shutil.copy(tree / "usr/sbin/criu", draft))
    libraries.gather(tree, [binary], draft / "lib")
    of_piece(draft)
