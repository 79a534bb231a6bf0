"""A row of data/serving/*/e2e.csv or kv_cache.csv as a call of `runcast.simulate`."""

import csv
import hashlib
import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import runcast
from runcast.runtimes.known import tensorrt_llm

Row = Mapping[str, str]

_MILLISECONDS = ("ttft", "ttft_p99", "ttft_median", "tpot", "tpot_p99", "tpot_median", "itl_median")
# Column -> the field of a Simulation, and the field's unit in the column's.
FIELDS = {
    **{f"{name}_ms": (f"{name}_seconds", 1e3) for name in _MILLISECONDS},
    "output_tokens_per_s": ("output_tokens_per_second", 1),
    "duration_s": ("duration_seconds", 1),
    "kv_cache_tokens": ("kv_cache_tokens", 1),
    "kv_cache_gib": ("kv_cache_bytes", 2**-30),
    "weights_gib": ("weights_bytes", 2**-30),
}
MEASURED = (*FIELDS, "activations_gib", "non_torch_gib", "cuda_graphs_gib")
_COUNTS = {
    **{name: name for name in ("tp", "pp", "ep", "dp", "max_model_len")},
    **{"max_batched_tokens": "max_num_batched_tokens", "max_sequences": "max_num_seqs"},
}
_LENGTHS = ("input_tokens", "output_tokens")


def cells(simulation: runcast.Simulation) -> dict[str, float | None]:
    values = {column: (getattr(simulation, name), scale) for column, (name, scale) in FIELDS.items()}
    return {column: value and value * scale for column, (value, scale) in values.items()}


class Predictor:
    def __init__(self, configs: Mapping[str, Any], beside: Path, folder: Path) -> None:
        self.configs, self.beside, self.folder = configs, beside, folder
        self.profile, self._table = cache(self._profile), cache(self._read)

    def __call__(self, row: Row) -> dict[str, float | None]:
        model = self.profile(row["model"], row["dtype"], row["quantize"])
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
            load["length_spread"] = float(row["input_max"]) / means["input_tokens"] - 1
        return load | {"seq": round(means["input_tokens"]), "new_tokens": round(means["output_tokens"])}


def settings(row: Row) -> dict[str, Any]:
    values: dict[str, Any] = {name: int(float(row[column])) for column, name in _COUNTS.items() if row.get(column)}
    values |= {"engine": row["engine"], "engine_version": row["engine_version"] or None}
    if "dp" not in values:
        values["dp"] = int(float(row["gpus"])) // (values.get("tp", 1) * values.get("pp", 1))
    # A checkpoint in plain fp8, as TensorRT Model Optimizer makes them, also asks for an fp8 cache.
    values["kv_cache_dtype"] = row["kv_dtype"] or ("fp8" if row.get("source_quant") == "fp8" else None)
    if row.get("memory_fraction"):
        values["gpu_memory_utilization"] = float(row["memory_fraction"])
    if row.get("cuda_graphs"):
        values["enforce_eager"] = not float(row["cuda_graphs"])
    command = row.get("command", "").replace("_", "-")
    for switch in ("async-scheduling", "enable-chunked-prefill", "enforce-eager"):
        if f"--{switch}" in command:
            values[switch.replace("-", "_")] = True
    if share := re.search(r"--gpu-memory-utilization[ =]([\d.]+)", command):
        values["gpu_memory_utilization"] = float(share[1])
    if row["engine"] == "vllm" and row.get("max_batched_tokens"):  # a budget of its own means chunks in any version
        values["enable_chunked_prefill"] = True
    longest = round(float(row.get("input_max") or row.get("input_tokens") or 0))
    if row["engine"] == "tensorrt-llm" and longest > values.get("max_num_batched_tokens", tensorrt_llm.MAX_NUM_TOKENS):
        values["max_num_batched_tokens"] = longest  # it ran, so its budget held its prompts
    return values
