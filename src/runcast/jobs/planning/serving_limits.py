"""How a plan for a rate holds servers to its limits: for 99% of requests, at the slow end of every interval."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

from runcast.base.units import format_apart, format_seconds
from runcast.jobs.planning.candidate import Miss, worst_first
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.traffic import Targets

LOW_ACCEPTANCE = 0.5  # of a drafted token, where the user has not said what their requests get


class Tails(NamedTuple):
    """In seconds: the 99th percentiles of a request's latencies, or the limits on them."""

    first_token: float = inf
    per_token: float = inf
    latency: float = inf

    @classmethod
    def allowed_by(cls, targets: Targets) -> "Tails":
        limits = targets.max_prefill_seconds, targets.max_decode_step_seconds, targets.max_latency_seconds
        return cls(*(limit or inf for limit in limits))

    def against(self, limits: "Tails") -> float:
        """The worst ratio to its limit."""
        return max(reached / limit for reached, limit in zip(self, limits, strict=True))

    def misses(self, limits: "Tails") -> tuple[Miss, ...]:
        misses = []
        for name, seconds, limit in zip(("first-token", "per-token", "latency"), self, limits, strict=True):
            if seconds > limit:
                allowed, reached = format_apart(format_seconds, limit, seconds)
                misses.append(Miss(f"the {name} limit of {allowed}", reached, seconds / limit, final=True))
        return worst_first(misses)


def assumes_acceptance(replica: Replica) -> bool:
    settings = replica.job.server
    return bool(settings.num_speculative_tokens) and settings.acceptance_rate is None


def with_few_accepted(replica: Replica) -> Replica:
    """Of its drafts, where that chance is only assumed."""
    if not assumes_acceptance(replica):
        return replica
    accepted = replace(replica.job.server, acceptance_rate=LOW_ACCEPTANCE).accepted_tokens
    return replace(replica, policy=replica.policy._replace(accepted_tokens=accepted))


def at_slow_end(replica: Replica) -> Replica:
    return with_few_accepted(replica).slowed(replica.intervals["tpot"][1])


def first_token_factor(replica: Replica) -> float:
    """The first token has a wider interval of its own, that of its mean. This takes a slowed mean to its end."""
    return replica.intervals["ttft"][1] / replica.intervals["tpot"][1]
