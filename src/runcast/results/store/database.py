"""Opening a store, bringing it up to date, and its transactions."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError

from runcast.base import extras
from runcast.base.errors import RuncastError, describe
from runcast.results.location import store_location
from runcast.results.store.schema import REVISION

WAIT_SECONDS = 120

_WRITE_LOCK = int.from_bytes(b"runcast")
# Alembic keeps the running migration in a global.
_MIGRATING = threading.Lock()


class StoreError(RuncastError):
    """The database failed, through no fault of what was asked of it."""


class Database:
    """Writers take turns, so what a transaction has read stays true until it commits."""

    def __init__(self, location: str | os.PathLike[str] | None = None) -> None:
        url = _url(store_location(location))
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.name = str(url.database) if self.is_sqlite else url.set(query={}).render_as_string(hide_password=True)
        # SQLite's driver would begin transactions late, and leave schema changes out of them.
        arguments = {"timeout": WAIT_SECONDS, "isolation_level": None} if self.is_sqlite else {"connect_timeout": 10}
        self._engine = sql.create_engine(url, connect_args=arguments, pool_pre_ping=not self.is_sqlite)
        try:
            self._migrate()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            raise StoreError(f"cannot use the store {self.name}: {describe(error.orig or error)}") from error

    @contextmanager
    def writing(self) -> Iterator[sql.Connection]:
        """Opens a transaction. All of the block is on disk when it ends, or none of it is."""
        with self.reading() as connection:
            if self.is_sqlite:
                # Index pages that a batch touches must fit in the cache, or they are written many times over.
                connection.exec_driver_sql("PRAGMA cache_size = -65536")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_WRITE_LOCK)))
            yield connection
            connection.commit()

    def _migrate(self) -> None:
        with self.reading() as connection:
            if _revision(connection) == REVISION:
                return
        from alembic import command
        from alembic.config import Config
        from alembic.script import ScriptDirectory

        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with _MIGRATING, self.writing() as connection:
            known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
            found = _revision(connection)
            if found is None and sql.inspect(connection).get_table_names():
                raise StoreError(f"{self.name} holds another program's tables. Give runcast a database of its own.")
            if found is not None and found not in known:
                raise StoreError(f"{self.name} was written by a newer runcast, or another program. Upgrade runcast.")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")


def _revision(connection: sql.Connection) -> str | None:
    if not sql.inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(sql.text("SELECT version_num FROM alembic_version"))


def _url(location: str | Path) -> sql.URL:
    if isinstance(location, str):
        try:
            url = sql.make_url(location)
        except (ArgumentError, ValueError):
            raise RuncastError("cannot read the store's URL. Write it like postgresql://user@host/database.") from None
        if url.get_backend_name() in ("postgres", "postgresql"):
            extras.require("serve", "A PostgreSQL store")
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
            raise RuncastError("the store must be the path of an SQLite file, or a postgresql:// URL.")
        location = Path(str(url.database))
    try:
        location.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"cannot create the store {location}: {error.strerror}.") from error
    return sql.URL.create("sqlite", database=str(location.absolute()))
