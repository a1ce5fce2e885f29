"""A throw-away PostgreSQL cluster, reached only through a socket in its own folder."""

import glob
import itertools
import os
import pwd
import shutil
import subprocess
import tempfile


def program(name):
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    found = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *debian]))
    if found is None:
        raise RuntimeError(
            f"These tests need PostgreSQL's {name} on PATH. Install it: apt install postgresql"
        )
    return found


class Cluster:
    def __init__(self):
        self._initdb, self._pg_ctl = program("initdb"), program("pg_ctl")
        # Not under pytest's folder, which is private and too long for a socket's name.
        self.folder = tempfile.mkdtemp(prefix="rath-pg-")
        self._numbers = itertools.count()
        self._user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            self._run(self._initdb, "-U", "rath", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
            self.start()
        except BaseException:
            shutil.rmtree(self.folder)
            raise
        return self

    def __exit__(self, *error):
        try:
            self.stop()
        finally:
            shutil.rmtree(self.folder)

    def _run(self, *command):
        command = [*command, "-D", f"{self.folder}/data"]
        done = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, **self._user
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")

    def start(self):
        options = f"-k {self.folder} -p 5432 -c listen_addresses= -c fsync=off"
        self._run(self._pg_ctl, "start", "-w", "-l", f"{self.folder}/log", "-o", options)

    def stop(self):
        self._run(self._pg_ctl, "stop", "-w", "-m", "fast")

    def restart(self):
        """Drop every connection, and come back with the same data."""
        self.stop()
        self.start()

    def url(self, database):
        return f"postgresql://rath@/{database}?host={self.folder}&port=5432"

    def new_database(self):
        """The URL of an empty database."""
        import psycopg

        name = f"test{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)
