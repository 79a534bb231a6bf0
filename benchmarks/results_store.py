"""How the store scales: importing 10,000 and 100,000 records, and serving filtered pages from each.

python benchmarks/results_store.py [--stores SMALL_URL LARGE_URL]
"""

import argparse
import json
import random
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from fastapi.testclient import TestClient

from runcast.base.timing.sampling import Budget, race, time_once
from runcast.results import export
from runcast.results.importers.scan import Scan
from runcast.results.store.database import Database
from runcast.results.store.writes import add_records
from runcast.web.answer_queue import AnswerQueue
from runcast.web.app import create_app

MAX_PAGE_RATIO = 2.0
# Time per record, large over small. Linear growth gives 1, and quadratic growth 10.
MAX_IMPORT_RATIO = 1.5

PAGES = {
    "no filter": "/",
    "model": "/?model=model-07",
    "model and device": "/?model=model-07&device=device-3",
    "part of a name": "/?model=model-1",
    "mode, dtype and batch": "/?mode=train&dtype=bf16&batch=8",
    "a rare status": "/?status=failed",
    "no match": "/?model=absent",
    "deep in the list": "/?model=model-07&before=5000",
}


def write_export(path: Path, count: int) -> None:
    """Twenty models on eight devices, so that each page is full in the small store too."""
    rng = random.Random(0)
    results = [
        {
            "source": "runcast",
            "model": f"model-{rng.randrange(20):02}",
            "device": f"device-{rng.randrange(8)}",
            "status": "failed" if rng.random() < 0.01 else "ok",
            "options": {
                "mode": rng.choice(["forward", "train"]),
                "dtype": rng.choice(["fp32", "bf16"]),
                "batch": rng.choice([1, 8, 32, 128]),
            },
            "host": {"cpu": {"name": "cpu", "cores": 8}, "os": "Linux 6.8"},
            "samples_seconds": [rng.uniform(0.01, 0.02) for _ in range(10)],
        }
        for _ in range(count)
    ]
    path.write_text(json.dumps(export.envelope(()) | {"results": results}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs=2, metavar="URL", help="two empty databases; default: SQLite files")
    parser.add_argument("--records", type=int, default=10_000, help="in the small store; the large has ten times more")
    arguments = parser.parse_args()
    sizes = (arguments.records, 10 * arguments.records)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        clients, imports = [], []
        for size, store in zip(sizes, arguments.stores or [folder / "small.db", folder / "large.db"], strict=True):
            write_export(folder / "export.json", size)
            database = stack.enter_context(Database(store))

            def load(database: Database = database, size: int = size) -> None:
                if add_records(database, Scan().records([folder / "export.json"])) != size:
                    sys.exit("Not every record was added. Are the databases empty?")

            imports.append(time_once(load))
            answers = stack.enter_context(closing(AnswerQueue(personal=False)))
            clients.append(stack.enter_context(TestClient(create_app(database, answers))))
        import_ratio = imports[1] / imports[0] / 10
        print(f"{'':24}{sizes[0]:>10,}{sizes[1]:>10,}  ratio")
        print(
            f"{'import, us per record':24}",
            *(f"{t / n * 1e6:9.0f}" for t, n in zip(imports, sizes, strict=True)),
            end="",
        )
        print(f"{import_ratio:7.2f}")
        ratios = []
        for name, page in PAGES.items():
            rows = [client.get(page).raise_for_status().text.count("/results/") for client in clients]
            if rows != [0, 0] if name == "no match" else min(rows) == 0:
                sys.exit(f"{page} has {rows} rows.")
            timed = race(
                {at: partial(client.get, page) for at, client in enumerate(clients)}, budget=Budget(seconds=0.2)
            )
            small, large = (timed[at].median_seconds for at in range(2))
            ratios.append(large / small)
            print(f"{name + ', ms':24}{small * 1e3:10.1f}{large * 1e3:10.1f}{ratios[-1]:7.2f}")
    return int(max(ratios) > MAX_PAGE_RATIO or import_ratio > MAX_IMPORT_RATIO)


if __name__ == "__main__":
    sys.exit(main())
