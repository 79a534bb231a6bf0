"""The rows of the end-to-end tables, each with the workload that rebuilds it."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runcast.base.files.documents import read_json
from runcast.base.files.tables import Row, read_table

FOLDS = 5
# These repeat other tables' rows, to show what rests on a setting that was inferred. No fit or interval has them.
DEFAULT_NORMS, PIPEWEAVE_AS_VLLM = "timm default norms", "pipeweave as vllm"
REPEATED = (DEFAULT_NORMS, PIPEWEAVE_AS_VLLM)


@dataclass(frozen=True)
class Workload:
    """`model` is a name for runcast.profile, "torchvision:NAME", timm's "reparameterized:NAME", or a config as JSON."""

    model: str
    options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Case:
    table: str
    label: str
    device: str
    fold: int
    workload: Workload
    batch: int
    seconds: float
    weight: float  # in the fit: how many independent measurements it is worth
    engine: str = "eager"
    tp: int = 1
    clock_mhz: float | None = None
    published_seconds: float | None = None
    phase_seconds: tuple[tuple[str, float], ...] = ()
    copy_seconds: float = 0.0  # the part of `seconds` that is no part of the model
    software: str = ""
    anomalous: bool = False  # at odds with its own table: scored with and without, and never fitted


def _workload(model: str | dict[str, Any], **options: Any) -> Workload:
    given = tuple(sorted((name, value) for name, value in options.items() if value is not None))
    return Workload(model if isinstance(model, str) else json.dumps(model, sort_keys=True), given)


# A family is a transformers model type, or a family of timm's. It has the same fold in every table.
_FOLD_OF_TYPE = {"bert": 0, "gpt2": 1, "opt": 2, "qwen2": 3, "qwen3": 0, "llama": 4, "switch_transformers": 4}
_TIMM_RELATIVES = {
    "densenet": "densenet121",
    "mnasnet": "mnasnet_100",
    "mobilenet": "mobilenetv2_140",
    "mobilevit": "mobilevitv2_075",
    "resnet": "resnet33ts",
    "resnext": "resnext50_32x4d",
    "wide": "wide_resnet50_2",
    "vgg": "vgg19",
    "vit": "flexivit_large",
    "shufflenet": "ghostnet_100",
    "squeezenet": "inception_v3",
}

# EnergAIzer ships no configs. These are the public checkpoints' figures, where they differ from the class's defaults.
_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
_ENERGAIZER_CONFIGS: dict[str, dict[str, Any]] = {
    "bertmodel_large": {"model_type": "bert", **_LARGE},
    "vitmodel_large": {"model_type": "vit", **_LARGE},
    "gpt2model_gpt2": {"model_type": "gpt2"},
    "mobilevitmodel_small": {"model_type": "mobilevit"},
    "optmodel_opt-1p3b": {
        "model_type": "opt",
        **{"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 32, "ffn_dim": 8192},
    },
    "qwen2model_qwen2-1p5b": {
        "model_type": "qwen2",
        **{"hidden_size": 1536, "num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2},
        "intermediate_size": 8960,
    },
}
# The torchvision table times the copy of its input from pageable memory, which runcast does not predict.
_COPY_BYTES_PER_SECOND = 4e9
# PipeWeave's one card of this name reaches 24% of its peak, where the table's other single GPUs reach 66 to 94%.
_THROTTLED = ("rtx-6000-ada",)


def read_cases(data: Path) -> list[Case]:
    scored = read_table(data / "timm/scored_models.csv", ["model", "fold"])
    folds = {row.text("model"): int(row.number("fold")) % FOLDS for row in scored}
    readers = (
        _neusight(data),
        _pipeweave(data),
        _timm(data, folds),
        _energaizer(data, folds),
        _torchvision(data, folds),
    )
    return [case for reader in readers for case in reader]


def _rows(path: Path) -> Iterator[Row]:
    return read_table(path, ["device", "model"])


def _whole(row: Row, column: str) -> int | None:
    return int(row.number(column)) if row.text(column) else None


def _seconds(row: Row, column: str) -> float | None:
    return row.number(column) / 1e3 if row.text(column) else None


def _relative_fold(model: str, folds: dict[str, int]) -> int:
    return next(folds[relative] for start, relative in _TIMM_RELATIVES.items() if model.startswith(start))


def _neusight(data: Path) -> Iterator[Case]:
    configs = read_json(data / "neusight/model_configs.json")
    for name in ("e2e.csv", "e2e_compiled_and_distributed.csv"):
        for row in _rows(data / "neusight" / name):
            if row.text("variant") not in ("", "compiled"):  # Megatron's models and layouts are not described
                continue
            config, train, device = configs[row.text("model")], row.text("mode") == "train", row.text("device")
            kind = config["model_type"]
            task = {"bert": "pretraining" if train else "sequence-classification", "switch_transformers": "seq2seq-lm"}
            options = {"mode": "train", "optimizer": "none"} if train else {}
            options |= {"task": task.get(kind, "causal-lm"), "attention": "eager", "dtype": "fp32"}
            table = "compiled" if row.text("variant") else "amd" if device.startswith("mi") else "nvidia"
            yield Case(
                table=f"neusight {table}",
                label=f"{row.text('model')} {row.text('mode')} {row.text('batch')}x{row.text('seq')}",
                device=device,
                fold=_FOLD_OF_TYPE[kind],
                workload=_workload(config, seq=_whole(row, "seq"), **options),
                batch=int(row.number("batch")),
                seconds=row.number("measured_ms") / 1e3,
                weight=2,
                engine=row.text("variant") or "eager",
                published_seconds=_seconds(row, "neusight_ms"),
                anomalous=train and row.number("measured_fwd_ms") > row.number("measured_bwd_ms"),
            )


def _pipeweave(data: Path) -> Iterator[Case]:
    configs = read_json(data / "pipeweave/model_configs.json")
    prompts: dict[str, list[int]] = {}
    for row in read_table(data / "pipeweave/workloads.csv", ["workload", "prompt_len"]):
        prompts.setdefault(row.text("workload"), []).append(int(row.number("prompt_len")))
    for row in _rows(data / "pipeweave/e2e.csv"):
        config, lengths = configs[row.text("model")], tuple(prompts[row.text("workload")])
        total, prefill = row.number("measured_total_ms") / 1e3, row.number("measured_prefill_ms") / 1e3
        published = _seconds(row, "pipeweave_total_ms")
        case = Case(
            table="pipeweave" if published else "pipeweave unpublished",
            label=f"{row.text('model')} {row.text('workload')} tp{row.text('tp')}",
            device=row.text("device"),
            fold=_FOLD_OF_TYPE[config["model_type"]],
            workload=_workload(
                config, mode="generate", seq=lengths, new_tokens=_whole(row, "output_len"), dtype="bf16"
            ),
            batch=len(lengths),
            seconds=total,
            weight=2,
            engine="sglang",  # the records look like those of its single-batch benchmark
            tp=int(row.number("tp")),
            published_seconds=published,
            phase_seconds=(("prefill", prefill), ("decode", total - prefill)),
            anomalous=row.text("device") in _THROTTLED,
        )
        yield case
        if published:
            yield replace(case, table=PIPEWEAVE_AS_VLLM, engine="serving", weight=0)


def _is_scored(row: Row) -> bool:
    """The bf16 rows repeat compiled fp16 ones on one GPU, and would take half as long again to trace."""
    recent = tuple(map(int, row.text("torch").split(".")[:2])) >= (2, 4)
    return row.text("dtype") == "amp_fp16" and (recent or row.text("mode") == "train")


def _timm(data: Path, folds: dict[str, int]) -> Iterator[Case]:
    rows = [row for row in _rows(data / "timm/e2e.csv") if row.text("model") in folds and _is_scored(row)]
    params: dict[tuple[str, str], float] = {}
    for row in rows:
        key = row.text("model"), row.text("image_size")
        params[key] = max(params.get(key, 0), row.number("params_m"))
    for row in rows:
        model, train, compiled = row.text("model"), row.text("mode") == "train", row.text("compiled") == "1"
        # The newer runs folded a model's branches and norms first, if it can do that, which shows in its size.
        folded = row.text("torch") == "2.9.1" and row.number("params_m") < params[model, row.text("image_size")]
        folded |= model.startswith("ghostnetv3")  # it has no older rows to compare with
        source = "reparameterized" if folded else "timm"
        # The training rows are from PyTorch 1.12, which had no fused attention.
        # The inference rows' times show that timm's own norms stayed in half precision, as with its --fast-norm.
        options = {"mode": "train", "optimizer": "sgd", "attention": "eager"} if train else {"fast_norm": True}
        options |= {"dtype": row.text("dtype").replace("_", "-"), "image_size": _whole(row, "image_size")}
        workload = _workload(f"{source}:{model}", channels_last=row.text("layout") == "nhwc", **options)
        # Half of the workloads are enough to fit on, and take half as long. All are scored.
        fitted = zlib.crc32(f"{workload} {compiled}".encode()) % 1000 < 500
        weight = 0.3 if compiled else 0.6 if train else 0.4
        case = Case(
            table="timm training" if train else "timm compiled" if compiled else "timm eager",
            label=f"{model} {row.text('image_size')}px {row.text('layout')} {options['dtype']} x{row.text('batch')}",
            device=row.text("device"),
            fold=folds[model],
            workload=workload,
            batch=int(row.number("batch")),
            seconds=row.number("measured_ms") / 1e3,
            weight=weight if fitted else 0,
            engine="compiled" if compiled else "eager",
            software=f"torch {row.text('torch')}",
        )
        yield case
        if case.table == "timm eager":
            plain = tuple(option for option in workload.options if option[0] != "fast_norm")
            yield replace(case, table=DEFAULT_NORMS, workload=replace(workload, options=plain), weight=0)


def _energaizer(data: Path, folds: dict[str, int]) -> Iterator[Case]:
    rows = list(_rows(data / "energaizer/e2e.csv"))
    for row in rows:
        model, seq, dtype = row.text("model"), _whole(row, "seq"), row.text("dtype")
        if config := _ENERGAIZER_CONFIGS.get(model):
            # Where a row is given both with and without "eager", the times agree.
            workload = _workload(config, task="base", attention="eager", seq=seq, dtype=dtype)
        else:
            workload = _workload(f"torchvision:{model}", dtype=dtype)
        clock = row.number("locked_clock_mhz")
        yield Case(
            table="energaizer",
            label=f"{model} {dtype} {row.text('batch')}x{seq or 'image'} at {clock:.0f} MHz",
            device=row.text("device"),
            fold=_FOLD_OF_TYPE[config["model_type"]] if config and seq else _relative_fold(model, folds),
            workload=workload,
            batch=int(row.number("batch")),
            seconds=row.number("measured_ms") / 1e3,
            weight=0.15 if row.text("series") == "dvfs" else 0.4,
            clock_mhz=clock,
            anomalous=any(_contradicts(other, row) for other in rows),
        )


def _contradicts(small: Row, large: Row) -> bool:
    """Whether less of the same work took half as long again, as when the larger run was cut short."""
    if any(small.text(column) != large.text(column) for column in ("device", "model", "dtype", "locked_clock_mhz")):
        return False
    less = all((_whole(small, column) or 0) <= (_whole(large, column) or 0) for column in ("batch", "seq"))
    return less and small.number("measured_ms") > 1.5 * large.number("measured_ms")


def _torchvision(data: Path, folds: dict[str, int]) -> Iterator[Case]:
    for row in _rows(data / "pytorch-gpu-benchmark/e2e.csv"):
        model, dtype, batch = row.text("model"), row.text("dtype"), int(row.number("batch"))
        options = {"mode": "train", "optimizer": "none"} if row.text("mode") == "train" else {}
        input_bytes = batch * 3 * row.number("image_size") ** 2 * (2 if dtype == "fp16" else 4)
        yield Case(
            table="torchvision",
            label=f"{model} {row.text('mode')} {dtype}",
            device=row.text("device"),
            fold=_relative_fold(model, folds),
            workload=_workload(f"torchvision:{model}", dtype=dtype, **options),
            batch=batch,
            seconds=row.number("measured_ms") / 1e3,
            weight=0.2,
            copy_seconds=input_bytes / _COPY_BYTES_PER_SECOND,
        )
