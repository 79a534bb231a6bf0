"""Search for the fewest devices of each kind that serve a rate of requests within the limits."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, inf, sqrt

import numpy as np

from runcast.base.errors import RuncastError
from runcast.base.progress import progress
from runcast.base.units import format_seconds
from runcast.jobs.planning.candidate import Candidate, Miss, worst_first
from runcast.jobs.planning.checkpoints import checkpoint_of
from runcast.jobs.planning.evaluating import rented_devices
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.question import PlanQuestion
from runcast.jobs.planning.ranking import Findings, best_on_each_device
from runcast.jobs.planning.result import ServingChoice
from runcast.jobs.serving.fleet import STABLE_SHARE, STEADY_REQUESTS, latencies, run_steady
from runcast.jobs.serving.replica import Replica, check_context, replica_of
from runcast.jobs.serving.saturation import saturation_rate
from runcast.jobs.serving.simulation import simulate_load
from runcast.jobs.serving.traffic import Traffic
from runcast.step.job import Job
from runcast.step.serving import model_on

_REPLICA_SIZES = (1, 2, 4, 8, 16, 32, 64)  # in devices
_MAX_TP = 8
_SHORT_RUN_REQUESTS = 500
# Tried on the best layout, where the user has left them open.
_SETTINGS = (
    {"max_num_batched_tokens": 2048},
    {"max_num_batched_tokens": 8192, "max_num_seqs": 1024},
    {"max_num_batched_tokens": 16384},
)


def search_servers(question: PlanQuestion) -> Findings[ServingChoice]:
    """Finds one candidate for each device: the cheapest that meets the limits, or else the closest."""
    traffic = question.traffic
    assert traffic is not None
    findings = Findings[ServingChoice]()
    findings.notes.append("Limits hold for 99% of requests, even if steps take the slow end of their 80% interval.")
    checkpoint = checkpoint_of(question.jobs[0].trace)
    starting_notes: dict[Candidate[ServingChoice], tuple[str, ...]] = {}
    with progress("Searching", len(question.jobs)) as advance:
        for job in question.jobs:
            try:
                trial = _DeviceSearch(job, traffic, question.limits, question.slowdown).run()
            except RuncastError as error:
                findings.errors[job.device.name] = str(error)
            else:
                choice = _simulated(trial, traffic, question.limits)
                if commands := trial.replica.commands(checkpoint, sum(traffic.longest)):
                    choice = replace(choice, command=commands.first, worker_commands=commands.others)
                    notes = commands.notes
                else:
                    notes = (_how_to_start(choice),)
                findings.candidates.append(candidate := _candidate(trial, choice))
                starting_notes[candidate] = notes
            advance(1)
    if best := best_on_each_device(findings):
        findings.notes += starting_notes[best[0]]
    return findings


@dataclass(frozen=True, eq=False)
class _Trial:
    """A number of replicas, held to the limits by a run that is too rough to report."""

    replica: Replica  # with that number in its layout
    saturation: float  # requests a second, of them all
    misses: tuple[Miss, ...]

    @property
    def miss_ratio(self) -> float:
        """That of the worst miss, or 1 if it meets every limit."""
        return self.misses[0].ratio if self.misses else 1.0


def _simulated(trial: _Trial, traffic: Traffic, limits: Limits) -> ServingChoice:
    simulation = simulate_load(trial.replica, traffic, limits, trial.saturation)
    price = trial.replica.job.rental
    cost_per_hour = price.per_hour * price.rented(simulation.devices) if price else None
    return ServingChoice(**vars(simulation), cost_per_hour=cost_per_hour)


def _candidate(trial: _Trial, choice: ServingChoice) -> Candidate[ServingChoice]:
    return Candidate(
        job=trial.replica.job,
        answer=choice,
        description=choice.description,
        device_hours=rented_devices(trial.replica.job, choice.devices),
        seconds=choice.e2el_seconds or inf,
        fits=True,
        misses=trial.misses,
    )


def _how_to_start(choice: ServingChoice) -> str:
    return (
        f"Start {choice.engine} with steps of up to {choice.max_num_batched_tokens:,} tokens and "
        f"{choice.max_num_seqs:,} requests."
    )


class _DeviceSearch:
    """A limit counts as met only if it still holds when every step takes the slow end of its interval."""

    def __init__(self, job: Job, traffic: Traffic, limits: Limits, slowdown: float) -> None:
        self.job, self.traffic, self.limits, self.slowdown = job, traffic, limits, slowdown
        self.rate = traffic.load.rate or 0.0

    def run(self) -> _Trial:
        """The cheapest trial that meets the limits, or else the closest. Raises RuncastError if no layout runs."""
        check_context(self.job, *self.traffic.longest)
        best = self._with_best_settings(self._best_layout())
        return best if best.misses or not self.job.rental else self._filling_machines(best)

    def _best_layout(self) -> _Trial:
        best: _Trial | None = None
        failure = RuncastError(f"{self.job.trace.name} cannot be laid out on {self.job.device.name}.")
        for job in self._layouts():
            if job.layout.devices > self._max_devices(best):
                break
            if best and best.replica.job.layout.pp == 1 and job.layout.pp > 1:  # a pipeline is only for what must fit
                break
            try:
                best = self._better(best, self._replica(job))
            except RuncastError as error:
                failure = error
        if best is None:
            raise failure
        return best

    def _layouts(self) -> Iterator[Job]:
        """One replica's, smallest first. A pipeline goes on where a node ends, or where the heads divide no further."""
        tp, max_tp = 1, min(_MAX_TP, self.job.cluster.node_devices)
        model = model_on(self.job, tp)
        experts = min((each.routed.groups for each in model.launches if each.routed), default=1)
        for size in _REPLICA_SIZES:
            with suppress(RuncastError):
                if size <= max_tp and model_on(self.job, size):
                    tp = size
            pp = size // tp
            if pp > len(model.blocks):
                return
            yield self.job.changed(tp=tp, pp=pp, ep=1)
            if tp > 1 and experts % tp == 0:
                yield self.job.changed(tp=tp, pp=pp, ep=tp)

    def _with_best_settings(self, best: _Trial) -> _Trial:
        layout = best.replica.job.layout
        job = self.job.changed(tp=layout.tp, pp=layout.pp, ep=layout.ep)
        has_states = model_on(self.job, layout.tp).state_layers > 0
        tried = {best.replica.policy}
        for settings in _SETTINGS:
            if has_states:  # the cache then decides how many requests an engine may take
                settings = {"max_num_batched_tokens": settings["max_num_batched_tokens"]}
            if any(getattr(job.server, name) is not None for name in settings):
                continue
            with suppress(RuncastError):  # larger steps may leave too little cache
                replica = self._replica(job.changed(**settings))
                if replica.policy not in tried:
                    tried.add(replica.policy)
                    best = self._better(best, replica)
        return best

    def _filling_machines(self, trial: _Trial) -> _Trial:
        """A machine is paid for whole, so all its devices serve."""
        used, allowed = trial.replica.devices, self.limits.max_devices
        rented = rented_devices(self.job, used)
        if rented > allowed:
            miss = Miss(
                f"the limit of {allowed:,} devices", f"the {rented:,} that are rented together", rented / allowed
            )
            return replace(trial, misses=(miss,))
        dp = trial.replica.job.layout.dp
        replica = trial.replica.with_replicas(rented * dp // used)
        return replace(trial, replica=replica, saturation=self._saturation(replica, trial.saturation / dp))

    def _replica(self, job: Job) -> Replica:
        engine = job.engine.facts
        if not (engine.chunked_prefill or job.server.max_num_batched_tokens):
            # A step need only hold the longest request of this load, or of the context that the user has set.
            longest = job.server.max_model_len or sum(self.traffic.longest)
            job = job.changed(max_num_batched_tokens=max(engine.max_num_batched_tokens, longest))
        replica = replica_of(job)
        replica.check_fits(*self.traffic.longest)
        return replica.slowed(self.slowdown)

    def _max_devices(self, best: _Trial | None) -> int:
        """The most devices that would cost less than the best trial so far."""
        if best is None or best.misses:
            return self.limits.max_devices
        used = best.replica.devices
        return bisect_left(range(1, used), rented_devices(self.job, used), key=lambda n: rented_devices(self.job, n))

    def _better(self, best: _Trial | None, replica: Replica) -> _Trial:
        """The best trial so far, unless some number of this replica is cheaper or comes closer to the limits."""
        max_replicas = self._max_devices(best) // replica.devices
        if best and not max_replicas:
            return best
        found = self._fewest_replicas(replica, max_replicas)
        if best is None or not found.misses or found.miss_ratio < best.miss_ratio:
            return found
        return best

    def _fewest_replicas(self, replica: Replica, max_replicas: int) -> _Trial:
        """Short runs find the number of replicas, and a full one confirms it."""
        saturation = saturation_rate(replica, self.traffic)

        def trial_of(replicas: int, requests: int = _SHORT_RUN_REQUESTS) -> _Trial:
            return self._trial(replica.with_replicas(replicas), saturation, requests)

        for_the_rate = ceil(self.rate * replica.intervals["tpot"][1] / (STABLE_SHARE * saturation))
        too_few = min(for_the_rate, max_replicas) - 1
        enough = min(4 * for_the_rate, max_replicas)
        trial = trial_of(enough)
        if trial.misses and enough < max_replicas:
            too_few, enough = enough, max_replicas
            trial = trial_of(enough)
        if trial.misses:
            return trial

        while enough - too_few > max(1, enough // 50):
            middle = max(too_few + 1, int(sqrt(too_few * enough)))
            if trial_of(middle).misses:
                too_few = middle
            else:
                enough = middle

        trial = trial_of(enough, STEADY_REQUESTS)
        while trial.misses and enough < max_replicas:
            enough = min(max_replicas, ceil(enough * 1.05 * min(trial.miss_ratio, 1.2)))
            trial = trial_of(enough, STEADY_REQUESTS)
        return trial

    def _trial(self, replica: Replica, saturation_of_one: float, requests: int) -> _Trial:
        saturation = self._saturation(replica, saturation_of_one)
        highest_rate = STABLE_SHARE * saturation / replica.intervals["tpot"][1]
        if highest_rate < self.rate:
            miss = Miss("the rate", f"{highest_rate:.3g} requests a second", self.rate / highest_rate)
            return _Trial(replica, saturation, (miss,))
        return _Trial(replica, saturation, self._latency_misses(replica, requests) if self.limits.any else ())

    def _saturation(self, replica: Replica, of_one: float) -> float:
        """That of all the replicas. The more that share a conversation's turns, the more each must compute again."""
        if self.traffic.has_prefixes and replica.job.layout.dp > 1:
            return saturation_rate(replica, self.traffic)
        return of_one * replica.job.layout.dp

    def _latency_misses(self, replica: Replica, requests: int) -> tuple[Miss, ...]:
        limits = self.limits
        slow_step, slow_first_token = replica.intervals["tpot"][1], replica.intervals["ttft"][1]
        ttft, tpot, e2el = latencies(run_steady(replica.slowed(slow_step), self.traffic, self.rate, requests))
        # The first token has a wider interval of its own, which is that of its mean.
        first_token = max(np.percentile(ttft, 99), ttft.mean() / slow_step * slow_first_token)
        misses = [
            Miss(f"the {name} limit of {format_seconds(limit)}", format_seconds(reached), reached / limit)
            for name, limit, reached in (
                ("first-token", limits.max_prefill_seconds, float(first_token)),
                ("per-token", limits.max_decode_step_seconds, float(np.percentile(tpot, 99))),
                ("latency", limits.max_latency_seconds, float(np.percentile(e2el, 99))),
            )
            if limit and reached > limit
        ]
        return worst_first(misses)
