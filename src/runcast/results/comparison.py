"""Whether one set of results is slower than another.

Samples within a process share its memory layout and its moment, so each process counts once. Other work on a machine
only ever adds time, often for seconds on end, so a process counts by its fastest sample, and a side by its fastest
processes.
"""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from scipy.special import stdtr, stdtrit

from runcast.results.benchmark_record import Record, flatten, process_minima
from runcast.results.selection import name_key

SIGNIFICANCE = 0.05
THRESHOLD = 0.10
FAILING = ("slower", "failed")

_LEAST_KEPT = 3
_AGREEMENT = 0.05
# Processes too scattered to confirm a slowdown this large show nothing, least of all "no change".
_ALARMING_RATIO = 1.5
# These name a workload by its test, where case and punctuation count: f[1.5] is not f[15].
_NAMED_BY_TEST = ("pytest-benchmark", "google-benchmark")


@dataclass(frozen=True, slots=True)
class Change:
    """New over baseline. The test needs two processes on each side; without them the rest is None."""

    ratio: float
    low_ratio: float | None = None
    high_ratio: float | None = None
    p_value: float | None = None


@dataclass(frozen=True, slots=True)
class Comparison:
    baseline: Sequence[Record]
    new: Sequence[Record]
    change: Change | None
    verdict: str  # slower, faster, no change, untested, failed or unmatched

    def to_dict(self) -> dict[str, Any]:
        first = (self.new or self.baseline)[0]
        sides: dict[str, Any] = {}
        for side, records in (("baseline", self.baseline), ("new", self.new)):
            sides[f"{side}_ids"] = [record.id for record in records]
            sides[f"{side}_seconds"] = undisturbed_seconds(records)
            sides[f"{side}_processes"] = len(_times(records))
        return {
            **{"model": first.model, "options": first.options, "verdict": self.verdict},
            **{name: getattr(self.change, name, None) for name in Change.__slots__},
            **sides,
            "differences": differences(self.baseline[0], self.new[0]) if self.baseline and self.new else [],
        }


def _times(records: Iterable[Record]) -> list[float]:
    return [seconds for r in records if r.status == "ok" for seconds in process_minima(r) if seconds > 0]


def fastest(times: Sequence[float]) -> list[float]:
    """The fastest third, and at least three."""
    return sorted(times)[: max(_LEAST_KEPT, math.ceil(len(times) / 3))]


def is_settled(times: Sequence[float]) -> bool:
    """Whether the processes that count agree. If not, one of them was disturbed, and another process would help."""
    kept = fastest(times)
    return kept[-1] <= kept[0] * (1 + _AGREEMENT)


def undisturbed_seconds(records: Iterable[Record]) -> float | None:
    """Gives the time that `change` compares: the geometric mean of the fastest times."""
    times = _times(records)
    return statistics.geometric_mean(fastest(times)) if times else None


def change(baseline: Sequence[float], new: Sequence[float]) -> Change:
    """Yuen's two-sided test, trimmed on the slow side only, on the logarithms of one time per process."""
    sides = [[math.log(seconds) for seconds in fastest(side)] for side in (baseline, new)]
    shift = statistics.fmean(sides[1]) - statistics.fmean(sides[0])
    if min(map(len, sides)) < 2:
        return Change(_ratio(shift))
    variances = [_variance_of_mean(kept, len(whole)) for kept, whole in zip(sides, (baseline, new), strict=True)]
    error = math.sqrt(sum(variances))
    freedom = error**4 / sum(variance**2 / (len(side) - 1) for variance, side in zip(variances, sides, strict=True))
    margin = float(stdtrit(freedom, 1 - SIGNIFICANCE / 2)) * error
    p_value = 2 * float(stdtr(freedom, -abs(shift) / error))
    return Change(_ratio(shift), _ratio(shift - margin), _ratio(shift + margin), p_value)


def _variance_of_mean(kept: list[float], count: int) -> float:
    # The fastest few lie closer together than chance would put them. Counting each trimmed value as the slowest
    # kept one makes up for that.
    winsorised = kept + kept[-1:] * (count - len(kept))
    return max(statistics.variance(winsorised) * (count - 1) / (len(kept) * (len(kept) - 1)), 1e-18)


def _ratio(logarithm: float) -> float:
    return math.exp(min(logarithm, 700))


def compare(baseline: Iterable[Record], new: Iterable[Record], *, threshold: float = THRESHOLD) -> list[Comparison]:
    """A verdict of slower or faster needs a change that is significant, and also larger than `threshold`."""
    return judge(_pairs(_groups(baseline), _groups(new)), threshold)


def judge(pairs: Iterable[tuple[list[Record], list[Record]]], threshold: float = THRESHOLD) -> list[Comparison]:
    comparisons = [_unjudged(before, after) for before, after in pairs]
    tested = [(c.change.p_value, at) for at, c in enumerate(comparisons) if c.change and c.change.p_value is not None]
    significant = True
    for rank, (p_value, at) in enumerate(sorted(tested)):
        # Holm's correction keeps the chance of any false alarm the same, however many workloads there are.
        significant = significant and p_value * (len(tested) - rank) < SIGNIFICANCE
        ratio = comparisons[at].change.ratio  # type: ignore[union-attr]
        verdict = "slower" if ratio > 1 + threshold else "faster" if ratio < 1 / (1 + threshold) else "no change"
        if not significant:
            verdict = "untested" if verdict == "slower" and ratio > _ALARMING_RATIO else "no change"
        comparisons[at] = replace(comparisons[at], verdict=verdict)
    return comparisons


Groups = dict[str, dict[str, list[Record]]]


def _groups(records: Iterable[Record]) -> Groups:
    """Groups records by workload, then by machine and code. Repeated runs of one workload pool their processes."""
    groups: Groups = defaultdict(lambda: defaultdict(list))
    for record in {record.id: record for record in records if record.status != "description"}.values():
        choices = {name: value for name, value in record.choices.items() if name != "library"}
        name = record.model if record.source in _NAMED_BY_TEST else name_key(record.model)
        workload = json.dumps([name, record.options, choices], sort_keys=True)
        groups[workload][f"{record.device} {record.host.get('hardware_id')} {record.details.get('sha256')}"].append(
            record
        )
    return groups


def _pairs(baseline: Groups, new: Groups) -> Iterator[tuple[list[Record], list[Record]]]:
    for workload in baseline | new:
        before, after = baseline.get(workload, {}), new.get(workload, {})
        if len(before) == len(after) == 1:
            yield next(iter(before.values())), next(iter(after.values()))
        else:
            yield from ((before.get(machine, []), after.get(machine, [])) for machine in before | after)


def _unjudged(baseline: list[Record], new: list[Record]) -> Comparison:
    before, after = _times(baseline), _times(new)
    if before and after:
        return Comparison(baseline, new, change(before, after), "untested")
    broke = new and all(record.status == "failed" for record in new) and (before or not baseline)
    return Comparison(baseline, new, None, "failed" if broke else "unmatched")


def differences(baseline: Record, new: Record) -> list[dict[str, Any]]:
    """Lists where the workloads and environments of two records differ.

    None stands for a fact that one does not state.
    """
    parts = ("model", "device", "options", "choices", "host", "versions")
    before, after = (
        flatten({part: getattr(record, part) for part in parts} | {"code_sha256": record.details.get("sha256")})
        for record in (baseline, new)
    )
    names = sorted(before | after, key=lambda name: (*parts, "code_sha256").index(name.split(".")[0]))
    changed = (name for name in names if before.get(name) != after.get(name))
    return [{"name": name, "baseline": before.get(name), "new": after.get(name)} for name in changed]
