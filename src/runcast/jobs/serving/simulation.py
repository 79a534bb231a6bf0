"""The answer for one device under a load."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from runcast.base.collector import collector_paused
from runcast.base.quantiles import weighted_quantile
from runcast.jobs.serving.deployment import devices_of, prefill_layout
from runcast.jobs.serving.drawn_requests import column
from runcast.jobs.serving.fleet import (
    LONG_RUN_REQUESTS,
    STABLE_SHARE,
    Served,
    latencies,
    routing_of,
    run_load,
    run_steady,
)
from runcast.jobs.serving.hours import Hour, by_the_hour, overloaded_hours_note
from runcast.jobs.serving.kv_transfer import kv_transfer
from runcast.jobs.serving.load_notes import load_notes
from runcast.jobs.serving.prefix_savings import prefix_figures
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.request_files import LENGTHS, MAX_TOKENS
from runcast.jobs.serving.saturation import saturation_rate
from runcast.jobs.serving.traffic import Targets, Traffic
from runcast.runtimes.serving_fit import Intervals
from runcast.step.job import Job


class SimulatedRun(NamedTuple):
    """What a simulation's figures were taken from."""

    replica: Replica
    traffic: Traffic
    served: Served | None  # None for an overloaded steady state


@dataclass(frozen=True, kw_only=True)
class Simulation:
    """What `vllm bench serve` would report. If the model cannot be served there, `error` says why.

    A latency with no statistic in its name is the mean. Rates and costs are those of all the devices together.
    """

    model: str
    device: str
    engine: str
    engine_version: str | None = None  # whose defaults were taken
    tp: int = 1
    pp: int = 1
    ep: int = 1
    dp: int = 1
    prefill_replicas: int | None = None  # further ones, with a layout of their own
    prefill_tp: int | None = None
    prefill_pp: int | None = None
    prefill_ep: int | None = None
    devices: int = 1
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    prefill_max_num_seqs: int | None = None
    prefill_max_num_batched_tokens: int | None = None
    kv_cache_dtype: str = "auto"
    num_speculative_tokens: int | None = None
    routing: str | None = None
    error: str | None = None

    overloaded: bool = False  # then a rate has no latencies, and the throughput is the most that the servers give
    max_requests_per_second: float | None = None  # the highest rate that holds; for loads with arrival times
    ttft_seconds: float | None = None
    ttft_median_seconds: float | None = None
    ttft_p99_seconds: float | None = None
    ttft_low_seconds: float | None = None  # the 80% interval of the mean
    ttft_high_seconds: float | None = None
    tpot_seconds: float | None = None
    tpot_median_seconds: float | None = None
    tpot_p99_seconds: float | None = None
    tpot_low_seconds: float | None = None
    tpot_high_seconds: float | None = None
    itl_median_seconds: float | None = None
    e2el_seconds: float | None = None
    e2el_median_seconds: float | None = None
    e2el_p99_seconds: float | None = None
    e2el_low_seconds: float | None = None  # for a model that does not generate, or that has an encoder
    e2el_high_seconds: float | None = None
    mean_batch: float | None = None  # of a model that does not generate

    requests_per_second: float | None = None
    output_tokens_per_second: float | None = None
    output_low_tokens_per_second: float | None = None
    output_high_tokens_per_second: float | None = None
    total_tokens_per_second: float | None = None
    goodput_requests_per_second: float | None = None  # of those within the limits, if any were given
    cost_per_million_tokens: float | None = None  # of output; of input for a model that does not generate
    cost_per_million_requests: float | None = None
    price_per_hour: float | None = None  # of one device
    currency: str | None = None  # of the price and of every cost, such as "USD"
    price_basis: str | None = None  # the user's own, or a provider and a date
    num_requests: int | None = None  # that the figures are taken from
    duration_seconds: float | None = None  # of a load with a stated number of requests

    weights_bytes: int | None = None  # of one device, as is the cache
    kv_cache_bytes: int | None = None
    kv_cache_tokens: int | None = None  # that it holds, in requests of the longest context
    kv_cache_requests: int | None = None  # of the load's mean length, that it holds at once
    kv_cache_logged_tokens: int | None = None  # as vLLM 0.19 logs it, as if every layer kept every token
    kv_cache_mean_share: float | None = None
    kv_cache_peak_share: float | None = None
    prefix_hit_share: float | None = None  # of the prompts' tokens
    cpu_cache_hit_share: float | None = None  # the part of that share which came from the host's memory
    prefix_saved_seconds: float | None = None  # of prefill in the mean request, less the copies from the host
    uncached_max_requests_per_second: float | None = None  # the highest rate that would hold with no prefix cache
    preemptions: int | None = None
    prefill_weights_bytes: int | None = None  # of one device that only prefills
    prefill_kv_cache_bytes: int | None = None
    kv_transfer_seconds: float | None = None  # to send the cache of a prompt of the mean length between the pools
    hours: tuple[Hour, ...] = ()  # of a replayed file that lasts two or more
    notes: tuple[str, ...] = ()

    _run: SimulatedRun | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    @property
    def layout_text(self) -> str:
        """Such as "tp 2, dp 4" or "prefill dp 2; decode tp 4". It is empty for one device."""
        own = _layout_words(tp=self.tp, pp=self.pp, ep=self.ep, dp=self.dp)
        if not self.prefill_replicas:
            return own
        prefill = _layout_words(tp=self.prefill_tp, pp=self.prefill_pp, ep=self.prefill_ep, dp=self.prefill_replicas)
        return f"prefill {prefill or 'dp 1'}; decode {own or 'dp 1'}"

    def to_dict(self) -> dict[str, Any]:
        """JSON data, under the same names."""
        lists = {"hours": [asdict(hour) for hour in self.hours], "notes": list(self.notes)}
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr} | lists


def _layout_words(**counts: int | None) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items() if count and count > 1)


def run_of(simulation: Simulation) -> SimulatedRun:
    """For one without an error that was made in this process."""
    assert simulation._run is not None
    return simulation._run


def described(job: Job) -> dict[str, Any]:
    """The fields of a `Simulation` that say what was asked."""
    layout, prefill = job.layout, prefill_layout(job.layout, job.server)
    return {
        "model": job.trace.name,
        "device": job.device.name,
        "engine": job.runtime.name,
        "tp": layout.tp,
        "pp": layout.pp,
        "ep": layout.ep,
        "dp": layout.dp,
        "prefill_replicas": job.server.prefill_replicas,
        "prefill_tp": prefill and prefill.tp,
        "prefill_pp": prefill and prefill.pp,
        "prefill_ep": prefill and prefill.ep,
        "devices": devices_of(layout, job.server),
        "kv_cache_dtype": job.server.kv_cache_dtype,
        "num_speculative_tokens": job.server.num_speculative_tokens,
    }


@collector_paused()
def simulate_load(replica: Replica, traffic: Traffic, targets: Targets, saturation: float | None = None) -> Simulation:
    offered = traffic.offered_rate or 0.0
    if offered and not saturation:
        saturation = saturation_rate(replica, traffic)
    overloaded = bool(offered and saturation and offered > STABLE_SHARE * saturation)
    served = None
    if traffic.count:
        served = run_load(replica, traffic)
    elif not overloaded:
        served = run_steady(replica, traffic, offered)
    simulation = summarise(replica, traffic, served, targets, saturation, overloaded=overloaded)
    return (
        replace(simulation, **prefix_figures(replica, traffic, served)) if served and traffic.generates else simulation
    )


def summarise(
    replica: Replica,
    traffic: Traffic,
    served: Served | None,
    targets: Targets,
    saturation: float | None,
    *,
    overloaded: bool = False,
) -> Simulation:
    figures: dict[str, Any] = {}
    if served is None:
        rate = saturation or 0.0
    elif served.rate:
        rate = served.rate
    else:
        figures["duration_seconds"] = float(column(served.sent, "finish").max() - column(served.sent, "arrival")[0])
        rate = len(served.sent) / figures["duration_seconds"]
    prompt, output = traffic.mean_prompt, traffic.mean_output
    if served:
        prompt, output = (float(column(served.sent, name).mean()) for name in ("prompt", "output"))
    if served and (traffic.replays or not overloaded):
        figures |= _latencies(served, targets, replica.intervals, rate, generates=traffic.generates)
    elif targets.any:
        figures["goodput_requests_per_second"] = 0.0
    figures |= _throughput(replica, traffic, rate, prompt, output)
    if traffic.generates:
        figures |= _output_interval(replica.intervals, rate, output, saturation, overloaded=overloaded)
        if replica.cache.bytes_of(1):
            figures |= _cache_size(replica, round(prompt + output)) | (_cache_use(served) if served else {})
    elif served:
        figures["mean_batch"] = len(served.sent) / sum(each.steps.count for each in served.schedulers)
    hours = by_the_hour(traffic, served, targets) if served else ()
    warning = _load_warning(replica, traffic, rate, saturation, hours, overloaded=overloaded)
    job, policy = replica.job, replica.policy
    return Simulation(
        **described(job),
        engine_version=job.engine.version if job.runtime.server else None,
        max_num_seqs=policy.max_requests,
        max_num_batched_tokens=policy.max_tokens if policy.max_tokens < MAX_TOKENS else None,
        routing=routing_of(replica, traffic),
        overloaded=overloaded,
        max_requests_per_second=saturation and STABLE_SHARE * saturation,
        weights_bytes=round(replica.cache.weights_bytes),
        hours=hours,
        notes=tuple(filter(None, (warning, *replica.notes, *load_notes(replica, traffic, served)))),
        _run=SimulatedRun(replica, traffic, served and _kept(served)),
        **_prefill_pool(replica, round(prompt)),
        **figures,
    )


def _throughput(replica: Replica, traffic: Traffic, rate: float, prompt: float, output: float) -> dict[str, Any]:
    """With its cost."""
    figures: dict[str, Any] = {"requests_per_second": rate}
    tokens = [mean for name, mean in zip(LENGTHS, (prompt, output), strict=True) if name in traffic.lengths]
    if traffic.input_unit != "tokens":
        tokens = []
    if tokens:
        figures["total_tokens_per_second"] = rate * sum(tokens)
    if traffic.generates:
        figures["output_tokens_per_second"] = rate * output
    if price := replica.job.rental:
        cost = price.per_hour * replica.devices / (3600 * rate) * 1e6
        figures |= {"cost_per_million_requests": cost, "price_per_hour": price.per_hour, "price_basis": price.basis}
        figures["currency"] = price.currency
        figures["cost_per_million_tokens"] = cost / tokens[-1] if tokens else None
    return figures


def _output_interval(
    intervals: Intervals, rate: float, output: float, saturation: float | None, *, overloaded: bool
) -> dict[str, float]:
    """Below saturation, the throughput is whatever was asked for."""
    low, high = intervals["throughput"] if overloaded or not saturation else (1.0, 1.0)
    if saturation and not overloaded and _is_nearly_overloaded(intervals, rate, saturation):
        low = saturation * intervals["throughput"][0] / rate
    return {
        "output_low_tokens_per_second": rate * output * min(low, 1),
        "output_high_tokens_per_second": rate * output * high,
    }


def _is_nearly_overloaded(intervals: Intervals, rate: float, saturation: float) -> bool:
    return rate * intervals["tpot"][1] > STABLE_SHARE * saturation


def _cache_size(replica: Replica, request_tokens: int) -> dict[str, Any]:
    cache = replica.cache
    return {
        "kv_cache_bytes": round(cache.capacity_bytes),
        "kv_cache_tokens": cache.tokens_held(replica.max_model_len) or None,
        "kv_cache_requests": cache.requests_held(request_tokens),
        "kv_cache_logged_tokens": cache.logged_tokens,
    }


def _kept(served: Served) -> Served:
    """Of a long run, only what its charts need."""
    if len(served.sent) <= LONG_RUN_REQUESTS:
        return served
    return replace(served, requests=[], sent=[], schedulers=served.schedulers[:1])


def _prefill_pool(replica: Replica, prompt: int) -> dict[str, Any]:
    if (prefill := replica.prefill) is None:
        return {}
    return {
        "prefill_max_num_seqs": prefill.policy.max_requests,
        "prefill_max_num_batched_tokens": prefill.policy.max_tokens,
        "prefill_weights_bytes": round(prefill.cache.weights_bytes),
        "prefill_kv_cache_bytes": round(prefill.cache.capacity_bytes),
        "kv_transfer_seconds": kv_transfer(replica, prefill).seconds(prompt),
    }


def _load_warning(
    replica: Replica,
    traffic: Traffic,
    rate: float,
    saturation: float | None,
    hours: Sequence[Hour],
    *,
    overloaded: bool,
) -> str | None:
    if not saturation:
        return None
    highest_rate = STABLE_SHARE * saturation
    if overloaded:
        effect = "these latencies depend on the file's length" if traffic.replays else "there is no steady latency"
        most = f"The highest rate that holds is {highest_rate:.3g} requests a second"
        return f"Overloaded. {most}. Past it the queue keeps growing, so {effect}."
    if note := overloaded_hours_note(hours, highest_rate):
        return note
    if _is_nearly_overloaded(replica.intervals, rate, saturation):
        return "The load is within the error of the highest rate that holds, so the latencies may be far worse."
    return None


def _latencies(
    served: Served, targets: Targets, intervals: Intervals, rate: float, *, generates: bool
) -> dict[str, Any]:
    ttft, tpot, e2el = latencies(served)
    figures: dict[str, Any] = {"num_requests": len(ttft)}
    for name, values in (("ttft", ttft), ("tpot", tpot[tpot > 0]), ("e2el", e2el)):
        if len(values) and (generates or name == "e2el"):
            figures[f"{name}_seconds"] = mean = float(values.mean())
            figures[f"{name}_median_seconds"], figures[f"{name}_p99_seconds"] = np.percentile(values, (50, 99)).tolist()
            for end, factor in zip(("low", "high"), intervals.get(name, ()), strict=False):
                figures[f"{name}_{end}_seconds"] = mean * factor
    logs = [each.steps.columns for each in served.schedulers]
    tokens = np.concatenate([steps["steps"].astype(float) * steps["decoding"] for steps in logs])
    if tokens.any():
        seconds = np.concatenate([(steps["end"] - steps["start"]) / steps["steps"] for steps in logs])
        figures["itl_median_seconds"] = weighted_quantile(seconds, tokens, 0.5)
    if targets.any:
        figures["goodput_requests_per_second"] = rate * float(targets.met_by(ttft, tpot, e2el).mean())
    return figures


def _cache_use(served: Served) -> dict[str, Any]:
    busy = [each for each in served.schedulers if each.steps.count]
    used_seconds = seconds = peak_share = 0.0
    for scheduler in [each for each in busy if not each.policy.prefill_only] or busy:
        steps = scheduler.steps.columns
        spans, shares = steps["end"] - steps["start"], steps["used_bytes"] / scheduler.cache.capacity_bytes
        used_seconds, seconds = used_seconds + float(spans @ shares), seconds + float(spans.sum())
        peak_share = max(peak_share, scheduler.steps.peak_bytes / scheduler.cache.capacity_bytes)
    return {
        "kv_cache_mean_share": used_seconds / seconds,
        "kv_cache_peak_share": min(peak_share, 1.0),
        "preemptions": sum(each.preemptions for each in served.schedulers),
    }
