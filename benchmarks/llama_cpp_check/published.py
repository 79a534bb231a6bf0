"""runcast's sizes beside those of the published files in the tables of data/local."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

from llama_cpp_check.comparing import Comparison, tensors_bytes, trace_of
from runcast import RuncastError
from runcast.runtimes.local.building import local_model
from runcast.runtimes.local.quantize_names import named_mix, quantize_name


def compare_published(data: Path) -> Iterator[Comparison]:
    """Each file once. The tables' sizes are mostly llama-bench's, which leave out the header."""
    configs, files = {}, set()
    for table in sorted(data.glob("*/e2e.csv")):
        configs |= json.loads(table.with_name("model_configs.json").read_text(encoding="utf-8"))
        with table.open(newline="", encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row["file_gib"] and row["engine"] != "mlx"]
        files |= {(row["model"], row["quant"], float(row["file_gib"])) for row in rows}
    for name in sorted({model for model, _, _ in files}):
        trace = trace_of({key: value for key, value in configs[name].items() if not key.startswith("_")})
        for _, quant, size_gib in sorted(each for each in files if each[0] == name):
            try:
                named = named_mix(quantize_name("llama.cpp", quant))
            except RuncastError:  # its name says no type
                continue
            row = {"model": name, "mix": quant, "of": "publishers' mixes" if named.is_approximate else "standard names"}
            yield Comparison("size", row, size_gib, tensors_bytes(local_model(trace, "llama.cpp", quant)) / 2**30)
