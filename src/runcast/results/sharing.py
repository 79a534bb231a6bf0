"""What a push sends, and what a pull does with what it gets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.progress import progress
from runcast.results import export, shared_devices
from runcast.results.benchmark_record import SHORT_ID, Record, content, parse_record
from runcast.results.choosing import stored
from runcast.results.privacy import personal_field
from runcast.results.remote import Pool
from runcast.results.selection import Filter
from runcast.results.store import queries, writes
from runcast.results.store.database import Database


@dataclass(frozen=True, slots=True)
class Outgoing:
    """What is about to be shared: records, or one device."""

    records: Sequence[Record] = ()
    device: dict[str, Any] | None = None

    def document(self) -> dict[str, Any]:
        return self.device or export.envelope(self.records)

    def check_impersonal(self) -> None:
        """runcast's own records are made clean. One from an edited or foreign export may not be."""
        items = {f"result {record.id[:SHORT_ID]}": content(record) for record in self.records}
        # A device's name is the user's own choice, and is shown before it is sent.
        if self.device:
            items["the device"] = self.device | {"name": ""}
        for what, values in items.items():
            if name := personal_field(values):
                raise RuncastError(
                    f'nothing was sent: "{name}" of {what} seems to hold a path, an address, or your user or host '
                    "name. See it with --dry-run, then filter it out or pass --allow-personal."
                )


def outgoing(store: str | None, wanted: Filter, ids: Sequence[str], device: str | None, name: str | None) -> Outgoing:
    """What was pulled is someone else's to share, unless it is asked for by id."""
    if sum(map(bool, (ids, wanted != Filter(), device))) > 1:
        raise RuncastError("choose what to push in one way: by ids, by filters or with --calibrated.")
    if device is not None:
        return Outgoing(device=shared_devices.for_sharing(device, name))
    if name is not None:
        raise RuncastError("--name names a device, so it needs --calibrated.")
    if ids:
        with Database(store) as database:
            return Outgoing([queries.find(database, prefix).record for prefix in ids])
    if records := [entry.record for entry in stored(store, wanted) if entry.pulled_from is None]:
        return Outgoing(records[::-1])
    raise RuncastError("there is nothing to push: no result of your own matches. `runcast results list` shows them.")


@dataclass
class Pulled:
    added: int = 0
    known: int = 0
    removed: int = 0
    devices: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def pull(pool: Pool, store: str | None, wanted: Filter, *, devices: bool, overwrite: bool) -> Pulled:
    """The server is not trusted: each record must match its id, and each device passes the checks of a file."""
    pulled = Pulled()

    def checked() -> Iterator[Record]:
        with progress("Results fetched") as advance:
            for number, values in enumerate(pool.results(wanted), 1):
                advance(1)
                try:
                    yield parse_record(values)
                    pulled.known += 1
                except RuncastError as error:
                    pulled.faults.append(f"result {number} of {pool.url}: {error}")

    retracted = pool.retracted_ids()
    with Database(store) as database:
        pulled.added = writes.add_records(database, checked(), pulled_from=pool.url)
        pulled.known -= pulled.added
        pulled.removed = writes.remove_pulled(database, retracted, pool.url)
    for shared in pool.devices() if devices else ():
        try:
            if name := shared_devices.install(isinstance(shared, dict) and shared.get("device"), overwrite=overwrite):
                pulled.devices.append(name)
        except RuncastError as error:
            pulled.faults.append(str(error))
    return pulled
