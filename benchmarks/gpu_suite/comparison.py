"""The shipped model's time and memory against what was measured."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import mean, median
from typing import Any

import runcast
from gpu_suite.script_runs import SCRIPT
from runcast.views.terminal.console import note, show, table


def kind_of(row: dict[str, Any]) -> str:
    options = row["options"]
    if options.get("lora_rank") or options.get("mode") == "generate":
        return "LoRA" if options.get("lora_rank") else "generation"
    return f"{'text' if 'seq' in options else 'vision'}, {options.get('mode', 'forward')}"


def _lines(path: Path) -> list[dict[str, Any]]:
    """A line that was cut short has no end."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def compare(folder: Path, on: str | None) -> bool:
    """False if a model failed, or if there is nothing to compare."""
    rows = _lines(folder / "models.jsonl")
    on = on or next((row["device"] for row in rows), None)
    found = []
    for row in rows:
        label = " ".join(map(str, [row["model"], *row["options"].values()]))
        if "samples_seconds" not in row:
            note(f"NOT RUN: {label}: {row['error']}")
            continue
        predicted = runcast.predict(row["model"], on=on, **row["options"])
        found.append((kind_of(row), label, predicted, median(row["samples_seconds"]), row.get("peak_bytes")))
    scripts = _lines(folder / "scripts.jsonl")
    for row in scripts:
        try:
            if "error" in row:
                raise runcast.RuncastError(row["error"])
            predicted = runcast.run(SCRIPT, row["arguments"].split(), on=on or row["device"])
        except runcast.RuncastError as error:
            note(f"NOT RUN: {row['arguments']}: {error}")
            continue
        kind = "scripts, compiled" if "--compile" in row["arguments"] else "scripts, eager"
        found.append((kind, row["arguments"], predicted, row["seconds"], row["peak_bytes"]))
    complete = len(found) == len(rows) + len(scripts)
    if on and (folder / "script-profile.json").exists() and (real := _lines(folder / "script.out")):
        predicted = runcast.predict(folder / "script-profile.json", on=on)
        found.append(("scripts, eager", "train_script.py", predicted, real[-1]["seconds"], real[-1]["peak_bytes"]))
    each = table("workload", ">measured, ms", ">time", ">memory", title="Predicted / measured")
    errors = defaultdict(list)
    for kind, label, predicted, seconds, peak_bytes in found:
        time, memory = predicted.seconds / seconds, peak_bytes and predicted.peak_memory_bytes / peak_bytes
        for name in (kind, "all"):
            errors[name].append((abs(time - 1), predicted.low_seconds <= seconds <= predicted.high_seconds, memory))
        each.add_row(label, f"{seconds * 1e3:.1f}", f"{time:.2f}", f"{memory:.2f}" if memory else "-")
    summary = table("runs", ">n", ">time, mean", ">worst", ">inside", ">memory, mean", ">worst")
    for kind, alike in sorted(errors.items()):
        times, inside, ratios = zip(*alike, strict=True)
        memories = [abs(ratio - 1) for ratio in ratios if ratio]
        shares = (mean(times), max(times), mean(inside), *((mean(memories), max(memories)) if memories else ()))
        summary.add_row(kind, str(len(alike)), *(f"{share:.1%}" for share in shares))
    show(each, "", summary)
    return bool(found) and complete
