"""How far `runcast simulate` is from published serving runs that were left out of its fit.

    python benchmarks/serving_accuracy.py ../shared/data/serving [--fit] [--cache FOLDER] [--rows FILE]

Each layout, which is a model with its tp and pp, is predicted by a fit that saw none of its rows in any table. --fit
also writes the fit on all rows to src/runcast/runtimes/serving_fit.json. Exits with 1 if a target is missed.
"""

import argparse
import csv
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from serving_suite.left_out import fit_and_leave_out
from serving_suite.runs import read_runs
from serving_suite.targets import COLUMNS, intervals_of, report

from runcast.runtimes.serving_fit import SHIPPED, shipped_fit


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--by-model", action="store_true", help="leaves out whole models instead")
    parser.add_argument("--cache", type=Path, help="keeps the models' profiles for the next run")
    parser.add_argument("--rows", type=Path, help="a CSV file for every row with its left-out prediction")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        runs = list(read_runs(arguments.data, arguments.cache or Path(folder)))
    fit, outcomes = fit_and_leave_out(runs, shipped_fit(), by_model=arguments.by_model)
    if arguments.fit:
        text = json.dumps({"values": fit.values, "intervals": intervals_of(outcomes)}, indent=1)
        SHIPPED.write_text(text + "\n", encoding="utf-8")
    if arguments.rows:
        rows = [
            {"table": run.table, **run.row, **{f"predicted_{name}": predicted[name] for name in COLUMNS}}
            for run, predicted in outcomes
        ]
        with arguments.rows.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            writer.writerows(rows)
    met = report(outcomes)
    print("\nWithout the rows that their stated settings cannot explain:\n")
    report([each for each in outcomes if not each.run.unexplained])
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
