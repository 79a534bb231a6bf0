"""MLPerf Inference logs: mlperf_log_summary.txt, or mlperf_log_detail.txt where that stands alone."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.files.documents import parse_json
from runcast.results.benchmark_record import Record
from runcast.results.importers.base import Importer, NoResult, beside, build, count, number, section, text
from runcast.results.importers.mlperf_system import PERCENTILES, SCENARIOS, describe_system, model_name, scenario_name
from runcast.results.selection import name_key

_DETAIL = ":::MLLOG"
_RATES = {
    "samples per second": "samples_per_second",
    "scheduled samples per second": "scheduled_samples_per_second",
    "completed samples per second": "completed_samples_per_second",
    "tokens per second": "tokens_per_second",
    "completed tokens per second": "tokens_per_second",
}
_LATENCY = re.compile(
    r"(?:(?P<statistic>min|max|mean)|(?P<percentile>\d+(?:\.\d+)?)(?:th)? percentile) "
    r"(?P<subject>latency|first token latency|time (?:to|per) output token) \(ns\)"
)
_SUBJECTS = {"latency": "", "first token latency": "first_token_"}
_ESTIMATE = re.compile(r"early stopping (\d+)(?:\.0+)?th percentile estimate")
_TIMED = {
    "SingleStream": "one query at a time, from LoadGen's issue to its answer",
    "MultiStream": "one query of several samples, from LoadGen's issue to its last answer",
    "Offline": "throughput with all samples given at once; no query is timed alone",
}
_UNDER_LOAD = "queries that arrive at random, from their scheduled time to their answer, queueing included"


@dataclass(frozen=True, slots=True)
class _Place:
    """What the folders say: <division>/<submitter>/results/<system>/<model>/<scenario>/..."""

    model: str = ""
    system: str = ""
    scenario: str = ""
    location: str = ""
    submitter: Path | None = None


def _place(path: Path) -> _Place:
    parts = path.parts[:-1]
    for at in range(len(parts) - 1, 2, -1):
        if name_key(parts[at]) in SCENARIOS:
            model, system, scenario = parts[at - 1], parts[at - 2], scenario_name(parts[at])
            if parts[at - 3] in ("results", "compliance", "audit"):
                return _Place(model, system, scenario, "/".join(parts[at - 2 :]), Path(*parts[: at - 3]))
            if "performance" in parts[at:]:
                return _Place(model, system, scenario, "/".join(parts[at - 2 :]))
    return _Place()


def _summary_lines(log: str) -> dict[str, str]:
    """The first line with each name, in the order of the log."""
    # Old MultiStream logs follow the latencies of queries with those of samples, under the same names.
    log = re.sub(r"Per-sample latency:[^=]*", "", log) if "Per-query latency" in log else log
    lines: dict[str, str] = {}
    for line in log.splitlines():
        name, colon, value = line.partition(":")
        if colon:
            lines.setdefault(" ".join(name.casefold().split()).lstrip("* "), text(value))
    if "ttft early stopping result" in lines:  # those estimates are of tokens, not of queries
        return {name: value for name, value in lines.items() if not _ESTIMATE.fullmatch(name)}
    return lines


def _detail_lines(log: str) -> dict[str, str]:
    """A detailed log's results, under the names that a summary gives them."""
    events = {}
    for line_number, line in enumerate(log.splitlines(), 1):
        if line.startswith(_DETAIL):
            event = section(parse_json(line.removeprefix(_DETAIL), f"line {line_number}"))
            events[str(event.get("key"))] = text(event.get("value"))
    scenario = scenario_name(events.get("effective_scenario", ""))
    names = {
        "effective_scenario": "scenario",
        "effective_test_mode": "mode",
        "effective_samples_per_query": "samples_per_query",
        "result_validity": "result is",
        "result_samples_per_second": "samples per second",
        "result_completed_samples_per_sec": "completed samples per second",
        "result_scheduled_samples_per_sec": "scheduled samples per second",
        "result_tokens_per_second": "tokens per second",
        "result_completed_tokens_per_second": "completed tokens per second",
    }
    if scenario in PERCENTILES and not any("first_token" in key for key in events):
        key = "early_stopping_latency_" + ("ss" if scenario == "SingleStream" else "ms")
        names[key] = f"early stopping {PERCENTILES[scenario]}th percentile estimate"
    lines = {name: events[key] for key, name in names.items() if key in events}
    query = "(?:per_)?query_" if scenario == "MultiStream" else ""
    for key, value in events.items():
        if match := re.fullmatch(rf"result_(first_token_)?(min|max|mean|[\d.]+_percentile)_{query}latency_ns", key):
            lines[f"{match[2]}_{match[1] or ''}latency (ns)".replace("_", " ")] = value
    return lines


def _figures(lines: dict[str, str], scenario: str) -> dict[str, float]:
    figures: dict[str, float] = {}
    estimates = {}
    for name, value in lines.items():
        if name in _RATES:
            figures[_RATES[name]] = number(value, name)
            if "samples" in name:  # the log's headline comes first
                figures.setdefault("samples_per_second", figures[_RATES[name]])
        elif match := _ESTIMATE.fullmatch(name):
            estimates[match[1]] = number(value, name) / 1e9
        # An offline query's latency is its place in one long queue.
        elif scenario != "Offline" and (match := _LATENCY.fullmatch(name)):
            statistic = match["statistic"] or f"p{float(match['percentile']):g}".replace("p50", "median")
            subject = _SUBJECTS.get(match["subject"], "output_token_")
            # LoadGen derives a token's time by subtraction, which can come out negative.
            if not (subject and value.startswith("-")):
                figures[f"{subject}{statistic}_seconds"] = number(value, name) / 1e9
    percentile = PERCENTILES.get(scenario)
    # Before early stopping, MultiStream published a number of streams.
    published = estimates.get(str(percentile)) or (
        "samples per query" not in lines and figures.get(f"p{percentile}_seconds")
    )
    return figures | ({"published_seconds": published} if published else {})


def _check_is_performance_result(lines: dict[str, str], path: Path) -> None:
    if "accuracy" in lines.get("mode", "").casefold() or ("result is" not in lines and path.parent.name == "accuracy"):
        raise NoResult("an accuracy run has no times.")
    if "result is" not in lines:
        raise RuncastError('the log has no verdict ("Result is"), so the run did not finish or the file is cut short.')


def _why_invalid(lines: dict[str, str]) -> str:
    unmet = [name for name, value in lines.items() if name.endswith("satisfied") and value.casefold() == "no"]
    return "LoadGen ruled the run invalid" + "".join(f"; {name}: no" for name in unmet)


def _notes(lines: dict[str, str], place: _Place, system: dict[str, Any]) -> list[str]:
    notes = []
    if any("token" in name and value.startswith("-") for name, value in lines.items()):
        notes.append("Negative token times are left out.")
    if not place.model:
        notes.append("Only a log's folders name its model and system, and these do not.")
    elif not system:
        notes.append(f"No file systems/{place.system}.json describes the hardware.")
    return notes


def _record(log: str, path: Path) -> Record:
    lines = _detail_lines(log) if _DETAIL in log else _summary_lines(log)
    place = _place(path)
    _check_is_performance_result(lines, path)
    scenario = scenario_name(lines.get("scenario") or place.scenario)
    figures = _figures(lines, scenario)
    if ("samples_per_second" if scenario == "Offline" else "median_seconds") not in figures:
        raise RuncastError("the log lacks its throughput or latencies, so the file is cut short.")
    system = beside(place.submitter / "systems" / f"{place.system}.json") if place.submitter else {}
    valid = lines["result is"].upper() == "VALID"
    per_query = count(lines.get("samples_per_query"), lines.get("samples per query"))
    return build(
        source="mlperf",
        source_id=place.location,
        model=model_name(text(place.model)),
        status="ok" if valid else "invalid",
        error="" if valid else _why_invalid(lines),
        timed=_TIMED.get(scenario, _UNDER_LOAD),
        options={
            "mode": "generate" if any("token" in name for name in figures) else "forward",
            "batch": {"SingleStream": 1, "MultiStream": per_query}.get(scenario),
        },
        choices={
            "scenario": "Interactive" if place.scenario == "Interactive" else scenario,
            "library": text(system.get("framework")),
        },
        reported=figures,
        details={"submitter": text(system.get("submitter")), "division": text(system.get("division"))},
        notes=_notes(lines, place, system),
        **describe_system(system, text(place.system)),
    )


def _recognises(log: Any, path: Path) -> bool:
    if not isinstance(log, str):
        return False
    if _DETAIL in log:
        return '"loadgen_version"' in log or '"result_validity"' in log
    return "mlperf results summary" in log[:4096].casefold() or path.name.endswith("mlperf_log_summary.txt")


LOGS = Importer(_recognises, lambda log, path: [("", partial(_record, log, path))])
