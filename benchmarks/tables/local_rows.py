"""A row of data/local/*/e2e.csv as a call of `runcast.predict`."""

import csv
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import runcast
from runcast.hardware.catalogue import find_device
from runcast.hardware.datasheet import from_datasheet
from runcast.hardware.device import Device
from runcast.hardware.machines import with_memory
from runcast.runtimes.local.quantize_names import quantize_name
from runcast.trace.workload_options import SHORT_GENERATION, Options
from tables.kept_profiles import KeptProfiles

Row = Mapping[str, str]

# Column -> the field of a LocalPrediction.
_PROMPT = {
    "prompt_tokens_per_s": "prompt_tokens_per_second",
    "prompt_low_tokens_per_s": "low_prompt_tokens_per_second",
    "prompt_high_tokens_per_s": "high_prompt_tokens_per_second",
}
_OUTPUT = {
    "output_tokens_per_s": "output_tokens_per_second",
    "output_low_tokens_per_s": "low_output_tokens_per_second",
    "output_high_tokens_per_s": "high_output_tokens_per_second",
}
MEASURED = (*_PROMPT, *_OUTPUT, "watts")
_COUNTS = {
    **{"devices": "gpus", "threads": "threads", "gpu_layers": "n_gpu_layers", "cpu_moe_layers": "n_cpu_moe"},
    **{"ubatch": "ubatch_size", "parallel": "batch"},
}
_AMPLE_GIB = 1024  # of a machine whose memory is not stated: the run fitted
# A column of devices.csv -> the key of a datasheet.
_CPU_FIGURES = {"mem_bw_gb_s": "mem_bw_gb_s", "measured_read_gb_s": "read_gb_s", "cpu_cores": "cpu_cores"}
_GPU_FIGURES = {"mem_bw_gb_s": "mem_bw_gb_s", "gpu_cores": "sm_count", "fp16_tflops": "fp16_tflops"}


def is_prompt(row: Row) -> bool:
    return bool(int(row["prompt_tokens"] or 0))


class Predictor:
    def __init__(self, configs: Mapping[str, Any], beside: Path, folder: Path) -> None:
        self.kept = KeptProfiles(dict(configs), folder)
        self.described = _described_machines(beside)
        self.profile, self.machine = cache(self._profile), cache(self._machine)

    def __call__(self, row: Row) -> dict[str, float | None]:
        prediction = runcast.predict(self.profile(row["model"]), on=self.device(row), **self.options(row))
        return {column: getattr(prediction, name) for column, name in (_PROMPT if is_prompt(row) else _OUTPUT).items()}

    def device(self, row: Row) -> Device:
        return self.machine(row["device"], row["memory_gib"])

    def options(self, row: Row) -> dict[str, Any]:
        engine = "mlx" if row["engine"].startswith("mlx") or row["quant"].startswith("mlx") else "llama.cpp"
        options: dict[str, Any] = {"engine": engine} | _lengths(row) | _weights(row, engine)
        if engine == "mlx":
            return options | {"batch": int(row["parallel"] or 1)}
        options |= {name: int(row[column]) for column, name in _COUNTS.items() if row[column]}
        options |= {"backend": row["backend"] or None, "cache_type": row["kv_type"] or None}
        if row["flash_attention"]:
            options["flash_attn"] = row["flash_attention"] == "1"
        if version := re.match(r"b\d+\b|llamafile [\d.]+", row["engine_version"]):
            options["engine_version"] = version[0]
        if row["backend"] == "cpu" or self.device(row).is_cpu:
            options |= {"backend": "cpu", "n_gpu_layers": None}
        return options | {"host": None if self.device(row).processor else self._host(row["host"])}

    def _host(self, text: str) -> Device | None:
        """The column also names whole computers and systems, which leave the host to runcast."""
        with suppress(runcast.RuncastError):
            if text and (host := self.machine(text, "")).processor:
                return host
        return None

    def _machine(self, name: str, memory_gib: str) -> Device:
        """By its name or, if runcast does not know that, by its figures in devices.csv."""
        try:
            device = find_device(name)
        except runcast.RuncastError:
            if name not in self.described:
                raise
            return from_datasheet(_datasheet(self.described[name], memory_gib))
        with suppress(runcast.RuncastError):
            return with_memory(device, float(memory_gib)) if memory_gib else device
        return device

    def _profile(self, model: str) -> runcast.Profile:
        return self.kept.traced(model, Options(**SHORT_GENERATION))


def _lengths(row: Row) -> dict[str, int | None]:
    """A prompt's last step gives the first token, so generation at a depth follows a prompt of one token."""
    depth = int(row["depth"] or 0)
    if is_prompt(row):
        return {"depth": depth, "seq": int(row["prompt_tokens"]), "new_tokens": 1}
    return {
        "depth": max(depth - 1, 0),
        "seq": 1,
        "new_tokens": int(row["new_tokens"]) + 1 if row["new_tokens"] else None,
    }


def _weights(row: Row, engine: str) -> dict[str, Any]:
    if engine == "mlx" or not row["file_gib"]:
        return {"quantize": row["quant"] or None}
    weights = {"file_bytes": float(row["file_gib"]) * 2**30}
    with suppress(runcast.RuncastError):  # a name that says no type leaves the mix to the size
        return weights | {"quantize": quantize_name(engine, row["quant"])}
    return weights


def _described_machines(beside: Path) -> dict[str, Row]:
    for path in (beside / "devices.csv", beside.resolve().parent / "devices.csv"):
        if path.exists():
            with path.open(newline="", encoding="utf-8-sig") as file:
                return {row["device"]: row for row in csv.DictReader(file, restval="")}
    return {}


def _datasheet(figures: Row, memory_gib: str) -> dict[str, Any]:
    name = figures["device"]
    sheet = {"name": re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-"), "mem_gb": memory_gib or _AMPLE_GIB}
    sheet["clock_mhz"] = figures["clock_mhz"]
    if figures["gpu_cores"] or figures["fp32_tflops"] or figures["approx_tflops"]:
        sheet["fp32_tflops"] = figures["fp32_tflops"] or figures["approx_tflops"]
        return sheet | {key: figures[column] for column, key in _GPU_FIGURES.items()}
    sheet |= {"cpu": name.partition(" (")[0], **{key: figures[column] for column, key in _CPU_FIGURES.items()}}
    if re.fullmatch(r"((avx|amx|asimd|i8mm|sve)\w* ?)+", figures["note"]):
        sheet["instructions"] = figures["note"]
    return sheet
