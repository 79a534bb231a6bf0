"""A plan for a timed file: the layout and the fleet for its peak, and the fewest replicas for each of its hours."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from runcast.base.progress import progress
from runcast.base.units import format_seconds
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.question import PlanQuestion
from runcast.jobs.planning.ranking import Findings, best_on_each_device
from runcast.jobs.planning.result import HourlyFleet, ServingChoice
from runcast.jobs.planning.serving_limits import Tails, at_slow_end
from runcast.jobs.planning.serving_search import candidate_of, cheapest_trials
from runcast.jobs.planning.serving_sizing import Guess, Trial, fewest_replicas
from runcast.jobs.serving.busy_stretches import Stretch, busiest_stretches
from runcast.jobs.serving.fleet import latencies, run_load
from runcast.jobs.serving.hours import HOUR_SECONDS, HourOfFile
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.traffic import Traffic

_MOST_REPLAYED_ON_ALL = 20_000  # a longer file is replayed whole only on the best device


def search_hours(question: PlanQuestion) -> Findings[ServingChoice]:
    """Every device is sized for the peak. The cheapest is then sized hour by hour, which may show a harder hour."""
    traffic, limits = question.traffic, question.limits
    assert traffic is not None
    hours = busiest_stretches(traffic)
    peak = max((stretch for _, stretch in hours if stretch), key=lambda stretch: stretch.work_per_second)
    findings = Findings[ServingChoice]()
    trials = cheapest_trials(question, traffic.part(peak.rows, peak.seconds, replays=False), findings.errors)
    fleets = [_Fleet(trial, traffic, limits, peak) for trial in trials]
    while True:
        findings.candidates = [fleet.candidate for fleet in fleets]
        if not (ranked := best_on_each_device(findings)):
            return findings
        best = fleets[findings.candidates.index(ranked[0])]
        if best.hourly:
            break
        if hardest := best.size_by_the_hour(hours):
            for fleet in fleets:
                fleet.grow_for(hardest)

    findings.candidates[fleets.index(best)] = replace(best.candidate, answer=best.choice_for_the_file(hours))
    findings.notes += [_how_it_was_sized(peak, hours), *best.starting_notes]
    if missed := best.missed_hours:
        findings.notes.append(
            f"In {len(missed):,} of the hours, the first at {missed[0]}, over 1% of the requests miss a limit however "
            "many replicas there are. Those hours keep the fleet for the peak, which meets the limits over the file."
        )
    if len(traffic.listed) > _MOST_REPLAYED_ON_ALL and len(ranked) > 1:
        findings.notes.append("The other devices' latencies and highest rates are those of the busiest minutes alone.")
    return findings


class _Fleet:
    """The replicas of one device's layout that serve every part of the file that has been tried."""

    def __init__(self, trial: Trial, traffic: Traffic, limits: Limits, peak: Stretch) -> None:
        self.traffic, self.limits, self.peak = traffic, limits, peak
        self.at_peak = traffic.part(peak.rows, peak.seconds)
        self.shown = traffic if len(traffic.listed) <= _MOST_REPLAYED_ON_ALL else self.at_peak
        self.hourly: list[Trial | None] = []
        self.missed_hours: list[str] = []  # that no number of replicas keeps within a limit on latency
        self._take(self._fewest(trial.replica, self.at_peak, _guess(trial.replica)))

    def _take(self, trial: Trial) -> None:
        self.trial = replace(trial, saturation=None)  # that was for the lengths of one stretch
        candidate, self.starting_notes = candidate_of(self.trial, self.shown, self.limits)
        if self.shown is not self.traffic:  # a fleet that is busy for minutes says nothing of a day's cost
            answer = replace(candidate.answer, cost_per_million_tokens=None, cost_per_million_requests=None)
            candidate = replace(candidate, answer=answer)
        self.candidate = candidate

    @cached_property
    def _serves_the_file(self) -> bool:
        return _meets_limits(self.trial.replica, self.traffic, self.limits)

    def _fewest(self, replica: Replica, part: Traffic, guess: Guess) -> Trial:
        return fewest_replicas(replica, part, self.limits, guess)

    def grow_for(self, part: Traffic) -> None:
        if not (self.hourly or self.trial.misses):
            self._grow([self._fewest(self.trial.replica, part, _guess(self.trial.replica))])

    def _grow(self, trials: Iterable[Trial]) -> bool:
        largest = _largest([self.trial, *trials])
        if grew := bool(largest.misses or largest.replica.devices > self.trial.replica.devices):
            self._take(largest)
        return grew

    def size_by_the_hour(self, hours: Sequence[tuple[HourOfFile, Stretch | None]]) -> Traffic | None:
        """Returns the part of the file that needs the most, if that is more than the peak does."""
        parts: dict[Trial, Traffic] = {}
        with progress("Sizing each hour", len(hours)) as advance:
            for hour, stretch in hours:
                trial = None
                if stretch:
                    trial, part = self._for_hour(hour, stretch)
                    if trial.misses and trial.misses[0].final and self._serves_the_file:
                        self.missed_hours.append(hour.start)
                        trial = self.trial
                    parts[trial] = part
                self.hourly.append(trial)
                if trial and trial.misses:
                    break
                advance(1)
        return parts[max(parts, key=_need)] if self._grow(parts) else None

    def _for_hour(self, hour: HourOfFile, stretch: Stretch) -> tuple[Trial, Traffic]:
        """With the part that decided it: the busiest minutes, or the whole hour if it has a burst outside them."""
        part, trial = self.traffic.part(stretch.rows, stretch.seconds), self.trial
        if stretch != self.peak:
            share = stretch.work_per_second / self.peak.work_per_second
            trial = self._fewest(trial.replica, part, _guess(trial.replica, share))
        whole = self.traffic.part(hour.rows, hour.seconds)
        if trial.misses or stretch.rows == hour.rows or _meets_limits(trial.replica, whole, self.limits):
            return trial, part
        return _largest([trial, self._fewest(trial.replica, whole, _guess(trial.replica))]), whole

    def choice_for_the_file(self, hours: Sequence[tuple[HourOfFile, Stretch | None]]) -> ServingChoice:
        choice = self.candidate.answer
        if self.shown is not self.traffic:
            choice = candidate_of(self.trial, self.traffic, self.limits)[0].answer
        if len(hours) == 1:
            return choice
        fleets = tuple(self._hourly_fleet(*hour, trial) for hour, trial in zip(hours, self.hourly, strict=True))
        if choice.cost_per_hour is None:
            return replace(choice, hourly_fleets=fleets)
        return replace(
            choice,
            hourly_fleets=fleets,
            cost_with_hourly_fleets=sum(fleet.cost or 0.0 for fleet in fleets),
            cost_with_peak_fleet=choice.cost_per_hour * sum(fleet.seconds for fleet in fleets) / HOUR_SECONDS,
        )

    def _hourly_fleet(self, hour: HourOfFile, stretch: Stretch | None, trial: Trial | None) -> HourlyFleet:
        price = self.trial.replica.job.rental
        if stretch is None or trial is None:
            return HourlyFleet(start=hour.start, seconds=hour.seconds, requests=0, cost=0.0 if price else None)
        replica = trial.replica
        return HourlyFleet(
            start=hour.start,
            seconds=hour.seconds,
            requests=hour.rows.stop - hour.rows.start,
            peak_requests_per_second=stretch.rate,
            dp=replica.job.layout.dp,
            prefill_replicas=replica.job.server.prefill_replicas,
            devices=replica.devices,
            cost=price.per_hour * price.rented(replica.devices) * hour.seconds / HOUR_SECONDS if price else None,
        )


def _guess(replica: Replica, share: float = 1.0) -> Guess:
    return Guess(share * replica.groups, share * replica.prefill.groups if replica.prefill else None)


def _need(trial: Trial) -> tuple[float, int]:
    return trial.miss_ratio, trial.replica.devices


def _largest(trials: Sequence[Trial]) -> Trial:
    """Each pool as large as any of them has it. If one of them misses a limit, it is the one that misses most."""
    hardest = max(trials, key=_need)
    if hardest.misses:
        return hardest
    replica = hardest.replica.with_groups(max(trial.replica.groups for trial in trials))
    if prefills := [trial.replica.prefill for trial in trials if trial.replica.prefill]:
        replica = replica.with_prefill(max(prefills, key=lambda prefill: prefill.groups))
    return Trial(replica, ())


def _meets_limits(replica: Replica, traffic: Traffic, limits: Limits) -> bool:
    if not limits.any:
        return True
    tails = Tails(*np.percentile(latencies(run_load(at_slow_end(replica), traffic)), 99, axis=1).tolist())
    return not tails.misses(Tails.allowed_by(limits))


def _how_it_was_sized(peak: Stretch, hours: Sequence[tuple[HourOfFile, Stretch | None]]) -> str:
    whole = "each hour" if len(hours) > 1 else "the file"
    return (
        f"Limits hold for 99% of the requests of {whole} and of its busiest minutes, even if steps take the slow end "
        f"of their 80% interval. The peak is {format_seconds(peak.seconds)} of {peak.rate:.3g} requests a second."
    )
