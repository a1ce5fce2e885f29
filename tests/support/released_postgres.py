"""A release's PostgreSQL tables, in tests/fixtures/released/VERSION/postgresql.sql.

`python -m tests.support.released_postgres VERSION` adds the file. The rows come from that release's
SQLite files, since both databases hold the same values.
"""

import re
import subprocess
import sys

import sqlalchemy as sa

import rath
from tests.support.postgres import Cluster, program
from tests.support.released import FOLDER


def copy_to_postgres(file, url):
    """Fill an empty database with a SQLite store, as the release that wrote the file would have."""
    source = sa.create_engine(f"sqlite:///{file}", poolclass=sa.NullPool)
    target = sa.create_engine(url.replace(":", "+psycopg:", 1), poolclass=sa.NullPool)
    with source.connect() as reading, target.begin() as writing:
        writing.exec_driver_sql((file.parent / "postgresql.sql").read_text())
        (tables := sa.MetaData()).reflect(reading)
        for table in tables.tables.values():
            if rows := reading.execute(table.select()).mappings().all():
                writing.execute(table.insert(), rows)
            if rows and "seq" in table.c:
                counter = sa.func.pg_get_serial_sequence(table.name, "seq")
                writing.execute(sa.select(sa.func.setval(counter, sa.func.max(table.c.seq))))


def write(folder):
    with Cluster() as cluster:
        rath.open_store(url := cluster.new_database()).close()
        command = [program("pg_dump"), "--schema-only", "--no-owner", url]
        dump = subprocess.check_output(command, text=True)
    statements = re.findall(r"(?ms)^(?:CREATE|ALTER) .*?;$", dump)
    with (folder / "postgresql.sql").open("x") as file:
        print(*statements, sep="\n", file=file)


if __name__ == "__main__":
    write(FOLDER / sys.argv[1])
