"""Finding records. A page is read from an index, from a position on, so its cost does not grow with the store."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sql

from runcast.base.errors import RuncastError
from runcast.results.benchmark_record import parse_record
from runcast.results.selection import Entry, Filter, name_key
from runcast.results.store.database import Database
from runcast.results.store.schema import labels, names, records

_PAGE = 500
# With more names than this, a part of a name is common enough to be found quickly among the newest records.
_MAX_NAMES = 100
_ID = re.compile(r"[0-9a-f]{4,32}")


class UnknownRecord(RuncastError):
    pass


def page(database: Database, wanted: Filter, *, limit: int, before: int | None = None) -> list[Entry]:
    """The most recently added first, from below the position `before`."""
    with database.reading() as connection:
        query = sql.select(records).where(*_conditions(connection, wanted, database.is_sqlite))
        position = records.c.position
        if wanted.label is not None:
            query = query.join(labels).where(labels.c.label == wanted.label)
            position = labels.c.position
        if before is not None:
            query = query.where(position < before)
        return _entries(connection, query.order_by(position.desc()).limit(limit))


def each(database: Database, wanted: Filter) -> Iterator[Entry]:
    """Yields the matching entries page by page, and holds no lock between pages."""
    before = None
    while entries := page(database, wanted, limit=_PAGE, before=before):
        yield from entries
        before = entries[-1].position


def find(database: Database, prefix: str) -> Entry:
    """Finds an entry by its id, or the start of it."""
    start = prefix.strip().lower()
    entries = []
    if _ID.fullmatch(start):
        with database.reading() as connection:
            within = records.c.id.between(start, start.ljust(32, "f")), records.c.id.startswith(start)
            entries = _entries(connection, sql.select(records).where(*within).limit(2))
    if not entries:
        raise UnknownRecord(f'no result has the id "{prefix}". `runcast results list` shows the ids.')
    if len(entries) > 1:
        raise RuncastError(f'several ids start with "{prefix}". Give more of it.')
    return entries[0]


def known_names(database: Database, kind: str, limit: int) -> list[str]:
    """The first distinct models, devices or sources in alphabetical order."""
    with database.reading() as connection:
        query = sql.select(names.c.name).where(names.c.kind == kind, names.c.key != "")
        return list(connection.scalars(query.order_by(names.c.key).limit(limit)))


def _conditions(connection: sql.Connection, wanted: Filter, is_sqlite: bool) -> list[sql.ColumnElement[bool]]:
    conditions = [_named(connection, kind, name) for kind in ("model", "device") if (name := getattr(wanted, kind))]
    for name in ("batch", "source", "dtype", "mode", "status"):
        if value := getattr(wanted, name):
            column: Any = records.c[name]
            # SQLite keeps no statistics, and might pick the index of a column that nearly all records share.
            # An expression hides the later, less selective columns from it.
            if conditions and is_sqlite:
                column = column + ("" if isinstance(value, str) else 0)
            conditions.append(column == (name_key(value) if isinstance(value, str) else value))
    return conditions


def _named(connection: sql.Connection, kind: str, name: str) -> sql.ColumnElement[bool]:
    key, column = name_key(name), records.c[kind]
    listed = sql.select(names.c.key).where(names.c.kind == kind)
    if connection.scalar(listed.where(names.c.key == key)) is not None:
        return column == key
    keys = connection.scalars(listed.where(names.c.key.contains(key, autoescape=True)).limit(_MAX_NAMES + 1)).all()
    return column.in_(keys) if len(keys) <= _MAX_NAMES else column.contains(key, autoescape=True)


def _entries(connection: sql.Connection, query: sql.Select[Any]) -> list[Entry]:
    rows = connection.execute(query).all()
    labelled = _labels(connection, [row.position for row in rows])
    return [
        Entry(
            parse_record(json.loads(row.document)),
            position=row.position,
            labels=tuple(labelled[row.position]),
            local=json.loads(row.local or "{}"),
            pulled_from=row.pulled_from,
        )
        for row in rows
    ]


def _labels(connection: sql.Connection, positions: Sequence[int]) -> dict[int, list[str]]:
    labelled = defaultdict(list)
    for row in connection.execute(sql.select(labels).where(labels.c.position.in_(positions))):
        labelled[row.position].append(row.label)
    return labelled
