"""Copy a table of measurements with predictions in its measured cells.

    python benchmarks/predict_table.py TABLE.csv CONFIGS.json OUT.csv [--cache FOLDER]

TABLE is in the columns of an e2e.csv, kv_cache.csv or disaggregated.csv under data/training, data/serving or
data/local. A row that runcast cannot express or run has blank cells, and the reason goes to stderr.
"""

import argparse
import csv
import json
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import runcast


def _kind_of(columns: set[str]) -> str:
    if "prompt_tokens_per_s" in columns:
        return "local"
    return "serving" if {"tpot_ms", "kv_cache_tokens"} & columns else "training"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("table", "configs", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cache", type=Path, help="keeps the models' profiles for the next run")
    arguments = parser.parse_args()
    with arguments.table.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, restval="")
        rows, columns = list(reader), list(reader.fieldnames or ())
    # Each module has MEASURED, the columns that it fills, and Predictor(configs, beside, cache), which is called with
    # a row whose measured cells are blank and returns values by column.
    kind = import_module(f"tables.{_kind_of(set(columns))}_rows")
    configs = json.loads(arguments.configs.read_text(encoding="utf-8"))
    with TemporaryDirectory() as folder:
        predictor = kind.Predictor(configs, arguments.table.parent, arguments.cache or Path(folder))
        # Rows that share a trace and its lowering come one after another.
        alike = ("model", "seq", "dtype", "lora_rank", "quantize", "micro_batch", "tp")
        for line, row in sorted(enumerate(rows, 2), key=lambda each: [each[1].get(name, "") for name in alike]):
            row |= {name: "" for name in kind.MEASURED if name in columns}
            try:
                row |= {name: value for name, value in predictor(row).items() if name in columns}
            except runcast.RuncastError as error:
                print(f"line {line}: {error}", file=sys.stderr)
    with arguments.out.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
