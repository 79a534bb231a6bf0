"""The figures of docs/accuracy.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import MultipleLocator, PercentFormatter

from .outcomes import FAMILY_OUT, Outcome

_OURS, _PEER = "#1f6fb2", "#b9b9b9"
_PANELS = {
    "NeuSight": ("neusight nvidia", "neusight amd"),
    "PipeWeave": ("pipeweave",),
    "timm eager inference": ("timm eager",),
    "timm compiled": ("timm compiled",),
    "timm training": ("timm training",),
    "EnergAIzer and torchvision": ("energaizer", "torchvision"),
}


def draw(outcomes: Sequence[Outcome], scores: Sequence[dict[str, Any]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    plt.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    _scatter(outcomes).savefig(folder / "accuracy-scatter.png", dpi=100)
    published = [line for line in scores if line["baseline"] not in ("roofline", "")]
    _bars(published).savefig(folder / "accuracy-peers.png", dpi=100)


def _scatter(outcomes: Sequence[Outcome]) -> Any:
    figure, grid = plt.subplots(2, 3, figsize=(9, 6), layout="constrained")
    for axes, (title, tables) in zip(grid.flat, _PANELS.items(), strict=True):
        rows = [each for each in outcomes if each.method == FAMILY_OUT and each.case.table in tables]
        if not rows:
            continue
        measured, predicted = np.array([(each.case.seconds, each.seconds) for each in rows]).T * 1e3
        span = np.array([measured.min() / 1.5, measured.max() * 1.5])
        axes.fill_between(span, span * 0.9, span * 1.1, color=_PEER, linewidth=0)
        few = len(rows) < 100
        axes.scatter(measured, predicted, s=12 if few else 4, alpha=0.9 if few else 0.45, color=_OURS, linewidths=0)
        axes.set(title=title, xscale="log", yscale="log", xlim=span, ylim=span)
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    figure.supxlabel("measured, ms (the grey band is within 10%)")
    figure.supylabel("predicted with the model's family left out, ms")
    return figure


def _bars(scores: Sequence[dict[str, Any]]) -> Any:
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    places = np.arange(len(scores))
    ours = axes.barh(places - 0.2, [line["mean_error"] for line in scores], 0.4, color=_OURS)
    peers = axes.barh(places + 0.2, [line["baseline_mean_error"] for line in scores], 0.4, color=_PEER)
    axes.bar_label(ours, [f" runcast {line['mean_error']:.1%}" for line in scores], fontsize=8)
    axes.bar_label(peers, [f" {line['baseline']} {line['baseline_mean_error']:.1%}" for line in scores], fontsize=8)
    axes.set_yticks(places, [line["title"] for line in scores])
    axes.invert_yaxis()
    axes.margins(x=0.4)
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.xaxis.set_major_locator(MultipleLocator(0.05))
    axes.set_xlabel("mean absolute error")
    return figure
