"""Looking into a store's database from outside."""

import sqlite3
from contextlib import closing

from rath.runs.records import NewRun


def sql(url, statement):
    """Run one statement over a connection of its own, and return its rows."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        import psycopg

        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


def create_run(store, *fields, **more):
    """Store a run that no process has claimed. The arguments are those of `NewRun`."""
    return store._runs.begin(NewRun(*fields, **more)).result()[0]


def stored(url):
    """How many contents and links there are."""
    return sql(url, "SELECT (SELECT count(*) FROM rath_contents), count(*) FROM rath_links")[0]
