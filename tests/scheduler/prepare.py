"""Installs PostgreSQL's programs and PgBouncer, without the servers that their packages would leave running.

Harmless twice.
"""

import shutil
import tempfile
from pathlib import Path

from aenv_cli.setup import debian
from aenv_cli.setup.host import install_packages
from aenv_core.config import load_settings

PGBOUNCER = load_settings().cache / "tests" / f"pgbouncer-{debian.STABLE}"
_SETTING = Path("/etc/postgresql-common/createcluster.d/aenv-tests.conf")


def programs():
    """The folder of the newest release that is installed, or None."""
    found = [path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/postgres")]
    return max(found, key=lambda folder: float(folder.parent.name), default=None)


def install_pgbouncer():
    print(f"Installing {PGBOUNCER}", flush=True)
    PGBOUNCER.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=PGBOUNCER.parent) as scratch:
        tree, draft = Path(scratch, "tree"), Path(scratch, "draft")
        Path(scratch).chmod(0o755)
        debian.extract(debian.STABLE, ["pgbouncer"], tree)
        debian.copy_libraries(tree, [tree / "usr/sbin/pgbouncer"], draft)
        shutil.copy(tree / "usr/sbin/pgbouncer", draft)
        draft.rename(PGBOUNCER)


if __name__ == "__main__" and not PGBOUNCER.exists():
    install_pgbouncer()

if __name__ == "__main__" and not programs():
    _SETTING.parent.mkdir(parents=True, exist_ok=True)
    _SETTING.write_text("create_main_cluster = false\n")
    try:
        install_packages(["postgresql"], print)
    finally:
        _SETTING.unlink()
