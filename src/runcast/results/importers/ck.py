"""Collective Knowledge: points of an experiment folder, crowd records, and platform descriptions."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from runcast.base.errors import RuncastError
from runcast.results.benchmark_record import Record
from runcast.results.importers.base import (
    Importer,
    PendingRecord,
    beside,
    build,
    count,
    listed,
    number,
    optional_number,
    section,
    text,
)

_POINT = re.compile(r"ckp-(\w+?)(?:\.0001|(\.\d{4}))\.json")


class _Timing(NamedTuple):
    key: str
    what: str
    options: dict[str, str]  # of the workload

    @property
    def unit_seconds(self) -> float:
        return 1e-3 if self.key.endswith("_ms") else 1.0


_FORWARD, _TRAIN = {"mode": "forward"}, {"mode": "train", "optimizer": "none"}
# The first of these that a run has is its time.
_TIMINGS = (
    _Timing("time_fw_s", "the forward pass of one batch", _FORWARD),
    _Timing("prediction_time_avg_s", "the mean prediction, without set-up or image loading", _FORWARD),
    _Timing("time_fwbw_s", "the forward and backward pass of one batch", _TRAIN),
    _Timing("time_fwbw_ms", "the forward and backward pass of one batch", _TRAIN),
    _Timing("execution_time", "what the program gave as its execution time", _FORWARD),
)
_UNTIMED = _Timing("", "", {})
_NETWORKS = re.compile(r"(resnet|vgg|densenet)[\s_-]?(\d+)|(alexnet|googlenet|squeezenet|overfeat|mobilenet(?:.?v\d)?)")
_ON_GPU = re.compile(r"gpu|cuda|opencl")
_IDENTIFYING = re.compile(r"HOST|PORT|USER|SERIAL|KEY|TOKEN|PASS|_ID$", re.IGNORECASE)


def _is_run(document: Any) -> bool:
    return isinstance(document, dict) and (
        "characteristics_list" in document or (bool(section(document, "characteristics")) and "choices" in document)
    )


def _recognises(document: Any, path: Path) -> bool:
    first = document[0] if isinstance(document, list) and document else document
    return _is_run(first) or _POINT.fullmatch(path.name) is not None


def _rows(document: Any, path: Path) -> Iterator[PendingRecord]:
    points = listed(document if isinstance(document, list) else [document], "a CK result")
    for index, point in enumerate(points, 1):
        yield f"entry {index}" if len(points) > 1 else "", partial(_record, point, path)


def _record(point: dict[str, Any], path: Path) -> Record:
    name = _POINT.fullmatch(path.name)
    entry = beside(path.parent / ".cm" / "meta.json") if name else {}
    meta = section(entry, "meta") | section(point, "meta")
    choices, env = section(point, "choices"), section(point, "choices", "env")
    repetitions = listed(point.get("characteristics_list", [point.get("characteristics")]), "characteristics_list")
    runs = [section(repetition, "run") for repetition in repetitions]
    state = section(point, "state") | section(point, "pipeline_state")
    good = [] if state.get("fail") == "yes" else [run for run in runs if _succeeded(run)]
    failed = not good
    timing = _UNTIMED if failed else _timing(good[0])
    samples = [number(run.get(timing.key), timing.key) * timing.unit_seconds for run in good]
    first = runs[0] if runs else {}
    design = text(
        meta.get("model_design_name"), meta.get("nn_type"), meta.get("dataset_uoa"), choices.get("dataset_uoa")
    )
    host = _host(meta, section(point, "features", "platform"))
    flat = beside(path.with_name(f"ckp-{name[1]}.flat.json")) if name else {}
    expected = optional_number(flat.get(f"##characteristics#run#{timing.key}#exp"))
    return build(
        source="ck",
        source_id=name[1] + (name[2] or "") if name else "",
        model=_model(design, env) or text(choices.get("data_uoa")) or "unknown",
        device=_device(meta, choices, host),
        status="failed" if failed else "ok",
        error=text(state.get("fail_reason"), first.get("fail_reason"), "no repetition succeeded") if failed else "",
        timed="" if failed else f"{timing.what} (CK's {timing.key}), one sample per run of the program",
        measured_at=text(meta.get("timestamp"), section(entry, "added").get("iso_datetime")),
        options={
            **timing.options,
            "batch": count(*_settings("BATCH_SIZE", env, section(meta, "echoices"), first)),
            "dtype": text(meta.get("model_precision"))[:64],
            "image_size": count(*_settings("MOBILENET_RESOLUTION", env)),
        },
        choices=_choices(meta, choices, env),
        host=host,
        versions=_versions(meta),
        samples_seconds=samples,
        samples_per_process=[1] * len(samples),
        reported={
            "ck_expected_seconds": expected and expected * timing.unit_seconds,
            "memory_bytes": optional_number(first.get("memory_bytes")),
        },
        layers=[] if failed else _layers(good[0]),
        details={"design": design, **{k: text(meta.get(k)) for k in ("cpu_uid", "os_uid", "platform_uid")}},
        notes=_notes(runs, good, meta),
    )


def _succeeded(run: dict[str, Any]) -> bool:
    return bool(run) and run.get("run_success", "yes") in ("yes", True) and run.get("return_code") in (None, 0, "0")


def _timing(run: dict[str, Any]) -> _Timing:
    for timing in _TIMINGS:
        if timing.key in run:
            return timing
    raise RuncastError(f"the run has none of {', '.join(timing.key for timing in _TIMINGS)}.")


def _choices(meta: dict[str, Any], choices: dict[str, Any], env: dict[str, Any]) -> dict[str, Any]:
    return {
        "threads": count(*_settings("OMP_NUM_THREADS", env), *_settings("OPENBLAS_NUM_THREADS", env)),
        "library": text(meta.get("library_name"), meta.get("dnn_engine_name")),
        "command": text(choices.get("cmd_key")),
        "settings": {name: optional_number(value) for name, value in env.items() if not _IDENTIFYING.search(name)},
    }


def _notes(runs: list[dict[str, Any]], timed_runs: list[dict[str, Any]], meta: dict[str, Any]) -> list[str]:
    notes = []
    if timed_runs and len(timed_runs) < len(runs):
        notes.append(f"{len(runs) - len(timed_runs)} failed repetitions are left out.")
    if not meta:
        notes.append("The entry's .cm/meta.json was not found, so the model and library may be unknown.")
    if timed_runs and timed_runs[0].get("per_layer_info"):
        notes.append("The layer times are those of the first repetition.")
    return notes


def _settings(ending: str, *tables: dict[str, Any]) -> list[Any]:
    """Programs put their own prefix on a setting, as in CK_CAFFE_BATCH_SIZE."""
    return [value for table in tables for key, value in table.items() if key.upper().endswith(ending)]


def _model(design: str, env: dict[str, Any]) -> str:
    if (network := _NETWORKS.search(design.casefold())) is None:
        return design
    widths = [optional_number(value) for key, value in env.items() if "MOBILENET" in key and "MULTIPLIER" in key]
    size = count(*_settings("MOBILENET_RESOLUTION", env))
    shape = f"-{widths[0]}-{size}" if "mobilenet" in network[0] and widths and widths[0] and size else ""
    return "".join(part for part in network.groups() if part) + shape


def _host(meta: dict[str, Any], features: dict[str, Any]) -> dict[str, Any]:
    """The entry's names come first: for a remote target, `features` describes the machine that drove it."""
    cpu = text(meta.get("cpu_name"), section(features, "cpu").get("name"))
    same = cpu == text(section(features, "cpu").get("name"))
    return {
        "cpu": {"name": cpu, "threads": count(section(features, "cpu").get("num_proc")) if same else None},
        "gpus": [{"name": name} for name in [text(meta.get("gpgpu_name"), meta.get("gpu_name"))] if name],
        "os": text(meta.get("os_name"), section(features, "os").get("name")),
        "platform": text(meta.get("plat_name"), section(features, "platform").get("name")),
    }


def _device(meta: dict[str, Any], choices: dict[str, Any], host: dict[str, Any]) -> str:
    """What ran the workload. `gpu_name` alone is only the machine's display adapter."""
    command = text(choices.get("cmd_key"), meta.get("cmd_key")).casefold()
    # CK writes a board as "vendor (model)".
    board = re.sub(r"^(.+?) \((\1.*)\)$", r"\2", host["platform"])
    if "cpu" not in command and (text(meta.get("gpgpu_name")) or _ON_GPU.search(command)):
        return text(meta.get("gpgpu_name"), meta.get("gpu_name")) or f"{board} GPU".strip()
    if board and meta.get("platform_species") in ("embedded", "fpga"):
        return ", ".join(filter(None, [board, text(meta.get("farm"))]))
    return text(host["cpu"]["name"], board) or "unknown"


def _versions(meta: dict[str, Any]) -> dict[str, str]:
    packages = section(meta, "xdeps") | section(meta, "deps_summary")
    found = {name: text(section(p).get("version"), section(p).get("ver")) for name, p in packages.items()}
    return {name: text(version) for name, version in section(meta, "xversions").items() if name not in found} | found


def _layers(run: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {
            "name": text(layer.get("label"), layer.get("index")),
            "direction": text(layer.get("direction")),
            "seconds": number(layer["time_s"], "a layer's time_s")
            if "time_s" in layer
            else number(layer.get("time_ms"), "a layer's time_ms") / 1e3,
        }
        for layer in listed(run.get("per_layer_info", []), "per_layer_info")
    ]


def _is_platform(document: Any, path: Path) -> bool:
    features = section(document, "features")
    return path.name == "meta.json" and bool(features) and (path.parent.name == ".cm" or "name" in features)


def _platform(document: Any, path: Path) -> Record:
    features = section(document, "features")
    info = beside(path.with_name("info.json"))
    folders = [folder.name for folder in path.parents[1:3]] + ["", ""]
    kind = text(info.get("backup_module_uoa"), folders[1].startswith("platform") and folders[1], "platform")
    if not (name := text(features.get("name"), info.get("data_name"))):
        raise RuncastError("the platform entry has no name.")
    hosts = {"platform.cpu": {"cpu": {"name": name}}, "platform.os": {"os": name}, "platform": {"platform": name}}
    facts = ("vendor", "model", "sub_name", "num_proc", "cpu_features", "abi", "bits", "name_short")
    return build(
        source="ck",
        source_id=text(info.get("backup_data_uid"), folders[1] == kind and folders[0]),
        model=kind,
        device=name,
        status="description",
        host=hosts.get(kind, {"gpus": [{"name": name}]} if "gpu" in kind else {}),
        details={fact: text(features.get(fact)) for fact in facts},
        notes=["CK shares this entry among all machines of that name, so its details may not describe a given one."],
    )


RUNS = Importer(_recognises, _rows)
PLATFORMS = Importer(_is_platform, lambda document, path: [("", partial(_platform, document, path))])
