"""What a server does for its uploaders: accepting records and devices, and taking them back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sql

from runcast.base.errors import RuncastError
from runcast.results.benchmark_record import Record, content_id
from runcast.results.selection import name_key
from runcast.results.store import writes
from runcast.results.store.database import Database
from runcast.results.store.queries import UnknownRecord
from runcast.results.store.schema import devices, records, retractions


class NotYours(RuncastError):
    """The item was uploaded with another token."""


@dataclass(frozen=True, slots=True)
class Receipt:
    added: int
    known: int
    # Left out, since another uploader has retracted them.
    retracted: int


def accept_records(database: Database, uploaded: Sequence[Record], uploader: str) -> Receipt:
    """Stores uploaded records in one transaction. A record belongs to whoever uploaded it first."""
    added = refused = 0
    with database.writing() as connection:
        for batch in writes.batches(uploaded):
            barred = _barred(connection, [record.id for record in batch], uploader)
            allowed = [record for record in batch if record.id not in barred]
            added += writes.insert(connection, allowed, uploader=uploader)
            refused += len(batch) - len(allowed)
    return Receipt(added, len(uploaded) - added - refused, refused)


def accept_device(database: Database, name: str, document: Mapping[str, Any], uploader: str) -> str:
    """Gives the device's id. It replaces the uploader's earlier device of that name."""
    device_id, key = content_id(document), name_key(name)
    with database.writing() as connection:
        owner = connection.scalar(sql.select(devices.c.uploader).where(devices.c.name == key))
        if owner not in (None, uploader) or _barred(connection, [device_id], uploader):
            raise NotYours(f'another uploader has shared or retracted a device "{name}". Choose another name.')
        connection.execute(sql.delete(devices).where(devices.c.name == key))
        row = {"id": device_id, "name": key, "uploader": uploader, "document": json.dumps(document)}
        connection.execute(sql.insert(devices), row)
    return device_id


def _barred(connection: sql.Connection, ids: Sequence[str], uploader: str) -> set[str]:
    """Finds the ids that someone else retracted. Uploading again undoes one's own retraction."""
    among = retractions.c.id.in_(ids)
    connection.execute(sql.delete(retractions).where(among, retractions.c.uploader == uploader))
    return set(connection.scalars(sql.select(retractions.c.id).where(among)))


def retract(database: Database, prefix: str, uploader: str) -> str:
    """Remove a record or a device by its id, or the start of it. Gives the whole id."""
    with database.writing() as connection:
        found = [
            row
            for table in (records, devices)
            for row in connection.execute(
                sql.select(table.c.id, table.c.uploader)
                .where(table.c.id.between(prefix, prefix.ljust(32, "f")), table.c.id.startswith(prefix))
                .limit(2)
            )
        ]
        if len(found) != 1:
            raise UnknownRecord(f'{"more than one" if found else "no"} result or device has the id "{prefix}".')
        if found[0].uploader != uploader:
            raise NotYours("only the token that uploaded it can retract it.")
        writes.delete(connection, records.c.id == found[0].id)
        connection.execute(sql.delete(devices).where(devices.c.id == found[0].id))
        connection.execute(sql.insert(retractions), {"id": found[0].id, "uploader": uploader})
    return str(found[0].id)


def retracted_ids(database: Database, *, after: str, limit: int) -> list[str]:
    with database.reading() as connection:
        query = sql.select(retractions.c.id).where(retractions.c.id > after)
        return list(connection.scalars(query.order_by(retractions.c.id).limit(limit)))


def shared_devices(database: Database, *, after: str = "", limit: int) -> dict[str, dict[str, Any]]:
    """Device files by id, in the order of their ids."""
    with database.reading() as connection:
        rows = connection.execute(sql.select(devices).where(devices.c.id > after).order_by(devices.c.id).limit(limit))
        return {row.id: json.loads(row.document) for row in rows}
