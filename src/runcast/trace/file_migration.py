"""Bringing a profile of version 1 or 2 up to version 3, as it is read.

Version 2 only added keys, and a column at the end of a parameter's row, so one migration takes both.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

Document = dict[str, Any]

# These describe the old files, and so must not follow later changes to the trace or to its notes.
_OP_ROW = ("call", "module", "phase", "reads", "writes", "views", "module_calls", "recomputed", "first_call", "seconds")
_MARK_ROW = ("compiled", "stream", "line")
_STORAGE_ROW = ("size_bytes", "dtype", "role", "born", "freed", "batch_power", "token_power", "name")
_PARAMETER_ROW = ("name", "shape", "dtype", "trainable", "quantized")
_WINDOW_ROW = ("tokens", "chunked")
_PHASES = dict(enumerate(("forward", "backward", "optimizer", "encode", "prefill", "decode")))
_UPDATE_NOTE = re.compile(r"The update by (\w+) is priced operator by operator\.")
_CUDA_GRAPH_NOTES = ("The step is priced without its CUDA graph", "torch.compile's CUDA graphs are not counted")


def to_version_3(old: Document) -> Document:
    notes, probe, windows = old["notes"], old.get("probe"), old.get("windows") or {}
    return old | {
        "version": 3,
        "argument_order": _argument_order(old),
        "segments": [_segment(stage) for stage in old["stages"]],
        "probe": None if probe is None else [_segment(stage) for stage in probe],
        "parameters": _columns(_PARAMETER_ROW, map(_with_format, old["parameters"])),
        "windows": {path: dict(zip(_WINDOW_ROW, row, strict=False)) for path, row in windows.items()},
        "loop": _loop(old["loop"], old["calls"]) if old.get("loop") else None,
        "other_optimizers": [match[1] for match in map(_UPDATE_NOTE.fullmatch, notes) if match],
        "cuda_graphs": any(note.startswith(_CUDA_GRAPH_NOTES) for note in notes),
    }


def _argument_order(old: Document) -> list[str]:
    """The earliest files rely on the order of their keys."""
    if "argument_order" in old:
        return list(old["argument_order"])
    if next(iter(old)) != "format":
        raise ValueError("its keys were reordered, which loses the order of each call's arguments")
    return [" ".join(call["args"]) for call in old["calls"]]


def _columns(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> Document:
    columns = list(zip(*rows, strict=True)) or [()] * len(names)
    return dict(zip(names, columns, strict=True))


def _with_format(parameter: list[Any]) -> list[Any]:
    """The row of a parameter that is not quantised lacks the last column."""
    return [*parameter, ""] if len(parameter) == len(_PARAMETER_ROW) - 1 else parameter


def _segment(stage: Document) -> Document:
    ops = _columns(_OP_ROW, stage["ops"])
    ops["phase"] = [_PHASES[number] for number in ops["phase"]]
    if stage.get("marks"):
        ops |= _columns(_MARK_ROW, stage["marks"])
    return stage | {"ops": ops, "storages": _columns(_STORAGE_ROW, stage["storages"])}


def _loop(old: Document, calls: list[Document]) -> Document:
    devices, replicas = old.get("devices", 1), old.get("replicas", 1)
    layout = {
        "dp": replicas,
        "tp": devices // replicas,
        "accumulate": old.get("passes", 1),
        "shard": "fsdp" if replicas > 1 and _looks_like_fsdp(calls) else "none",
    }
    return old | {"layout": layout}


def _looks_like_fsdp(calls: list[Document]) -> bool:
    """These files do not say how the state was divided. FSDP gathers flat buffers, and reduces and scatters them."""
    on_flat_buffers = set()
    for call in calls:
        operand = call["args"].get("input") if call["name"] == "collective" else None
        if operand:
            first = operand[0] if isinstance(operand, list) else operand
            if len(first["shape"]) == 1:
                on_flat_buffers.add(call["args"]["kind"])
    return {"all_gather", "reduce_scatter"} <= on_flat_buffers
