"""A real PostgreSQL server, reached through a Unix socket in a temporary folder."""

import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from aenv_core.ids import new_id
from tests.framework.waiting import until
from tests.scheduler.prepare import programs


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

    def _connect(self):
        return psycopg.connect(host=str(self._folder), user="aenv", dbname="postgres", autocommit=True)

    def _answers(self):
        try:
            self._connect().close()
        except psycopg.OperationalError:
            return False
        return True
