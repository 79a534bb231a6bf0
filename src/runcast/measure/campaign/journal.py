"""The file that makes a campaign resumable: each outcome is committed as it arrives."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from runcast.base.errors import RuncastError
from runcast.base.files.documents import check_format
from runcast.base.files.writing import StrPath
from runcast.measure.campaign.outcomes import Outcome

FORMAT, VERSION = "runcast-journal", 1

# The exclusive lock keeps a second run out, and lets the write-ahead log work on network file systems.
_SCHEMA = """
pragma locking_mode = exclusive;
pragma journal_mode = wal;
pragma synchronous = normal;
create table if not exists about (document text not null);
create table if not exists hosts (id integer primary key, document text not null unique);
create table if not exists outcomes (
    key text primary key, position integer not null, value text not null, failure text, detail text not null,
    host integer references hosts, worker text not null, weight integer not null
);
create index if not exists in_order on outcomes (position);
"""


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __contains__(self, key: str) -> bool:
        return self._database.execute("select 1 from outcomes where key = ?", (key,)).fetchone() is not None

    def weight_done(self) -> int:
        return self._database.execute("select coalesce(sum(weight), 0) from outcomes").fetchone()[0]

    def add(self, outcome: Outcome, position: int, weight: int) -> None:
        host = json.dumps(outcome.host)
        value = json.dumps(outcome.value, separators=(",", ":"))
        with self._database:
            self._database.execute("insert or ignore into hosts (document) values (?)", (host,))
            self._database.execute(
                "insert into outcomes values (?, ?, ?, ?, ?, (select id from hosts where document = ?), ?, ?)",
                (outcome.key, position, value, outcome.failure, outcome.detail, host, outcome.worker, weight),
            )


def journal_for(output: StrPath) -> Path:
    """Gives the path where the unfinished work towards an output is kept."""
    return Path(output).with_name(f"{Path(output).name}.partial")


@contextmanager
def open_journal(path: StrPath, identity: str) -> Iterator[Journal]:
    """Refuses a journal that was begun under another `identity`, whose outcomes would be mistaken for ours."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with _connect(path) as database:
        database.executescript(_SCHEMA)
        about = _about(database, path)
        if about is None or not database.execute("select 1 from outcomes").fetchone():
            with database:
                document = json.dumps({"format": FORMAT, "version": VERSION, "identity": identity})
                database.execute("delete from about")
                database.execute("insert into about values (?)", (document,))
        elif about["identity"] != identity:
            raise RuncastError(
                f"{path} holds unfinished work from other inputs or settings. "
                "Repeat that command to finish it, choose another output, or delete the file."
            )
        yield Journal(database)


def read_outcomes(path: StrPath) -> Iterator[Outcome]:
    """Reads a journal's outcomes in the order of the tasks, whatever order they finished in."""
    with _connect(path) as database:
        database.execute("pragma locking_mode = exclusive")
        _about(database, path)
        parse_host = cache(json.loads)
        for key, value, failure, detail, host, worker in database.execute(
            "select key, value, failure, detail, document, worker from outcomes"
            " cross join hosts on hosts.id = host order by position"
        ):
            yield Outcome(key, json.loads(value), failure, detail, parse_host(host), worker)


def discard(path: StrPath) -> None:
    """Call once the outcomes are safe in the real output."""
    for suffix in ("", "-wal"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _about(database: sqlite3.Connection, path: StrPath) -> dict[str, str] | None:
    if (row := database.execute("select document from about").fetchone()) is None:
        return None
    about = json.loads(row[0])
    check_format(about, path, name=FORMAT, version=VERSION)
    return about


@contextmanager
def _connect(path: StrPath) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path, timeout=1)) as database:
            yield database
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
            raise RuncastError(f"another run is writing {path}. Wait for it, or choose another output.") from error
        raise RuncastError(f"cannot keep the campaign's progress in {path}: {error}.") from error
