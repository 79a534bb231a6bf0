"""How far `runcast simulate` is from published serving runs whose whole origin was left out of its fit.

    python benchmarks/serving_accuracy.py ../shared/data/serving [--fit] [--fits FOLDER] [--cache FOLDER] [--rows FILE]

Runs with separate pools are in no fit, and each is also predicted without any run of its model's architecture.
--fit also writes the fit on all rows to src/runcast/runtimes/serving_fit.json. Exits with 1 if a target is missed.
"""

import argparse
import csv
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from serving_suite.left_out import fit_and_leave_out
from serving_suite.runs import read_runs
from serving_suite.targets import COLUMNS, report, report_peer, report_pools

from runcast.runtimes.serving_fit import SHIPPED, default_serving_fit, write_serving_fit


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--fits", type=Path, help="gets the fits that left runs out, for RUNCAST_SERVING_FIT")
    parser.add_argument("--cache", type=Path, help="keeps the models' profiles for the next run")
    parser.add_argument("--rows", type=Path, help="a CSV file for every row with its left-out prediction")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        runs = list(read_runs(arguments.data, arguments.cache or Path(folder)))
        pooled = list(read_runs(arguments.data, arguments.cache or Path(folder), ["disaggregated.csv"]))
    fits = fit_and_leave_out(runs, default_serving_fit(), pooled)
    outcomes = fits.outcomes
    if arguments.fit:
        write_serving_fit(fits.whole, SHIPPED)
    if arguments.fits:
        arguments.fits.mkdir(parents=True, exist_ok=True)
        for origin, fit in fits.without.items():
            write_serving_fit(fit, arguments.fits / f"without-{origin}.json")
    if arguments.rows:
        rows = [
            {"table": run.table, **run.row, **{f"predicted_{name}": predicted[name] for name in COLUMNS}}
            for run, predicted in (*outcomes, *fits.unfitted_outcomes)
        ]
        with arguments.rows.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            writer.writerows(rows)
    met = report(outcomes, fits)
    if pooled:
        print()
        met &= report_pools(fits.unfitted_outcomes, fits)
    print()
    report_peer(outcomes)
    print("\nWithout the rows that their stated settings cannot explain:\n")
    report([each for each in outcomes if not each.run.unexplained], fits)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
