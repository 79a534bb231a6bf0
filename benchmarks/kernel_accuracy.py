"""How well the cost model predicts published timings of today's kernels.

    python benchmarks/kernel_accuracy.py DATA_DIR
    python benchmarks/kernel_accuracy.py DATA_DIR --write

Each row is scored by a fit without its GPU's whole architecture, and by one without its table's whole origin.
docs/accuracy.md has the method.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from kernel_suite.sweeps import Sweeps
from kernel_suite.tables import read_all

from runcast import RuncastError
from runcast.base import progress
from runcast.fit.kernel_tables import fit_known_architectures, fit_new_architectures, is_of_new_architecture
from runcast.fit.observations import evaluate
from runcast.step.costs.cost_model import Array
from runcast.step.costs.datasheet.parameters import (
    SHIPPED,
    Parameters,
    for_predicting,
    shipped_parameters,
    write_parameters,
)
from runcast.views.terminal.console import note, show, show_json, table

LEFT_OUT: dict[str, Callable[[Sweeps], str]] = {
    "architecture": lambda sweeps: sweeps.seen.device.architecture,
    "origin": lambda sweeps: sweeps.origin,
}
# The slow first half of the fit, by the observations that it saw. Leaving out rows of AMD's does not change it.
_SHARED_FITS: dict[tuple[int, ...], Parameters] = {}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="the folder that holds kernels/, gpu/ and traces/")
    parser.add_argument("--write", action="store_true", help="only fit on all rows, and write the shipped parameters")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def fitted_on(sweeps: Sequence[Sweeps]) -> Parameters:
    observations = [each.seen for each in sweeps]
    known = tuple(id(seen) for seen in observations if not is_of_new_architecture(seen))
    if known not in _SHARED_FITS:
        _SHARED_FITS[known] = fit_known_architectures(observations, shipped_parameters())
    return fit_new_architectures(observations, _SHARED_FITS[known])


def ratios(sweeps: Sweeps, parameters: Parameters) -> Array:
    """Predicted over measured."""
    return evaluate(sweeps.seen, parameters).seconds / sweeps.seen.seconds


def left_out_ratios(everything: Sequence[Sweeps], group_of: Callable[[Sweeps], str]) -> list[Array]:
    groups = sorted({group_of(each) for each in everything})
    without = {group: fitted_on([each for each in everything if group_of(each) != group]) for group in groups}
    return [ratios(each, without[group_of(each)]) for each in everything]


def score(everything: Sequence[Sweeps]) -> list[dict[str, Any]]:
    """A line for each kind of kernel and each vendor, and one for all of a vendor's rows."""
    fitted = fitted_on(everything)
    by_method = {"fitted": [ratios(each, fitted) for each in everything]}
    by_method |= {name: left_out_ratios(everything, group_of) for name, group_of in LEFT_OUT.items()}
    lines: dict[tuple[str, str], list[Array]] = defaultdict(list)
    for sweeps, *of_methods in zip(everything, *by_method.values(), strict=True):
        for label, row in zip(sweeps.labels, np.transpose(of_methods), strict=True):
            lines[sweeps.seen.device.vendor, label].append(row)
            lines[sweeps.seen.device.vendor, "~all"].append(row)
    scores = []
    for (vendor, label), rows in sorted(lines.items()):
        errors = np.abs(np.transpose(rows) - 1)
        figures = {
            method: {"mean_error": each.mean(), "median_error": np.median(each)}
            for method, each in zip(by_method, errors, strict=True)
        }
        scores.append({"vendor": vendor, "kernel": label.removeprefix("~"), "rows": len(rows), **figures})
    return scores


def show_scores(scores: Sequence[dict[str, Any]]) -> None:
    headers = (">fitted", *(f">{name} left out" for name in LEFT_OUT))
    figures = table("vendor", "kernel", ">rows", *headers, title="Absolute error: mean, median")
    for line in scores:
        cells = ("{mean_error:.0%}, {median_error:.0%}".format(**line[method]) for method in ("fitted", *LEFT_OUT))
        figures.add_row(line["vendor"], line["kernel"], str(line["rows"]), *cells)
    show(figures)


def run(arguments: argparse.Namespace) -> None:
    everything = read_all(arguments.data)
    if arguments.write:
        write_parameters(for_predicting(fitted_on(everything)), SHIPPED)
    else:
        (show_json if arguments.json else show_scores)(score(everything))


if __name__ == "__main__":
    progress.shown.set(True)
    try:
        run(parse_arguments())
    except RuncastError as error:
        note(f"error: {error}")
        sys.exit(2)
