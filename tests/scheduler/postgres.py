"""A real PostgreSQL server and a real PgBouncer, reached through Unix sockets in a temporary folder."""

import contextlib
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from aenv_core.ids import new_id
from tests.framework.waiting import until
from tests.scheduler.prepare import PGBOUNCER, programs

# As releases before 1.24 do by default, it keeps no track of prepared statements. In transaction pooling,
# each transaction gets another of a few sessions.
_PGBOUNCER = """
[databases]
aenv = host={folder} dbname=postgres user={role}
[pgbouncer]
unix_socket_dir = {folder}
auth_type = any
pool_mode = {mode}
default_pool_size = {sessions}
max_prepared_statements = 0
server_round_robin = 1
server_login_retry = 0.2
"""


class Postgres:
    def __init__(self):
        self._programs = programs()
        assert self._programs, "PostgreSQL is not installed: `make test` installs the package postgresql"
        self._folder = Path(tempfile.mkdtemp(prefix="aenv-test-postgres-"))
        user = pwd.getpwnam("nobody")  # it refuses to run as root
        shutil.chown(self._folder, user.pw_uid, user.pw_gid)
        self._as = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": [], "cwd": self._folder}
        initdb = [
            self._programs / "initdb",
            "--no-sync",
            "--auth=trust",
            "--no-locale",
            "-EUTF8",
            "-Uaenv",
            "data",
        ]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **self._as)
        self.start()

    def start(self):
        options = [
            "-Ddata",
            f"-k{self._folder}",
            "-clisten_addresses=",
            "-cfsync=off",
            "-cshared_buffers=32MB",
        ]
        self._server = subprocess.Popen(
            [self._programs / "postgres", *options], stderr=subprocess.DEVNULL, **self._as
        )
        until(self._answers, "PostgreSQL answers")

    def stop(self):
        self._server.send_signal(signal.SIGINT)
        self._server.wait()

    def destroy(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        """The URL of an empty one. It is a schema, which is made in a fraction of a database's time."""
        with self._connect() as connection:
            connection.execute(f"CREATE SCHEMA {(name := f's{new_id()}')}")
        return f"postgresql://aenv@/postgres?host={self._folder}&options=-csearch_path%3D{name}"

    @contextlib.contextmanager
    def pooled_database(self, mode):
        """The URL of an empty one behind a PgBouncer. It is a role's own schema, so it takes no options."""
        with self._connect() as connection:
            connection.execute(f"CREATE ROLE {(role := f's{new_id()}')} LOGIN")
            connection.execute(f"CREATE SCHEMA AUTHORIZATION {role}")
        sessions = 24 if mode == "session" else 3
        settings = _PGBOUNCER.format(folder=self._folder, role=role, mode=mode, sessions=sessions)
        (self._folder / "pgbouncer.ini").write_text(settings)
        # `nobody` may not be able to reach the cache.
        shutil.copytree(PGBOUNCER, self._folder / "bin", dirs_exist_ok=True)
        command = ["bin/ld.so", "--library-path", "bin", "bin/pgbouncer", "pgbouncer.ini"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as) as pooler:
            try:
                until(lambda: self._answers(port=6432, dbname="aenv"), "PgBouncer answers")
                yield f"postgresql://aenv@/aenv?host={self._folder}&port=6432"
            finally:
                pooler.send_signal(signal.SIGQUIT)

    def _connect(self, **where):
        where = {"host": str(self._folder), "user": "aenv", "dbname": "postgres", **where}
        return psycopg.connect(**where, autocommit=True)

    def _answers(self, **where):
        try:
            self._connect(**where).close()
        except psycopg.OperationalError:
            return False
        return True
