"""A row of a training table, as a call of `runcast.predict`. A blank or missing cell leaves the choice to runcast."""

from math import prod
from pathlib import Path
from typing import Any

import runcast
from runcast.jobs.parsing import parse_jobs

from . import training_words as words
from .kept_profiles import KeptProfiles

MEASURED = (
    *("step_ms", "step_low_ms", "step_high_ms", "tokens_per_s_per_gpu", "peak_allocated_gib", "peak_reserved_gib"),
    *("oom", "resting_allocated_gib", "nvidia_smi_gib"),
)

Row = dict[str, str]


class _Cells:
    def __init__(self, row: Row) -> None:
        self._row = {name.strip().lower(): text for name, text in row.items() if name and isinstance(text, str)}

    def has(self, column: str) -> bool:
        return column in self._row

    def text(self, column: str) -> str:
        return self._row.get(column, "").strip()

    def word(self, column: str) -> str:
        return self.text(column).lower().replace("_", "-")

    def number(self, column: str) -> float | None:
        try:
            return float(self.text(column)) if self.text(column) else None
        except ValueError:
            raise runcast.RuncastError(f'{column} is "{self.text(column)}", which is no number.') from None

    def count(self, column: str) -> int | None:
        return round(self.number(column) or 0) or None

    def switch(self, column: str) -> bool | None:
        return self.word(column) not in words.NO if self.word(column) else None


def options_of(row: Row) -> dict[str, Any]:
    """The keywords of `runcast.predict`."""
    cells = _Cells(row)
    device, layout = words.device(cells.text("device")), _layout(cells)
    options = {**_workload(cells), **layout, **_wiring(cells, device, layout), **_recipe(cells)}
    return {"on": device.name} | {name: value for name, value in options.items() if value is not None}


def _workload(cells: _Cells) -> dict[str, Any]:
    has_adapters = bool(cells.count("lora_rank"))
    targets = cells.text("lora_targets")
    return {
        "mode": "train",
        "batch": cells.count("micro_batch") or 1,
        "seq": cells.count("seq"),
        "dtype": words.dtype(cells.word("dtype")),
        "quantize": words.quantize(f"{cells.word('precision')} {cells.word('dtype')}", cells.word("quantize")),
        "attention": "eager" if cells.word("attention") in words.UNFUSED else None,
        "optimizer": words.optimizer(cells.word("optimizer")),
        "lora_rank": cells.count("lora_rank"),
        "lora_targets": targets if has_adapters and targets and not targets.lower().startswith("all") else None,
        "lora_dropout": cells.number("lora_dropout") if has_adapters else None,
    }


def _layout(cells: _Cells) -> dict[str, Any]:
    axes = {axis: cells.count(axis) or 1 for axis in ("tp", "cp", "pp")}
    dp = cells.count("dp") or max(1, (cells.count("gpus") or 1) // prod(axes.values()))
    replicas, shard, shard_group = dp * axes["cp"], words.shard(cells.word("sharding")), cells.count("shard_group")
    if words.is_hybrid(cells.word("sharding")) and not shard_group:
        shard_group = max(1, (cells.count("gpus_per_node") or 8) // axes["tp"])
    if replicas == 1 and shard in ("zero1", "fsdp"):
        shard = "none"
    return {
        **axes,
        "dp": dp,
        "ep": cells.count("ep"),
        "accumulate": cells.count("grad_accumulation"),
        "virtual_stages": cells.count("virtual_stages") if axes["pp"] > 1 else None,
        "shard": shard,
        "shard_group": shard_group if shard != "none" and (shard_group or replicas) < replicas else None,
    }


def _wiring(cells: _Cells, device: words.Device, layout: dict[str, Any]) -> dict[str, Any]:
    per_node, link = cells.count("gpus_per_node"), cells.word("interconnect")
    gpus = prod(layout[axis] for axis in ("tp", "cp", "dp", "pp"))
    wiring: dict[str, Any] = {"gpus_per_node": per_node if gpus > 1 else None}
    if rate := cells.number("node_network_gb_s"):
        wiring["network"] = f"{rate}GB/s"
    elif link in ("ethernet", "tcp"):
        wiring["network"] = "ethernet"
    if link.startswith("pcie") and not device.link.startswith("pcie"):
        wiring["interconnect"] = link if link in ("pcie3", "pcie4", "pcie5") else "pcie5"
    return wiring


def _recipe(cells: _Cells) -> dict[str, Any]:
    attention, kernels, reduced = cells.word("attention"), cells.word("kernels"), cells.word("gradient_reduce_dtype")
    has_own_kernels = kernels not in ("", "stock", "liger", *words.NO)
    chunked = cells.switch("chunked_loss")
    loss_kernel = "fused" if kernels == "fused" else "chunked" if has_own_kernels else None
    return {
        "engine": "compiled" if cells.switch("compiled") else "eager",
        "framework": words.framework(cells.word("framework"), cells.word("series"), has_recipes=cells.has("recipe")),
        "master_weights": cells.word("dtype").startswith("master") if cells.word("dtype") else None,
        "fp32_gradients": "32" in reduced if reduced else None,
        "flash_attention": attention not in (*words.UNFUSED, "sdpa") if attention else None,
        "attention_library": words.attention_library(attention),
        "recompute": words.recompute(cells.word("checkpointing")),
        "recompute_modules": words.modules(cells.word("recomputed")),
        "sequence_parallel": cells.switch("sequence_parallel"),
        "optimizer_in_backward": cells.switch("optimizer_in_backward"),
        "liger": kernels == "liger" or None,
        "fused_kernels": has_own_kernels or None,
        "loss_kernel": loss_kernel if chunked is None else "chunked" if chunked else "plain",
        "cuda_graphs": words.cuda_graphs(cells.word("cuda_graph_kind") or cells.word("cuda_graphs")),
        "dispatcher": words.dispatcher(cells.word("dispatcher")),
        # A table that names its kernels for GPTQ has AutoGPTQ's Triton ones. Left alone, it trains with none.
        "unpack_with_operators": (cells.word("quantize").startswith("gptq") and not kernels) or None,
        # Adapters have the stated type of the weights, unless the table tells of autocast beside it.
        "adapter_casts": None if cells.has("autocast") or "amp" in cells.word("dtype") else False,
        **_offloading(cells),
    }


def _offloading(cells: _Cells) -> dict[str, Any]:
    stated = cells.word("offload")
    in_sharding = "offload" in cells.word("sharding")
    activations = cells.switch("activation_offload") or "activation" in stated
    optimizer = cells.switch("optimizer_offload") or in_sharding or stated not in ("", "activations", *words.NO)
    return {
        "offload": ("both" if activations else "optimizer") if optimizer else "activations" if activations else None,
        "offload_parameters": cells.switch("parameter_offload") or "param" in stated or None,
    }


class Predictor:
    def __init__(self, configs: dict[str, Any], beside: Path, cache: Path) -> None:
        self._profiles = KeptProfiles(configs, cache)

    def profile(self, row: Row) -> Any:
        """What `runcast.predict` would trace for the row. Many rows share it."""
        model, options = _Cells(row).text("model"), options_of(row)
        (job,) = parse_jobs(self._profiles.config_file(model, options.get("seq")), options.pop("on"), options)
        return self._profiles.profile(model, job.traced_workload)

    def __call__(self, row: Row) -> dict[str, float]:
        found = runcast.predict(self.profile(row), **options_of(row))
        return {
            "step_ms": found.seconds * 1e3,
            "step_low_ms": found.low_seconds * 1e3,
            "step_high_ms": found.high_seconds * 1e3,
            "tokens_per_s_per_gpu": found.tokens_per_second / found.layout.devices,
            "peak_allocated_gib": found.peak_memory_bytes / 2**30,
            "peak_reserved_gib": found.reserved_memory_bytes / 2**30,
            "oom": int(not found.fits),
        }
