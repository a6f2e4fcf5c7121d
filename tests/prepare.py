"""Fetches what the tests need, since they run with no route out. Harmless twice."""

import runpy

from aenv_cli.setup.host import install_packages, missing

PACKAGES = {
    "chromium": "chromium",
    "e2fsprogs": "e2fsck",
    "fio": "fio",
    "iptables": "iptables",
    "procps": "ps",
}

if __name__ == "__main__":
    if lacking := missing(PACKAGES):
        install_packages(lacking, print)
    for module in (
        "tests.beside_docker.prepare",
        "tests.builds.prepare",
        "tests.cli.prepare",
        "tests.e2b.prepare",
        "tests.framework.toolbox",
        "tests.scheduler.prepare",
        "tests.images.prepare",
        "tests.store.prepare",
        "tests.upgrade.prepare",
    ):
        runpy.run_module(module, run_name="__main__")
