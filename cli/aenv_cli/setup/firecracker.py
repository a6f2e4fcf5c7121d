"""Firecracker and its jailer, from its makers' current release."""

import hashlib
import os
import re
import shutil
import ssl
import tarfile
from pathlib import Path

import httpx

from aenv_cli.setup.cache import Piece
from aenv_cli.setup.programs import Report, run
from aenv_core.assets import Firecracker
from aenv_core.errors import Corrupt, Unavailable

RELEASES = "https://github.com/firecracker-microvm/firecracker/releases"
# A release is under 20 MiB.
MAX_BYTES = 256 << 20
_CURE = "or name binaries of your own in the settings firecracker.binary and firecracker.jailer"


def piece(cache: Path, releases: str = RELEASES) -> Piece:
    """A newer release never replaces this one unasked, because snapshots restore only on their own format."""

    def build(draft: Path, work: Path, report: Report) -> None:
        try:
            # The system's certificates, which include a company's proxy where httpx's own do not.
            with httpx.Client(
                follow_redirects=True, timeout=30, verify=ssl.create_default_context()
            ) as client:
                release = f"{(tag := _current_tag(client, releases))}-{os.uname().machine}"
                url = f"{releases}/download/{tag}/firecracker-{release}.tgz"
                _download(client, f"{url}.sha256.txt", work / "checksum", report)
                _download(client, url, work / "archive", report)
        except httpx.HTTPError as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise Unavailable(
                f"cannot download Firecracker from {releases}: {cause}; try again, {_CURE}"
            ) from None
        _verify(work / "archive", work / "checksum", url)
        for name in ("firecracker", "jailer"):
            _unpack(work / "archive", f"release-{release}/{name}-{release}", draft / name)
            run([draft / name, "--version"], f"run {name} {tag}", seconds=60)

    return Piece.of(cache, "firecracker", "Firecracker's current release", os.uname().machine, build)


def of_piece(folder: Path) -> Firecracker:
    return Firecracker(binary=folder / "firecracker", jailer=folder / "jailer")


def _current_tag(client: httpx.Client, releases: str) -> str:
    """By the redirect of `latest`: unlike GitHub's API, it has no rate limit that a fleet would reach."""
    page = client.head(f"{releases}/latest").raise_for_status().url
    if not (match := re.search(r"/tag/(v\d+\.\d+\.\d+)$", page.path)):
        raise Unavailable(f"cannot tell Firecracker's current release from {page}; try again, {_CURE}")
    return match[1]


def _download(client: httpx.Client, url: str, target: Path, report: Report) -> None:
    with client.stream("GET", url) as response, target.open("wb") as file:
        for chunk in response.raise_for_status().iter_bytes():
            file.write(chunk)
            if file.tell() > MAX_BYTES:
                raise Corrupt(f"{url} is larger than {MAX_BYTES >> 20} MiB")
            report(f"{url.rpartition('/')[2]}: {file.tell() / 2**20:.1f} MiB")


def _verify(archive: Path, checksum: Path, url: str) -> None:
    published = re.search(rb"\b[0-9a-f]{64}\b", checksum.read_bytes().lower())
    if not published:
        raise Corrupt(f"{url}.sha256.txt holds no SHA-256 checksum")
    with archive.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != published[0].decode():
        raise Corrupt(f"{url} has the SHA-256 {found}, but {published[0].decode()} is published beside it")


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
