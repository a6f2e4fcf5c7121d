"""Fetches what the deployment tests need, since they run with no route out. Harmless twice.

Their base image is a bare Debian with packages and wheels downloaded into it and not installed, so the
Dockerfile and the install script do all of their own work.
"""

import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from aenv_cli.setup import debian
from aenv_cli.setup.host import install_packages, missing
from aenv_core.config import load_settings
from tests.framework import conda

CHECKOUT = Path(__file__).parents[2]
LIBRARIES = "services/gateway/aenv_gateway/dashboard/static/vendor"
HOST_PACKAGES = {"docker.io": "dockerd", "git": "git", "mmdebstrap": "mmdebstrap", "shellcheck": "shellcheck"}
CONDA_PACKAGES = ["docker-compose", "etcd", "kubernetes-client", "kubernetes-server"]
# Its systemd still runs under cgroup v1, which some hosts have.
SUITE, PYTHON = "bookworm", "3.11"
DOWNLOADED = "ca-certificates e2fsprogs iproute2 iptables mmdebstrap nftables python3-venv tini"
# What a host of a Kubernetes cluster has beside its kubelet.
KUBERNETES_PACKAGES = "containerd,containernetworking-plugins,iproute2,iptables,mount"


def _folder(name, *recipe):
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    return load_settings().cache / "tests" / f"{name}-{key}"


PROGRAMS = _folder("deploy-programs", CONDA_PACKAGES)
ROOT = _folder("deploy-root", SUITE, DOWNLOADED)
WHEELS = _folder("wheels", PYTHON)
KUBERNETES_ROOT = _folder("kubernetes-root", debian.STABLE, KUBERNETES_PACKAGES)
COREDNS = _folder("coredns")


def _get_programs(folder, packages=CONDA_PACKAGES):
    with tempfile.TemporaryDirectory() as scratch:
        conda.install(" ".join(packages), folder, Path(scratch))


def _get_kubernetes_root(folder):
    options = ["--variant=essential", f"--include={KUBERNETES_PACKAGES}", "--dpkgopt=force-unsafe-io"]
    debian.bootstrap(debian.STABLE, options, folder, lambda _: None)


def _get_root(folder):
    download = f"apt-get install --yes --download-only --no-install-recommends {DOWNLOADED}"
    options = [
        "--variant=apt",
        "--include=systemd",
        "--skip=cleanup/apt",
        f'--customize-hook=chroot "$1" {download}',
    ]
    debian.bootstrap(SUITE, options, folder, lambda _: None)
    (folder / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    (folder / "etc/apt/apt.conf.d/offline").write_text('Acquire::Retries "0";\n')
    (folder / "etc/dpkg/dpkg.cfg.d/quick").write_text("force-unsafe-io\n")


def _get_wheels(folder):
    """Those that the folder lacks."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", folder]
    if not any(folder.glob("hatchling-*")):
        subprocess.run([*pip, "hatchling"], check=True)
    for python in {PYTHON, "{}.{}".format(*sys.version_info)}:
        tags = f"abi3|none|cp3{python[2:]}"
        fitting = [wheel.name.lower() for wheel in folder.iterdir() if re.search(tags, wheel.name)]
        present = {"==".join(name.split("-")[:2]).replace("_", "-") for name in fitting}
        if pins := set((CHECKOUT / "requirements.txt").read_text().split()) - present:
            subprocess.run([*pip, f"--python-version={python}", "--no-deps", *pins], check=True)


if __name__ == "__main__":
    if lacking := missing(HOST_PACKAGES):
        install_packages(lacking, print)
    wanted = {ROOT: _get_root, PROGRAMS: _get_programs}
    if "--kubernetes" in sys.argv:
        wanted[KUBERNETES_ROOT] = _get_kubernetes_root
        wanted[COREDNS] = lambda folder: _get_programs(folder, ["coredns"])
    for folder, fetch in wanted.items():
        if not (done := folder.with_suffix(".done")).exists():
            print(f"Fetching {folder}", flush=True)
            shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
            fetch(folder)
            done.touch()
    _get_wheels(WHEELS)
