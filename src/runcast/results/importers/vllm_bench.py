"""What `vllm bench serve --save-result` writes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError
from runcast.results.benchmark_record import Record
from runcast.results.importers.base import (
    Importer,
    PendingRecord,
    build,
    count,
    identity,
    number,
    optional_number,
    section,
    text,
)

_RATES = {
    "request_throughput": "samples_per_second",
    "request_goodput": "goodput_requests_per_second",
    "output_throughput": "output_tokens_per_second",
    "total_token_throughput": "total_tokens_per_second",
    "duration": "duration_seconds",
}
_STATISTICS = {"mean": "", "median": "_median", "p99": "_p99"}


def _recognises(document: Any, path: Path) -> bool:
    return {"completed", "total_input_tokens", "output_throughput"} <= section(document).keys()


def _rows(document: Any, path: Path) -> Iterator[PendingRecord]:
    yield "", partial(_record, document)


def _record(run: dict[str, Any]) -> Record:
    if not (model := identity(run.get("model_id"), run.get("label"))):
        raise RuncastError("the result has no model_id.")
    figures = {name: number(run[key], key) for key, name in _RATES.items() if optional_number(run.get(key)) is not None}
    for latency in ("ttft", "tpot", "itl", "e2el"):
        for statistic, tail in _STATISTICS.items():
            if run.get(key := f"{statistic}_{latency}_ms") is not None:
                figures[f"{latency}{tail}_seconds"] = number(run[key], key) / 1000
    completed, sent = count(run["completed"]) or 0, count(run.get("num_prompts")) or 0
    totals = {"input_tokens": "total_input_tokens", "output_tokens": "total_output_tokens"}
    lengths = {name: round(number(run.get(key), key) / max(completed, 1)) for name, key in totals.items()}
    # A record's time is that of a whole request, which vLLM reports only if asked. Else it is the first token's.
    timed = "e2el" if "e2el_median_seconds" in figures else "ttft"
    own = {f"{name}_seconds": figures.get(f"{timed}{_STATISTICS[name]}_seconds") for name in ("mean", "median")}
    date = text(run.get("date"))
    return build(
        source="vllm-bench",
        model=model,
        device=text(run.get("gpu"), run.get("device")) or "unknown",
        status="ok" if completed else "failed",
        timed=f"{'a whole request' if timed == 'e2el' else 'the first token of a request'} to a server under load",
        measured_at=date.replace("-", "T") if len(date) == len("20250101-120000") else date,
        choices={
            "backend": text(run.get("backend")),
            "latency": timed,
            "rate": optional_number(run.get("request_rate")),
            "ramp_up": _ramp_up(run),
            "concurrency": count(run.get("max_concurrency")),
            "tp": count(run.get("tp"), run.get("tensor_parallel_size")),
            **lengths,
        },
        reported=figures | own | {"requests": completed} if completed else {},
        notes=[sent > completed and f"{sent - completed:,} of {sent:,} requests failed."],
    )


def _ramp_up(run: dict[str, Any]) -> str | None:
    """Describes a rate that rises during the run.

    Such a run has no one rate, and is not comparable with one whose requests came all at once.
    """
    if not (strategy := text(run.get("ramp_up_strategy"))):
        return None
    start, end = (number(run.get(key), key) for key in ("ramp_up_start_rps", "ramp_up_end_rps"))
    return f"{strategy} from {start:g} to {end:g} a second"


RUNS = Importer(_recognises, _rows)
