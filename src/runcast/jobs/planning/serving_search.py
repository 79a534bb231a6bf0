"""Search for the fewest devices of each kind that serve a rate of requests within the limits."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from math import ceil, inf
from typing import TypeVar

from runcast.base.errors import RuncastError
from runcast.base.forking import results_of
from runcast.base.progress import progress
from runcast.jobs.planning.candidate import Candidate
from runcast.jobs.planning.evaluating import rented_devices
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.question import PlanQuestion
from runcast.jobs.planning.ranking import Findings, best_on_each_device
from runcast.jobs.planning.result import ServingChoice
from runcast.jobs.planning.serving_commands import commands_for
from runcast.jobs.planning.serving_limits import LOW_ACCEPTANCE, assumes_acceptance
from runcast.jobs.planning.serving_proposals import Proposal, Screen
from runcast.jobs.planning.serving_screen import MeanRequest
from runcast.jobs.planning.serving_sizing import Guess, Trial, fewest_replicas
from runcast.jobs.planning.serving_traced import fewest_traced_replicas
from runcast.jobs.serving.fleet import run_brief
from runcast.jobs.serving.replica import Replica, check_context
from runcast.jobs.serving.simulation import SimulatedRun, simulate_load, summarise
from runcast.jobs.serving.traced_steps import has_traced_steps
from runcast.jobs.serving.traffic import Targets, Traffic
from runcast.step.job import Job

T = TypeVar("T")

# How much better than the screen's estimates a deployment may turn out: its rate, and its latencies when idle.
_RATE_OPTIMISM, _LATENCY_OPTIMISM = 1.08, 1.15
_MOST_TRIALS = 4  # of proposals on one device


def search_servers(question: PlanQuestion) -> Findings[ServingChoice]:
    """Finds one candidate for each device: the cheapest that meets the limits, or else the closest."""
    traffic = question.traffic
    assert traffic is not None
    findings = Findings[ServingChoice]()
    findings.notes.append("Limits hold for 99% of requests, even if steps take the slow end of their 80% interval.")

    def planned(job: Job) -> tuple[Candidate[ServingChoice], Replica, tuple[str, ...]]:
        trial = _cheapest_trial(job, traffic, question)
        candidate, notes = candidate_of(trial, traffic, question.limits)
        return candidate, trial.replica, notes

    starting_notes = {}
    for candidate, replica, notes in _on_each_device(planned, question, findings.errors):
        # A simulation that comes from a fork has left its requests behind. A chart runs them again.
        answer = replace(candidate.answer, _run=SimulatedRun(replica, traffic, None))
        starting_notes[replace(candidate, answer=answer)] = notes
    findings.candidates += starting_notes
    if best := best_on_each_device(findings):
        findings.notes += starting_notes[best[0]]
    return findings


def cheapest_trials(question: PlanQuestion, traffic: Traffic, errors: dict[str, str]) -> list[Trial]:
    """One for each device. A device on which nothing runs is added to `errors`."""
    return _on_each_device(lambda job: _cheapest_trial(job, traffic, question), question, errors)


def _cheapest_trial(job: Job, traffic: Traffic, question: PlanQuestion) -> Trial:
    if has_traced_steps(job.trace):
        return fewest_traced_replicas(job, traffic, question.limits)
    return _DeviceSearch(job, traffic, question).run()


def _on_each_device(search: Callable[[Job], T], question: PlanQuestion, errors: dict[str, str]) -> list[T]:
    def attempt(job: Job) -> T | RuncastError:
        try:
            return search(job)
        except RuncastError as error:
            return error

    jobs, trace = question.jobs, question.jobs[0].trace
    # A model that answers in one pass is traced at each size, and torch does not survive a fork.
    searching = (
        nullcontext(map(attempt, jobs)) if has_traced_steps(trace) else results_of(attempt, jobs, shared=[trace])
    )
    found: list[T] = []
    with searching as results, progress("Searching", len(jobs)) as advance:
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, RuncastError):
                errors[job.device.name] = str(result)
            else:
                found.append(result)
            advance(1)
    return found


def candidate_of(trial: Trial, traffic: Traffic, limits: Limits) -> tuple[Candidate[ServingChoice], tuple[str, ...]]:
    """The trial simulated in full, and the notes on how to start it."""
    commands = commands_for(trial.replica, traffic)
    choice = _simulated(trial, traffic, limits).started_by(commands)
    notes = commands.notes
    if assumes_acceptance(trial.replica):
        notes = (f"The limits also hold if a drafted token is accepted with a chance of only {LOW_ACCEPTANCE}.", *notes)
    return _candidate(trial, choice), notes


def _simulated(trial: Trial, traffic: Traffic, limits: Limits) -> ServingChoice:
    simulation = simulate_load(trial.replica, traffic, limits, trial.saturation)
    price = trial.replica.job.rental
    cost_per_hour = price.per_hour * price.rented(simulation.devices) if price else None
    return ServingChoice(**vars(simulation), cost_per_hour=cost_per_hour)


def _candidate(trial: Trial, choice: ServingChoice) -> Candidate[ServingChoice]:
    return Candidate(
        job=trial.replica.job,
        answer=choice,
        description=choice.description,
        device_hours=rented_devices(trial.replica.job, choice.devices),
        seconds=choice.e2el_seconds or inf,
        fits=True,
        misses=trial.misses,
    )


class _DeviceSearch:
    """Simulates the screen's proposals, from the cheapest, until none that is left could be cheaper than the best."""

    def __init__(self, job: Job, traffic: Traffic, question: PlanQuestion) -> None:
        check_context(job, *traffic.longest)
        self.job, self.traffic, self.question = job, traffic, question
        self.screen = Screen(job, traffic, question, MeanRequest(traffic.mean_prompt, traffic.mean_output))
        self.tried: dict[Proposal, Trial] = {}
        self.best: Trial | None = None  # that meets the limits
        self.best_cost = inf  # in rented devices, with its premium
        self.most_idle_ratio = _LATENCY_OPTIMISM  # of a proposal that may meet the limits

    def run(self) -> Trial:
        """The cheapest trial that meets the limits, or else the closest. Raises RuncastError if no layout runs."""
        if self.traffic.has_prefixes or self.traffic.load.prefix_tokens:
            self._screen_with_hits()
        while len(self.tried) < (_MOST_TRIALS if self.best else 2 * _MOST_TRIALS) and (proposal := self._next()):
            self._try(proposal)
        if self.best:
            return self.best
        if not self.screen.proposals:
            raise self.screen.failure
        if (closest := min(self.screen.proposals, key=self._distance)) not in self.tried:
            self._try(closest)
        return min(self.tried.values(), key=lambda trial: trial.miss_ratio)

    def _screen_with_hits(self) -> None:
        """A run of the likeliest deployment shows how much of a prompt the caches hold."""
        if (proposal := self._next()) is None:
            return
        pool = proposal.pools[-1]
        groups = min(ceil(pool.groups), self.question.limits.max_devices // pool.replica.group_devices)
        replica, traffic = pool.replica.with_groups(groups), self.traffic
        served = run_brief(replica, traffic, traffic.offered_rate or 0.0)
        hit_share = summarise(replica, traffic, served, Targets(), None).prefix_hit_share or 0.0
        request = MeanRequest(traffic.mean_prompt, traffic.mean_output, hit_share * traffic.mean_prompt)
        self.screen = Screen(self.job, traffic, self.question, request)

    def _next(self) -> Proposal | None:
        while True:
            proposal = min(filter(self._may_be_best, self.screen.proposals), key=_order, default=None)
            if self.screen.next_cost >= min(proposal.cost() if proposal else inf, self.best_cost):
                return proposal
            self.screen.widen()

    def _may_be_best(self, proposal: Proposal) -> bool:
        if proposal in self.tried or proposal.idle_ratio > self.most_idle_ratio:
            return False
        cost = proposal.cost(1 / _RATE_OPTIMISM)
        return cost < self.best_cost and cost <= proposal.premium * self.question.limits.max_devices

    def _distance(self, proposal: Proposal) -> tuple[float, float]:
        """From the limits, as the screen expects it."""
        too_many = sum(each.devices for each in proposal.pools) / self.question.limits.max_devices
        return max(proposal.idle_ratio, too_many) * proposal.premium, proposal.cost()

    def _try(self, proposal: Proposal) -> None:
        limits = self.question.limits
        if self.best:  # only fewer devices are of use
            limits = replace(limits, max_devices=min(ceil(self.best_cost / proposal.premium) - 1, limits.max_devices))
        guess = Guess(*(each.groups for each in proposal.pools))
        trial = self.tried[proposal] = fewest_replicas(proposal.replica, self.traffic, limits, guess)
        if not trial.misses:
            self.best, self.best_cost = trial, proposal.premium * rented_devices(self.job, trial.replica.devices)
        elif not self.best and trial.misses[0].final and proposal.idle_ratio:
            # It misses a latency however many there are, and so will those that are not clearly faster.
            self.most_idle_ratio = min(self.most_idle_ratio, _LATENCY_OPTIMISM * proposal.idle_ratio / trial.miss_ratio)


def _order(proposal: Proposal) -> tuple[float, int, float]:
    """Among those of one cost, the smallest replica is the simplest."""
    size = max(each.replica.group_devices for each in proposal.pools)
    return proposal.cost(), size, sum(each.devices for each in proposal.pools)
