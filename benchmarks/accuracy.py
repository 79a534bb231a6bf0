"""How well runcast predicts published GPU measurements, beside the published predictors.

    python benchmarks/accuracy.py DATA_DIR
    python benchmarks/accuracy.py DATA_DIR --only neusight --only pipeweave

Every model is rebuilt with runcast.profile and predicted with runcast.predict, under parameters that were fitted
without the row that is scored. docs/accuracy.md has the method.
"""

import argparse
import gc
import os
import sys
from dataclasses import replace
from pathlib import Path

from accuracy_suite.cases import read_cases
from accuracy_suite.fits import fit_all, observe, prepare
from accuracy_suite.intervals import intervals_from
from accuracy_suite.outcomes import predict_all
from accuracy_suite.profiles import trace_missing
from accuracy_suite.scores import score, show_scores
from kernel_suite.tables import read_all

from runcast import RuncastError
from runcast.base import progress
from runcast.base.files.home import home
from runcast.fit.datasheet import fit
from runcast.fit.kernel_tables import fit_kernel_tables
from runcast.fit.operator_tables import read_tables
from runcast.step.costs.datasheet.parameters import for_predicting, write_parameters
from runcast.views.terminal.console import note, show_json

TABLES = ("neusight", "pipeweave", "timm", "energaizer", "torchvision")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="the folder of GPU tables, or its parent")
    parser.add_argument("--only", action="append", choices=TABLES, help="fit and score these end-to-end tables alone")
    parser.add_argument("--cache", type=Path, help="where profiles are kept; empty it when the tracer changes")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw the figures into this folder")
    parser.add_argument("--write-parameters", type=Path, metavar="FILE", help="also fit on all rows, as is shipped")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to use")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def run(arguments: argparse.Namespace) -> int:
    data = arguments.data / "gpu" if (arguments.data / "gpu").is_dir() else arguments.data
    kernels = [each.seen for each in read_all(data.parent)]
    cache = arguments.cache or home() / "accuracy-profiles"
    cases = [case for case in read_cases(data) if case.table.startswith(tuple(arguments.only or TABLES))]
    failed = trace_missing(cache, cases)
    for case in cases:
        if case.workload in failed:
            note(f"NOT SCORED: {case.table}, {case.device} {case.label}: {failed[case.workload]}")
    cases = [case for case in cases if case.workload not in failed]

    operators = read_tables([data]).observations
    prepared = prepare(cases, cache, arguments.jobs)
    models = observe({case: each for case, each in prepared.items() if case.weight and not case.anomalous}, to_fit=True)
    fits = fit_all(operators, models, kernels, arguments.jobs)
    outcomes = predict_all(prepared, fits, cache)
    scores = score(outcomes)
    (show_json if arguments.json else show_scores)(scores)

    if arguments.write_parameters:
        base = fit(operators + models.only(lambda case: True), start=fits.operators_only)
        parameters = for_predicting(fit_kernel_tables(kernels, base))
        intervals = {situation: each.rounded() for situation, each in intervals_from(outcomes).items()}
        write_parameters(replace(parameters, intervals=intervals), arguments.write_parameters)
    if arguments.plots:
        from accuracy_suite.plots import draw

        draw(outcomes, scores, arguments.plots)
    return 1 if failed else 0


if __name__ == "__main__":
    progress.shown.set(True)
    gc.set_threshold(200_000)  # traces are millions of small objects, which the collector would walk again and again
    try:
        sys.exit(run(parse_arguments()))
    except RuncastError as error:
        note(f"error: {error}")
        sys.exit(2)
