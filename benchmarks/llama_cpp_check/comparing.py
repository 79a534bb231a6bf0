"""runcast's figures beside llama.cpp's. It needs only the tables, so the tests use it too."""

import csv
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from runcast.runtimes.local.buffers import buffers_of
from runcast.runtimes.local.building import HEADER_BYTES_PER_TOKEN, local_model
from runcast.runtimes.local.model import LocalModel
from runcast.runtimes.local.setup import LocalSetup
from runcast.sources.choosing import source_of
from runcast.sources.inputs import ModelInputs
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options

TABLES = Path(__file__).parents[2] / "tests" / "runtimes" / "local" / "llama_cpp"
_COUNTS = ("context", "ubatch_size", "sequences", "gpus", "n_gpu_layers", "n_cpu_moe")


class Comparison(NamedTuple):
    kind: str  # size, model, cache or compute
    row: Mapping[str, str]
    measured: float
    predicted: float
    rounding: float = 0.0  # by which llama.cpp's figure may be too low

    @property
    def error(self) -> float:
        nearest = min(max(self.predicted, self.measured), self.measured + self.rounding)
        return (self.predicted - nearest) / max(nearest, 0.01)


def configs_in(folder: Path) -> dict[str, dict[str, Any]]:
    """By group, and then by name."""
    return dict(json.loads((folder / "configs.json").read_text(encoding="utf-8")))


def rows_in(table: Path, model: str) -> list[dict[str, str]]:
    with table.open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["model"] == model]


def trace_of(config: Mapping[str, Any]) -> Trace:
    with TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        path.write_text(json.dumps(config), encoding="utf-8")
        return source_of(str(path), ModelInputs()).trace(Options(mode="generate", batch=2, seq=8, new_tokens=3))


def tensors_bytes(model: LocalModel) -> int:
    """The measured files have no tokenizer, so runcast's estimate of one is taken off."""
    return model.file_bytes - HEADER_BYTES_PER_TOKEN * model.vocabulary


def compare_sizes(trace: Trace, rows: list[dict[str, str]]) -> Iterator[Comparison]:
    for row in rows:
        yield Comparison("size", row, int(row["bytes"]), tensors_bytes(local_model(trace, "llama.cpp", row["mix"])))


def compare_buffers(trace: Trace, rows: list[dict[str, str]]) -> Iterator[Comparison]:
    for row in rows:
        counts: dict[str, Any] = {name: int(row[name]) for name in _COUNTS}
        setup = LocalSetup(
            backend="vulkan" if counts["gpus"] else "cpu",
            flash_attention=row["flash_attention"] == "True",
            cache_type=row["cache_type"],
            **counts,
        )
        gpu = None if row["device"] == "host" else int(row["device"].removeprefix("gpu"))
        buffers = next(
            each for each in buffers_of(local_model(trace, "llama.cpp", row["mix"]), setup) if each.gpu == gpu
        )
        for kind in ("model", "cache", "compute"):
            text = row[f"{kind}_mib"]
            rounding = 0.01 if "." in text or text == "0" else 1
            yield Comparison(kind, row, float(text), getattr(buffers, f"{kind}_bytes") / 2**20, rounding)
