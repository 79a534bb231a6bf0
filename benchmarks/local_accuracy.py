"""Score llama.cpp's and MLX's predictions, each row with its whole origin and its machine left out of the fit.

    python benchmarks/local_accuracy.py DATA/local [--cache FOLDER] [--write] [--rows OUT.csv]

Rows become jobs through the translator of predict_table.py. --write fits on all the rows, and stores that fit with the
left-out rows' intervals in the package. Exits with 1 if a target is missed.
"""

import argparse
import csv
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from local_suite.left_out import Scored, intervals_of, score_left_out
from local_suite.runs import read_runs

from runcast.fit.local import fit_local
from runcast.step.costs.local.parameters import SHIPPED

_DEEP_TOKENS = 4096
# The groups of generation with one sequence, in which llmfit is compared.
GROUPS: dict[str, Callable[[Scored], bool]] = {
    "dense": lambda each: each.run.situation == "gpu" and not each.run.has_experts,
    "experts": lambda each: each.run.situation == "gpu" and each.run.has_experts,
    "deep context": lambda each: int(each.run.row["depth"] or 0) >= _DEEP_TOKENS,
    "CPU": lambda each: each.run.situation == "cpu",
    "split": lambda each: each.run.situation == "split",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, help="keeps the models' profiles for the next run")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--rows", type=Path, help="a table of every row's left-out prediction")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        runs, refusals = read_runs(arguments.data, arguments.cache or Path(folder))
    for refusal in refusals:
        print(f"refused: {refusal}")
    scored = score_left_out(runs)
    if arguments.rows:
        _write_rows(scored, arguments.rows)
    if arguments.write:
        fitted = replace(fit_local([run.timed for run in runs]), intervals=intervals_of(scored))
        SHIPPED.write_text(json.dumps(fitted.to_dict(), indent=1) + "\n", encoding="utf-8")
    met = [_report_phase(scored, "decode", 0.12, 0.2), _report_phase(scored, "prefill", 0.2), _report_peer(scored)]
    sys.exit(0 if all(met) and not refusals else 1)


def _report_phase(scored: Sequence[Scored], phase: str, most_median: float, most_mean: float = float("inf")) -> bool:
    own = [each for each in scored if each.run.phase == phase]
    by_origin = defaultdict(list)
    for each in own:
        by_origin[each.run.timed.origin].append(each)
    print(f"\n{'generation' if phase == 'decode' else 'prompts':<26}rows  median    mean    bias  inside")
    for name, rows in (*sorted(by_origin.items()), ("all", own)):
        errors = [each.error for each in rows]
        bias = median(each.predicted / each.run.rate - 1 for each in rows)
        inside = fmean(each.is_inside for each in rows)
        print(f"{name:<24}{len(rows):>6}{median(errors):>8.1%}{fmean(errors):>8.1%}{bias:>+8.0%}{inside:>8.0%}")
    medians = [median(each.error for each in rows) for rows in by_origin.values()]
    print(f"mean of the origins' medians: {fmean(medians):.1%}")
    return median(errors) <= most_median and fmean(errors) <= most_mean and 0.7 <= inside <= 0.9


def _report_peer(scored: Sequence[Scored]) -> bool:
    answered = [each for each in scored if each.run.phase == "decode" and each.run.row["llmfit_output_tokens_per_s"]]
    print(f"\n{'median error':<26}rows runcast  llmfit   ratio")
    ratios = []
    for name, belongs in (GROUPS | {"all": lambda _: True}).items():
        rows = [each for each in answered if belongs(each)]
        own = median(each.error for each in rows)
        peers = median(abs(float(each.run.row["llmfit_output_tokens_per_s"]) / each.run.rate - 1) for each in rows)
        ratios.append(own / peers)
        print(f"{name:<24}{len(rows):>6}{own:>8.1%}{peers:>8.1%}{ratios[-1]:>8.2f}")
    return max(ratios) <= 0.5


def _write_rows(scored: Sequence[Scored], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*scored[0].run.row, "situation", "predicted_tokens_per_s"])
        writer.writeheader()
        for each in scored:
            writer.writerow({**each.run.row, "situation": each.run.situation, "predicted_tokens_per_s": each.predicted})


if __name__ == "__main__":
    main()
