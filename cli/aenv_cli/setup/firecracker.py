"""Firecracker and its jailer, from the release of its makers that the tests run."""

import hashlib
import os
import shutil
import ssl
import tarfile
from pathlib import Path

import httpx

from aenv_cli.setup.cache import Piece
from aenv_cli.setup.programs import Report, run
from aenv_core.assets import Firecracker
from aenv_core.errors import Corrupt, Unavailable, Unsupported

RELEASES = "https://github.com/firecracker-microvm/firecracker/releases"
TAG = "v1.12.1"
# Of each architecture's archive, as several unrelated projects pin it. One of them also records the hash of
# the x86-64 program inside, which is that of the program in the tests.
SHA256 = {
    "x86_64": "0a75e67ef6e4c540a2cf248b06822b0be9820cbba9fe19f9e0321200fe76ff6b",
    "aarch64": "785bc9d30756bff0c03fb275baac957363f9ba98f78a2272405dcb6929ebb953",
}
# A release is under 20 MiB.
MAX_BYTES = 256 << 20
_CURE = "or name binaries of your own in the settings firecracker.binary and firecracker.jailer"


def piece(cache: Path, releases: str = RELEASES) -> Piece:
    """Each release gets a folder of its own. Nodes use the earlier ones for the memory that those saved."""
    machine = os.uname().machine
    release = f"{TAG}-{machine}"
    url = f"{releases}/download/{TAG}/firecracker-{release}.tgz"

    def build(draft: Path, work: Path, report: Report) -> None:
        if machine not in SHA256:
            raise Unsupported(f"cannot download Firecracker for {machine}: use an x86-64 host, {_CURE}")
        try:
            # The system's certificates, which include a company's proxy where httpx's own do not.
            with httpx.Client(
                follow_redirects=True, timeout=30, verify=ssl.create_default_context()
            ) as client:
                _download(client, url, work / "archive", report)
        except httpx.HTTPError as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise Unavailable(
                f"cannot download Firecracker from {releases}: {cause}; try again, {_CURE}"
            ) from None
        _verify(work / "archive", SHA256[machine], url)
        for name in ("firecracker", "jailer"):
            _unpack(work / "archive", f"release-{release}/{name}-{release}", draft / name)
            run([draft / name, "--version"], f"run {name} {TAG}", seconds=60)

    return Piece.of(cache, "firecracker", f"Firecracker {TAG}", [release, SHA256.get(machine)], build)


def of_piece(folder: Path) -> Firecracker:
    return Firecracker(binary=folder / "firecracker", jailer=folder / "jailer")


def _download(client: httpx.Client, url: str, target: Path, report: Report) -> None:
    with client.stream("GET", url) as response, target.open("wb") as file:
        for chunk in response.raise_for_status().iter_bytes():
            file.write(chunk)
            if file.tell() > MAX_BYTES:
                raise Corrupt(f"{url} is larger than {MAX_BYTES >> 20} MiB")
            report(f"{url.rpartition('/')[2]}: {file.tell() / 2**20:.1f} MiB")


def _verify(archive: Path, pinned: str, url: str) -> None:
    with archive.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != pinned:
        raise Corrupt(f"{url} has the SHA-256 {found}, but that of the release is {pinned}")


def _unpack(archive: Path, name: str, target: Path) -> None:
    try:
        with tarfile.open(archive, "r:gz") as tar:
            for member in tar:
                if member.name.removeprefix("./") == name and member.isfile() and member.size <= MAX_BYTES:
                    source = tar.extractfile(member)
                    assert source
                    with target.open("wb") as file:
                        shutil.copyfileobj(source, file)
                    target.chmod(0o755)
                    return
    except (tarfile.TarError, EOFError) as error:
        raise Corrupt(f"cannot unpack Firecracker's release: {error}") from None
    raise Corrupt(f"Firecracker's release holds no file {name}")
