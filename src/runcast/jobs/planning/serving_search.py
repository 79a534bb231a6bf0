"""The fewest devices of one kind that serve a rate of requests within limits."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, sqrt
from typing import Any

import numpy as np

from runcast.base.errors import RuncastError
from runcast.base.options import Whole, declared, option
from runcast.base.units import format_seconds
from runcast.hardware.price_list import Price
from runcast.jobs.serving.fleet import STABLE_SHARE, STEADY_REQUESTS, latencies, run_steady, saturation_rate
from runcast.jobs.serving.replica import Replica, check_context, model_on, replica_of
from runcast.jobs.serving.traffic import Targets, Traffic
from runcast.runtimes.layout import MAX_DEVICES
from runcast.step.job import Job

_SIZES = (1, 2, 4, 8, 16, 32, 64)  # devices of one replica
_MOST_TP = 8
_SCREENING_REQUESTS = 500
# Tried on the best layout, where the user has left them open.
_SETTINGS = (
    {"max_num_batched_tokens": 2048},
    {"max_num_batched_tokens": 8192, "max_num_seqs": 1024},
    {"max_num_batched_tokens": 16384},
)


@declared
class ServingLimits(Targets):
    max_devices: Whole = option(1024, "The most devices to use together.")

    def __post_init__(self) -> None:
        if self.max_devices > MAX_DEVICES:
            raise RuncastError(f"max_devices is {self.max_devices:,}, over the limit of {MAX_DEVICES:,} devices.")


@dataclass(frozen=True, eq=False)
class ServingTrial:
    replica: Replica  # with the number of replicas in its deployment
    saturation: float  # of them all
    ratio: float  # of the worst figure to its limit
    miss: str  # that limit and figure

    @property
    def devices(self) -> int:
        return self.replica.devices


class ServingSearch:
    """A limit counts as met only if it still holds when every step takes the slow end of its interval."""

    def __init__(self, traffic: Traffic, limits: ServingLimits, slowdown: float = 1.0) -> None:
        self.traffic, self.limits = traffic, limits
        self.rate, self.slowdown = traffic.load.rate or 0.0, slowdown

    def best_for(self, job: Job) -> ServingTrial:
        """Or the one that came closest. Raises RuncastError if no layout can run at all."""
        best: ServingTrial | None = None
        failure, price = None, job.rental
        check_context(job, *self.traffic.longest)
        for layout in self._layouts(job):
            size = layout["tp"] * layout["pp"]
            if size > self._most_devices(best, price) or (
                best and layout["pp"] > 1 and best.replica.job.layout.pp == 1
            ):
                break
            try:
                best = self._better(best, self._replica(job, layout), price)
            except RuncastError as error:
                failure = error
        if best is None:
            raise failure or RuncastError(f"{job.trace.name} cannot be laid out on {job.device.name}.")
        layout = {name: getattr(best.replica.job.layout, name) for name in ("tp", "pp", "ep")}
        tried = {best.replica.policy}
        has_states = model_on(job, layout["tp"]).state_layers > 0
        for settings in _SETTINGS:
            if has_states:  # the cache then decides how many requests an engine may take
                settings = {"max_num_batched_tokens": settings["max_num_batched_tokens"]}
            if all(getattr(job.server, name) is None for name in settings):
                with suppress(RuncastError):  # larger steps may leave too little cache
                    if (replica := self._replica(job, layout | settings)).policy not in tried:
                        tried.add(replica.policy)
                        best = self._better(best, replica, price)
        return self._filling(best, price.rented(best.devices)) if price and best.ratio <= 1 else best

    def _filling(self, trial: ServingTrial, rented: int) -> ServingTrial:
        """A machine is paid for whole, so all its devices serve."""
        if rented > (most := self.limits.max_devices):
            miss = f"the limit of {most:,} devices with the {rented:,} that are rented together"
            return replace(trial, ratio=rented / most, miss=miss)
        dp = trial.replica.job.layout.dp
        replica = trial.replica.with_replicas(rented * dp // trial.devices)
        return replace(trial, replica=replica, saturation=self._saturation(replica, trial.saturation / dp))

    def _saturation(self, replica: Replica, of_one: float) -> float:
        """Of all the replicas. The more that share a conversation's turns, the more each must compute again."""
        if self.traffic.has_prefixes and replica.job.layout.dp > 1:
            return saturation_rate(replica, self.traffic)
        return of_one * replica.job.layout.dp

    def _layouts(self, job: Job) -> Iterator[dict[str, int]]:
        """Smallest first. A pipeline goes on where a node ends, or where the heads divide no further."""
        tp, most = 1, min(_MOST_TP, job.cluster.node_devices)
        model = model_on(job, tp)
        experts = min((each.routed.groups for each in model.launches if each.routed), default=1)
        for size in _SIZES:
            with suppress(RuncastError):
                if size <= most and model_on(job, size):
                    tp = size
            if size // tp > len(model.blocks):
                return
            for ep in (1, tp) if tp > 1 and experts % tp == 0 else (1,):
                yield {"tp": tp, "pp": size // tp, "ep": ep}

    def _replica(self, job: Job, settings: dict[str, Any]) -> Replica:
        job = job.changed(**settings)
        engine = job.engine.facts
        if not (engine.chunked_prefill or job.server.max_num_batched_tokens):
            # A step need only hold the longest request of this load, or of the context that the user has set.
            longest = job.server.max_model_len or sum(self.traffic.longest)
            job = job.changed(max_num_batched_tokens=max(engine.max_num_batched_tokens, longest))
        replica = replica_of(job)
        replica.check_fits(*self.traffic.longest)
        return replica.slowed(self.slowdown)

    def _most_devices(self, best: ServingTrial | None, price: Price | None) -> int:
        """That would cost less than the best so far."""
        if best is None or best.ratio > 1:
            return self.limits.max_devices
        rented = price.rented if price else int
        return bisect_left(range(1, best.devices), rented(best.devices), key=rented)

    def _better(self, best: ServingTrial | None, replica: Replica, price: Price | None) -> ServingTrial:
        if not (most := self._most_devices(best, price) // replica.devices):
            assert best is not None
            return best
        found = self._fewest(replica, most)
        return found if best is None or found.ratio <= 1 or found.ratio < best.ratio > 1 else best

    def _fewest(self, replica: Replica, most: int) -> ServingTrial:
        """Short runs find the number of replicas, and a full one confirms it."""
        saturation = saturation_rate(replica, self.traffic)
        low = min(ceil(self.rate * replica.intervals["tpot"][1] / (STABLE_SHARE * saturation)), most) - 1
        high = min(most, 4 * low + 4)
        if (trial := self._trial(replica, saturation, high)).ratio > 1:
            if high == most or (trial := self._trial(replica, saturation, most)).ratio > 1:
                return trial
            low, high = high, most
        while high - low > max(1, high // 50):
            middle = max(low + 1, int(sqrt(low * high)))
            low, high = (low, middle) if self._trial(replica, saturation, middle).ratio <= 1 else (middle, high)
        while (trial := self._trial(replica, saturation, high, STEADY_REQUESTS)).ratio > 1 and high < most:
            high = min(most, ceil(high * 1.05 * min(trial.ratio, 1.2)))
        return trial

    def _trial(
        self, replica: Replica, saturation: float, copies: int, requests: int = _SCREENING_REQUESTS
    ) -> ServingTrial:
        replica = replica.with_replicas(copies)
        saturation, limits = self._saturation(replica, saturation), self.limits
        slow, slow_start = replica.intervals["tpot"][1], replica.intervals["ttft"][1]
        if (highest := STABLE_SHARE * saturation / slow) < self.rate:
            return ServingTrial(
                replica, saturation, self.rate / highest, f"the rate with {highest:.3g} requests a second"
            )
        misses = [(0.0, "")]
        if limits.any:
            ttft, tpot, whole = latencies(run_steady(replica.slowed(slow), self.traffic, self.rate, requests))
            for name, limit, values, least in (
                ("first-token", limits.max_prefill_seconds, ttft, ttft.mean() / slow * slow_start),
                ("per-token", limits.max_decode_step_seconds, tpot, 0),
                ("latency", limits.max_latency_seconds, whole, 0),
            ):
                if limit:
                    reached = max(float(np.percentile(values, 99)), least)
                    words = f"the {name} limit of {format_seconds(limit)} with {format_seconds(reached)}"
                    misses.append((reached / limit, words))
        return ServingTrial(replica, saturation, *max(misses))
