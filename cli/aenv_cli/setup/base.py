"""The disk of the template `base`: Debian with Python, git and a user, as one overlaybd layer."""

import uuid
from pathlib import Path

from aenv_cli.setup import debian, ext4
from aenv_cli.setup.cache import Piece, keep_by_digest
from aenv_cli.setup.programs import Report, contained, run
from aenv_core import guest
from aenv_core.assets import BaseImage
from aenv_core.ext4 import ROOT_DISK_OPTIONS

DISK_SIZE = 8 << 30

PACKAGES = [
    "ca-certificates",
    "curl",
    "git",
    "iproute2",
    # Resolves the sandbox's own name, whatever it is, without asking a name server.
    "libnss-myhostname",
    "netbase",
    "procps",
    "python-is-python3",
    "python3",
    "python3-venv",
    "sudo",
]

# Left out of the image only: packages that users install later are whole.
_UNREAD = [
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*",
    "path-exclude=/usr/share/man/*",
    "path-include=/usr/share/man/man[1-8]",
]

_FILES = {
    "etc/hostname": "sandbox\n",
    "etc/hosts": "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n",
    "etc/resolv.conf": f"nameserver {guest.ROUTER_ADDRESS}\n",
    "etc/pip.conf": "[global]\nroot-user-action = ignore\ndisable-pip-version-check = true\n",
    "etc/sudoers.d/user": "Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n",
    "etc/dpkg/dpkg.cfg.d/sandbox": (
        "# A sandbox does not outlive its host, so flushing each file gains nothing.\n"
        "force-unsafe-io\n"
        "# pip may install outside a virtualenv.\n"
        "path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED\n"
    ),
    "etc/profile": """\
# Every command of the SDK starts a login shell, so this runs no program and keeps the PATH it was given.
export PATH

if [ "${PS1-}" ] && [ "${BASH-}" ] && [ "$BASH" != /bin/sh ]; then
  . /etc/bash.bashrc
fi

for script in /etc/profile.d/*.sh; do
  if [ -r "$script" ]; then . "$script"; fi
done
unset script
""",
    "root/.profile": 'if [ "${BASH-}" ] && [ -f ~/.bashrc ]; then . ~/.bashrc; fi\n',
}

# pip comes from its wheel: it cannot upgrade the package python3-pip, or what that depends on.
# A login shell puts ~/.local/bin, where pip installs programs, on the PATH only if it is already there.
_CUSTOMISE = """
rm /usr/lib/python3*/EXTERNALLY-MANAGED /etc/dpkg/dpkg.cfg.d/99mmdebstrap
wheel=$(echo /usr/share/python-wheels/pip-*.whl)
python3 "$wheel/pip" install --quiet --no-index --no-cache-dir "$wheel"
useradd --uid 1000 --create-home --shell /bin/bash --groups sudo user
chmod 755 /home/user
runuser -u user -- mkdir -p /home/user/.local/bin
chmod 440 /etc/sudoers.d/user
rm -rf /var/log/apt/* /var/log/*.log /var/cache/debconf/*-old /var/lib/dpkg/*-old
"""
# What `pack_sparse` writes. A base that was packed otherwise is made again.
_LAYER = "LSMT with a CRC32C for each page"


def piece(cache: Path) -> Piece:
    recipe = [debian.STABLE, DISK_SIZE, ROOT_DISK_OPTIONS, PACKAGES, _UNREAD, _FILES, _CUSTOMISE, _LAYER]
    return Piece.of(cache, "base", f"The base image, from Debian {debian.STABLE}", recipe, _build)


def of_piece(folder: Path) -> BaseImage:
    layer = next(folder.glob("*.lsmt"))
    digest, layer_id, _ = layer.name.split(".")
    return BaseImage(path=layer, layer_id=layer_id, digest=f"sha256:{digest}", disk_size=DISK_SIZE)


def _build(draft: Path, work: Path, report: Report) -> None:
    # numpy takes longer to import than a set-up with nothing to do takes to run.
    from overlaybd import pack_sparse

    tree, image, layer = work / "tree", work / "image", work / "layer"
    _make_tree(tree, report)
    report("making the file system")
    ext4.make_root_disk(tree, image, DISK_SIZE)
    report("sealing the layer")
    layer_id = str(uuid.uuid4())
    pack_sparse(image, layer, layer_id)
    keep_by_digest(layer, draft, f".{layer_id}.lsmt")


def _make_tree(tree: Path, report: Report) -> None:
    options = ["--variant=minbase", f"--include={','.join(PACKAGES)}"]
    options += [f"--dpkgopt={option}" for option in ("force-unsafe-io", *_UNREAD)]
    debian.bootstrap(debian.STABLE, options, tree, report)
    for name, text in _FILES.items():
        (tree / name).write_text(text)
    run(contained(["chroot", tree, "sh", "-ec", _CUSTOMISE]), "prepare the base image", report=report)
