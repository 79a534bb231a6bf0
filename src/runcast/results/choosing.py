"""The results that a user means by filters, a file, a label or an id."""

import os
from collections.abc import Iterator
from pathlib import Path

from runcast.base.errors import RuncastError
from runcast.results.benchmark_record import Record
from runcast.results.importers.scan import Scan
from runcast.results.location import store_exists
from runcast.results.selection import Entry, Filter
from runcast.results.store import queries
from runcast.results.store.database import Database


def stored(store: str | None, wanted: Filter) -> Iterator[Entry]:
    """Reading does not create the default store. One that was named must exist, since the name may be mistyped."""
    if store_exists(store):
        with Database(store) as database:
            yield from queries.each(database, wanted)
    elif store is not None:
        raise RuncastError(f"there is no store at {store}.")


def named_results(name: str, store: str | None) -> list[Record]:
    """A file comes first, then a label, then ids joined by commas, then a folder."""
    if not os.path.isfile(name) and store_exists(store):
        with Database(store) as database:
            if labelled := [entry.record for entry in queries.each(database, Filter(label=name[:200]))]:
                return labelled
            try:
                return [queries.find(database, prefix).record for prefix in name.split(",")]
            except queries.UnknownRecord:
                pass
    if not os.path.exists(name):
        raise RuncastError(f'"{name}" is not a file, a label or an id. `runcast results list` shows what is stored.')
    scan = Scan()
    records = list(scan.records([Path(name)]))
    if scan.faults:
        raise RuncastError(scan.faults[0])
    return records
