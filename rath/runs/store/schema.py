"""The store's tables. A change to one, or to the JSON in one, needs a migration."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from sqlalchemy import Column, Double, Integer, Table, Text
from sqlalchemy.ext.compiler import compiles

from rath._base.jsonvalue import MAX_DEPTH, dumps, freeze, loads
from rath.errors import ConfigError

MAX_NAME = 256  # Escaped, the longest still fits an entry of a PostgreSQL index.


class Escaped(sa.TypeDecorator[str]):
    """Stores any string as ASCII, even NUL and lone surrogates. It preserves prefixes."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else value.encode("unicode_escape").decode()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else value.encode().decode("unicode_escape")


class Json(sa.TypeDecorator[Any]):
    """JSON as text, because PostgreSQL's own types reorder keys or refuse NUL."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        return dumps(value)

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return freeze(loads(value), depth=-MAX_DEPTH)  # It may wrap values of the greatest depth.


class Now(sa.FunctionElement[float]):
    """Seconds since the epoch by the database's clock, on which all machines agree."""

    type = Double()
    inherit_cache = True


@compiles(Now)
def _now(element: Now, compiler: Any, **options: Any) -> str:
    if compiler.dialect.name == "sqlite":
        return "((julianday('now') - 2440587.5) * 86400)"
    return "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"


# Named here, so that a migration knows what each database calls a constraint.
metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)
_Serial = sa.BigInteger().with_variant(Integer, "sqlite")


def _column(name: str, kind: Any, *, null: bool = False, **options: Any) -> Column[Any]:
    return Column(name, kind, nullable=null, **options)


def _numbered(name: str, *columns: sa.schema.SchemaItem) -> Table:
    """A table whose rows have a number that only grows, and is never used again."""
    seq = _column("seq", _Serial, primary_key=True)
    return Table(name, metadata, seq, *columns, sqlite_autoincrement=True)


def _head(name: str = "head") -> Column[Any]:
    """The last link of a chain of chunks, or NULL if there are none."""
    return _column(name, Text, null=True, index=True)


# Every table has a primary key. Without one, PostgreSQL cannot change a table that it replicates.
versions = Table(
    "rath_schema",
    metadata,
    _column("version", Integer),
    # Random. It is the same by whatever URL the store is reached.
    _column("store_id", Text, primary_key=True),
)
contents = Table(
    "rath_contents", metadata, _column("id", Text, primary_key=True), _column("body", Text)
)
# One occurrence of a chunk, after its parent.
links = Table(
    "rath_links",
    metadata,
    _column("id", Text, primary_key=True),
    _head("parent"),
    _column("content", Text, index=True),
    _column("extras", Text),
)
# The heads of chains that may be unused, and that have not been deleted yet.
released = _numbered("rath_released", _column("head", Text))
sessions = _numbered(
    "rath_sessions",
    _column("name", Escaped, unique=True),  # Its id, if it was given none.
    _column("id", Escaped, index=True),
    _head(),
    _column("lineage", Json),
    _column("chunks", Integer),
    _column("saved", Double),
)
runs = _numbered(
    "rath_runs",
    _column("id", Escaped, unique=True),
    _column("nonce", Escaped),
    _column("workflow", Escaped),
    _column("status", Text),
    _column("error", Escaped, null=True),
    _column("failure", Json),
    _column("context", Json),
    _column("budget", Json),
    _column("owner", Escaped, null=True),
    _column("input_id", Text),
    _head("input_head"),
    _column("input_lineage", Json),
    _head(),
    _column("lineage", Json),
    _column("ready", sa.Boolean),
    _column("had_deps", sa.Boolean),
    _column("fence", _Serial),
    _column("leased_until", Double, null=True),
    _column("seconds", Double),
    _column("created", Double),
    _column("updated", Double),
    # The steps that have no entry, by key. It is null for a run of version 1 until that resumes.
    _column("unfinished", Json, server_default="null"),
    _column("executor", Text, server_default="program"),
    _column("conversation", Escaped, null=True),
    _column("parent", Escaped, null=True),  # The id of the turn that it follows.
    _column("history", Integer, server_default="0"),  # The chunks of the input before the message.
    _column("message_id", Text, server_default=""),
    _column("provider", Json, server_default="null"),
    _column("crashes", Integer, server_default="0"),  # Attempts in a row that died at one step.
    _column("screens", Json, server_default="[]"),  # The kinds of guard that it began under.
    sa.Index("ix_rath_runs_conversation", "conversation", "seq"),
    sa.Index("ix_rath_runs_status", "status", "seq"),
    sa.Index("ix_rath_runs_owner", "owner", "seq"),
)
due_index = sa.Index("ix_rath_runs_due", runs.c.status, runs.c.workflow, runs.c.ready, runs.c.seq)
conversations = _numbered(
    "rath_conversations",
    _column("owner", Escaped),  # Empty if it has none.
    _column("name", Escaped),
    _column("title", Escaped),
    _column("latest", _Serial),  # The number of its latest run.
    _column("created", Double),
    _column("updated", Double),
    # Of the owner and the name, which together can be too long for an index.
    _column("key_digest", Text, unique=True),
    sa.Index("ix_rath_conversations_owner", "owner", "latest"),
)
entries = _numbered(
    "rath_entries",
    _column("run", _Serial),
    _column("key_digest", Text),  # A key can be too long for an index.
    _column("key", Escaped),
    _column("data", Text),
    _head(),
    _column("checksum", Text),  # Of the key, the data and the head.
    sa.UniqueConstraint("run", "key_digest"),
    sa.Index("ix_rath_entries_run", "run", "seq"),
)
approvals = _numbered(
    "rath_approvals",
    _column("run", _Serial),
    _column("id", Escaped),
    _column("call", Json),
    _column("state", Text),
    _column("reason", Escaped, null=True),
    sa.UniqueConstraint("run", "id"),
)
# What the browser chat shows of a run and its journal lacks: search scores and unfinished text.
chat_extras = _numbered(
    "rath_chat_extras", _column("run", _Serial, index=True), _column("data", Json)
)
# The names of a router's workflows, and of its default.
menus = Table("rath_menus", metadata, _column("id", Text, primary_key=True), _column("menu", Json))
# Each turn that a router has routed. A hand-off changes its row, and a correction adds to it.
routes = _numbered(
    "rath_routes",
    _column("run", _Serial),
    _column("key_digest", Text),
    _column("router", Escaped),
    _column("menu", Text),
    _column("text", Escaped),
    _column("last", Json),  # The route, the request and the answer of the turn before.
    _column("conversation", Text),
    _column("teaches", sa.Boolean),
    _column("outcome", Text),
    _column("workflow", Escaped, null=True),
    _column("decided_by", Text),
    _column("confidence", Double, null=True),
    _column("source", Text, null=True),  # Null for a decision that is no label.
    _column("weight", Double),
    _column("correction", Escaped, null=True),
    _column("corrected", Double, null=True),
    _column("created", Double),
    sa.UniqueConstraint("run", "key_digest"),
    sa.Index("ix_rath_routes_router", "router", "seq"),
)
# Each encoder that has made vectors, known by its vector for one fixed sentence.
encoders = _numbered("rath_encoders", _column("probe", sa.LargeBinary))
memories = _numbered(
    "rath_memories",
    _column("owner", Escaped),
    _column("id", Text, unique=True),  # A digest of the owner and the text.
    _column("text", Escaped),
    _column("created", Double),
    _column("encoder", _Serial, null=True),
    _column("vector", sa.LargeBinary, null=True),
    sa.Index("ix_rath_memories_owner", "owner", "seq"),
)
# The requests that currently count against a shared rate limit.
rate_limits = Table(
    "rath_rate_limits",
    metadata,
    _column("id", Text, primary_key=True),
    _column("name", Escaped, index=True),
    _column("tokens", sa.BigInteger),
    _column("ends", Double),
)
HEADS = (sessions.c.head, runs.c.input_head, runs.c.head, entries.c.head)


def checked_name(value: object, what: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_NAME:
        raise ConfigError(f"{what} is a string of 1 to {MAX_NAME} characters, not {value!r:.60}.")
    return value
