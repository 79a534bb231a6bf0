"""A row of data/serving/*/e2e.csv, kv_cache.csv or disaggregated.csv as a call of `runcast.simulate`."""

import csv
import hashlib
import json
import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import runcast
from runcast.runtimes.catalogue import SERVERS

Row = Mapping[str, str]

_MILLISECONDS = (
    *("ttft", "ttft_p99", "ttft_median", "ttft_low", "ttft_high"),
    *("tpot", "tpot_p99", "tpot_median", "tpot_low", "tpot_high", "itl_median"),
)
# Column -> the field of a Simulation, and the field's unit in the column's.
FIELDS = {
    **{f"{name}_ms": (f"{name}_seconds", 1e3) for name in _MILLISECONDS},
    **{f"{name}_tokens_per_s": (f"{name}_tokens_per_second", 1) for name in ("output", "output_low", "output_high")},
    "duration_s": ("duration_seconds", 1),
    "kv_cache_tokens": ("kv_cache_logged_tokens", 1),
    "kv_cache_gib": ("kv_cache_bytes", 2**-30),
    "weights_gib": ("weights_bytes", 2**-30),
}
MEASURED = (*FIELDS, "activations_gib", "non_torch_gib", "cuda_graphs_gib")
_COUNTS = {
    **{name: name for name in ("tp", "pp", "ep", "dp", "max_model_len")},
    **{"max_batched_tokens": "max_num_batched_tokens", "max_sequences": "max_num_seqs"},
    "speculative_tokens": "num_speculative_tokens",
}
# An engine's flag -> runcast's option, and its value or its type.
_SWITCHES = {
    "async-scheduling": ("async_scheduling", True),
    "no-async-scheduling": ("async_scheduling", False),
    "disable-overlap-schedule": ("async_scheduling", False),
    "enable-chunked-prefill": ("enable_chunked_prefill", True),
    "no-enable-chunked-prefill": ("enable_chunked_prefill", False),
    "enforce-eager": ("enforce_eager", True),
    "disable-cuda-graph": ("enforce_eager", True),
    "attention-backend triton": ("attention_backend", "triton"),
}
_NUMBERS = {
    "gpu-memory-utilization": ("gpu_memory_utilization", float),
    "cuda-graph-max-bs": ("max_cudagraph_capture_size", int),
    "max-cudagraph-capture-size": ("max_cudagraph_capture_size", int),
}
_ENGINES = {"trtllm": "tensorrt-llm", "trt-llm": "tensorrt-llm"}
_LENGTHS = ("input_tokens", "output_tokens")


def cells(simulation: runcast.Simulation) -> dict[str, float | None]:
    values = {column: (getattr(simulation, name), scale) for column, (name, scale) in FIELDS.items()}
    return {column: value and value * scale for column, (value, scale) in values.items()}


class Predictor:
    def __init__(self, configs: Mapping[str, Any], beside: Path, folder: Path) -> None:
        self.configs, self.beside, self.folder = configs, beside, folder
        self.profile, self._table = cache(self._profile), cache(self._read)

    def __call__(self, row: Row) -> dict[str, float | None]:
        model = self.profile(row["model"], row["dtype"], weights_format(row))
        return cells(runcast.simulate(model, on=row["device"], **settings(row), **self.load(row)))

    def _profile(self, model: str, dtype: str, quantize: str) -> runcast.Profile:
        if model not in self.configs:
            raise runcast.RuncastError(f"there is no config for {model}.")
        text = json.dumps(self.configs[model])
        saved = self.folder / f"{hashlib.sha256(f'{text} {dtype}'.encode()).hexdigest()}.json"
        if not saved.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            (config := saved.with_suffix(".config.json")).write_text(text, encoding="utf-8")
            runcast.profile(config, mode="generate", seq=2, new_tokens=2, dtype=dtype or None).save(saved)
        return runcast.profile(saved, quantize=quantize or "none")

    def _read(self, name: str) -> list[dict[str, str]]:
        if not (path := self.beside / name).exists():
            return []
        with path.open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    def load(self, row: Row) -> dict[str, Any]:
        if "input_tokens" not in row:  # only the cache is asked for
            return {"concurrency": 1, "num_requests": 1, "seq": 1, "new_tokens": 1}
        if sent := [each for each in self._table("requests.csv") if each["run"] == row.get("run")]:
            return {"requests": [{name: each[name] for name in ("arrival_s", *_LENGTHS)} for each in sent]}
        load: dict[str, Any] = {"rate": float(row["rate_per_s"])} if row["rate_per_s"] else {}
        if row["concurrency"]:
            load = {"concurrency": int(float(row["concurrency"]))}
        means = {name: float(row[name]) for name in _LENGTHS}
        if lengths := self._table("lengths.csv"):  # a run drew from these, and the row has the means of its draws
            scale = {name: means[name] / fmean(float(each[name]) for each in lengths) for name in _LENGTHS}
            drawn = [{name: max(1, round(float(each[name]) * scale[name])) for name in _LENGTHS} for each in lengths]
            return load | {"requests": drawn}
        if row["requests"]:
            load["num_requests"] = int(float(row["requests"]))
        if row.get("input_max"):
            load["length_spread"] = min(max(float(row["input_max"]) / means["input_tokens"] - 1, 0), 1)
        elif row.get("dataset") not in (None, "", "random"):  # real texts, of which the row has only the means
            load["length_spread"] = 1
        return load | {"seq": round(means["input_tokens"]), "new_tokens": round(means["output_tokens"])}


def weights_format(row: Row) -> str:
    return "fp8-block" if row.get("source_quant") == "fp8_block" else row["quantize"]


def settings(row: Row) -> dict[str, Any]:
    values = _flags_of(row.get("command", ""))
    values |= {name: int(float(row[column])) for column, name in _COUNTS.items() if row.get(column)}
    values |= _engine_of(row)
    if row.get("prefill_workers"):
        values |= _pools_of(row)
    if "dp" not in values:
        values["dp"] = int(float(row["gpus"])) // (values.get("tp", 1) * values.get("pp", 1))
    if row.get("kv_dtype"):
        values["kv_cache_dtype"] = row["kv_dtype"]
    if row.get("memory_fraction"):
        values["gpu_memory_utilization"] = float(row["memory_fraction"])
    if row.get("cuda_graphs"):
        values["enforce_eager"] = not float(row["cuda_graphs"])
    return values


def _pools_of(row: Row) -> dict[str, Any]:
    """The notes on disaggregated.csv say that a blank type of cache is probably fp8."""
    decode, prefill = _pool_of(row, "decode"), _pool_of(row, "prefill")
    prefill["replicas"] = prefill.pop("dp")
    return decode | {f"prefill_{name}": value for name, value in prefill.items()} | {"kv_cache_dtype": "fp8"}


def _pool_of(row: Row, pool: str) -> dict[str, int]:
    """A worker with data-parallel attention is several replicas, which runcast gives whole experts."""

    def count(column: str) -> int:
        return int(float(row.get(f"{pool}_{column}") or 1))

    tp, pp, devices = count("tp"), count("pp"), count("gpus_per_worker")
    ep = devices // pp if devices > tp * pp and count("dp_attention") else count("ep")
    return {"tp": tp, "pp": pp, "ep": ep, "dp": count("workers") * devices // (tp * pp)}


def _engine_of(row: Row) -> dict[str, str]:
    """An engine that runcast lacks is asked for as its default, and a nightly build as the newest release."""
    engine, version = row["engine"].lower(), row["engine_version"]
    if (engine := _ENGINES.get(engine, engine)) not in SERVERS:
        print(f"{engine} is taken for the default engine", file=sys.stderr)
        return {}
    return {"engine": engine, "engine_version": version} if re.match(r"v?\d+\.\d", version) else {"engine": engine}


def _flags_of(command: str) -> dict[str, Any]:
    """The settings in the command that started the server, under runcast's names."""
    command = command.replace("_", "-")
    values: dict[str, Any] = {}
    for flag, (name, value) in _SWITCHES.items():
        if re.search(rf"--{flag}(\s|$)".replace(" ", "[ =]"), command):
            values[name] = value
    for flag, (name, parse) in _NUMBERS.items():
        if number := re.search(rf"--{flag}[ =]([\d.]+)(\s|$)", command):
            values[name] = parse(number[1])
    return values
