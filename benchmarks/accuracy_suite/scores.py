"""The lines of the accuracy table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np

from runcast.hardware.catalogue import find_device
from runcast.views.terminal.console import show, table

from .cases import DEFAULT_NORMS, PIPEWEAVE_AS_VLLM, REPEATED, Case
from .intervals import inside_interval
from .outcomes import FAMILY_OUT, GPU_OUT, OPERATORS_ONLY, SCALED, Outcome

WORST_LISTED = 3


@dataclass(frozen=True)
class Line:
    title: str
    table: str  # empty for all of them
    method: str = FAMILY_OUT
    baseline: str = "roofline"
    keep: Callable[[Case], bool] = lambda case: True

    def of(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        rows = [each for each in outcomes if each.method == self.method and self.keep(each.case)]
        return [o for o in rows if (o.case.table == self.table if self.table else o.case.table not in REPEATED)]


def _sound(case: Case) -> bool:
    return not case.anomalous


LINES = (
    Line("NeuSight NVIDIA, operator tables only", "neusight nvidia", OPERATORS_ONLY, "NeuSight"),
    Line("NeuSight NVIDIA", "neusight nvidia", baseline="NeuSight"),
    Line(
        "NeuSight NVIDIA, without Switch",
        "neusight nvidia",
        baseline="NeuSight",
        keep=lambda case: "switch" not in case.label,
    ),
    Line("NeuSight AMD", "neusight amd", baseline="NeuSight"),
    Line("NeuSight AMD, without anomalous rows", "neusight amd", baseline="NeuSight", keep=_sound),
    Line("NeuSight compiled", "neusight compiled", baseline="NeuSight"),
    Line("PipeWeave", "pipeweave", baseline="PipeWeave"),
    Line("PipeWeave, without anomalous rows", "pipeweave", baseline="PipeWeave", keep=_sound),
    Line("PipeWeave, GPU left out", "pipeweave", GPU_OUT, "PipeWeave"),
    Line("PipeWeave as vLLM", PIPEWEAVE_AS_VLLM, baseline="PipeWeave"),
    Line("PipeWeave as vLLM, without anomalous rows", PIPEWEAVE_AS_VLLM, baseline="PipeWeave", keep=_sound),
    Line("timm eager inference", "timm eager"),
    Line("timm eager, GPU left out", "timm eager", GPU_OUT),
    Line("timm eager, scaled from another GPU", "timm eager", SCALED, "datasheet ratio"),
    Line("timm eager, rebuilt with default norms", DEFAULT_NORMS),
    Line("timm eager, default norms, GPU left out", DEFAULT_NORMS, GPU_OUT),
    Line("timm training", "timm training"),
    Line("timm compiled", "timm compiled"),
    Line("timm compiled, GPU left out", "timm compiled", GPU_OUT),
    Line("EnergAIzer", "energaizer"),
    Line("EnergAIzer, without anomalous rows", "energaizer", keep=_sound),
    Line("torchvision at batch 12", "torchvision"),
    Line("All tables, without anomalous rows", "", baseline="", keep=_sound),
    Line("All tables, GPU left out", "", GPU_OUT, baseline="", keep=_sound),
)


def _baseline_error(outcomes: Sequence[Outcome]) -> float:
    """For scaled rows, the best of three ratios of datasheet figures: bandwidth, peak, and their geometric mean."""
    guesses = []
    for each in outcomes:
        if each.source is None:
            guesses.append([each.baseline_seconds / each.case.seconds])
            continue
        source, target = find_device(each.source.device), find_device(each.case.device)
        bandwidth = source.memory_bytes_per_second / target.memory_bytes_per_second
        peak = source.flops_per_second["fp16"] / target.flops_per_second["fp16"]
        guesses.append(
            [each.source.seconds * by / each.case.seconds for by in (bandwidth, peak, sqrt(bandwidth * peak))]
        )
    return float(np.abs(np.array(guesses) - 1).mean(axis=0).min())


def score(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    inside, scores = inside_interval(outcomes), []
    for line in LINES:
        if not (rows := line.of(outcomes)):
            continue
        errors = np.array([each.error for each in rows])
        judged = [inside[each] for each in rows if each in inside]
        worst = {each.case.label.split()[0]: each for each in sorted(rows, key=lambda each: each.error)}
        scores.append(
            {
                "title": line.title,
                "rows": len(rows),
                "mean_error": errors.mean(),
                "median_error": np.median(errors),
                "p90_error": np.quantile(errors, 0.9),
                "inside_interval": np.mean(judged) if judged else None,
                "baseline": line.baseline,
                "baseline_mean_error": _baseline_error(rows) if line.baseline else None,
                "worst": [
                    {"row": f"{each.case.device} {each.case.label}", "ratio": each.seconds / each.case.seconds}
                    for each in sorted(worst.values(), key=lambda each: -each.error)[:WORST_LISTED]
                ],
            }
        )
    return scores


def show_scores(scores: Sequence[dict[str, Any]]) -> None:
    figures = table("rows", ">n", ">mean", ">median", ">p90", ">inside", ">peer", "", title="Absolute error")
    worst = table("rows", "worst, one for each model", ">predicted / measured", title="Worst rows")
    for line in scores:
        shares = ("mean_error", "median_error", "p90_error", "inside_interval", "baseline_mean_error")
        cells = ["-" if line[key] is None else f"{line[key]:.1%}" for key in shares]
        figures.add_row(line["title"], str(line["rows"]), *cells, line["baseline"])
        for position, row in enumerate(line["worst"]):
            worst.add_row("" if position else line["title"], row["row"], f"{row['ratio']:.2f}")
    show(figures, "", worst)
