"""Installs PostgreSQL's programs, without the server that the package would leave running. Harmless twice."""

from pathlib import Path

from aenv_cli.setup.host import install_packages

_SETTING = Path("/etc/postgresql-common/createcluster.d/aenv-tests.conf")


def programs():
    """The folder of the newest release that is installed, or None."""
    found = [path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/postgres")]
    return max(found, key=lambda folder: float(folder.parent.name), default=None)


if __name__ == "__main__" and not programs():
    _SETTING.parent.mkdir(parents=True, exist_ok=True)
    _SETTING.write_text("create_main_cluster = false\n")
    try:
        install_packages(["postgresql"], print)
    finally:
        _SETTING.unlink()
