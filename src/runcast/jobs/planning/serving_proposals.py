"""The deployments on one kind of device that are worth simulating, cheapest first by the screen's estimates."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil, inf
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.jobs.planning.evaluating import rented_devices
from runcast.jobs.planning.question import PlanQuestion
from runcast.jobs.planning.serving_limits import Tails
from runcast.jobs.planning.serving_screen import MeanRequest, Role, estimate
from runcast.jobs.planning.serving_sizing import decode_limits, prefill_limits
from runcast.jobs.planning.serving_space import (
    GROUP_SIZES,
    may_separate,
    planned_replica,
    shared_expert_layouts,
    tensor_layouts,
    variants,
    with_other_limits,
)
from runcast.jobs.serving.needed_settings import only_decoding
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.traffic import Traffic
from runcast.runtimes.layout import Layout
from runcast.step.job import Job
from runcast.step.serving import model_on

# Separate pools, drafts and a narrower cache are more to run and to trust, so each must make a plan this much cheaper.
LEAST_SAVING = 1.1
_LEAST_GAIN_FROM_LIMITS = 1.03  # for a step's limits to differ from the engine's defaults
_MOST_GAIN_FROM_LIMITS = 1.6  # against the best layout so far, past which other limits are not tried
_MOST_PIPELINES = 3


class Screened(NamedTuple):
    """A replica in one role, and how many the screen expects the load to need."""

    replica: Replica
    groups: float
    idle_ratio: float  # of the worst latency to its limit, at the lightest load

    @property
    def devices(self) -> float:
        return self.groups * self.replica.group_devices

    def whole_devices(self, share: float = 1.0) -> int:
        return ceil(self.groups * share) * self.replica.group_devices

    @property
    def rank(self) -> tuple[float, float]:
        return max(self.idle_ratio, 1), self.devices


@dataclass(frozen=True, eq=False)
class Proposal:
    pools: tuple[Screened, ...]  # the one that decodes, and any that only prefills
    premium: float  # on its cost, for what it adds to the plainest deployment

    @property
    def replica(self) -> Replica:
        decode, *prefill = (each.replica for each in self.pools)
        return decode.with_prefill(*prefill) if prefill else decode

    @property
    def idle_ratio(self) -> float:
        return max(each.idle_ratio for each in self.pools)

    def cost(self, share: float = 1.0) -> float:
        """In rented devices with the premium, if each pool needs that share of the replicas that are expected."""
        devices = sum(each.whole_devices(share) for each in self.pools)
        return self.premium * rented_devices(self.pools[0].replica.job, devices)


class Screen:
    """Goes through the sizes of a replica from the smallest, and only as far as it is asked to."""

    def __init__(self, job: Job, traffic: Traffic, question: PlanQuestion, request: MeanRequest) -> None:
        self.traffic, self.request, self.slowdown = traffic, request, question.slowdown
        self.limits, self.max_devices = Tails.allowed_by(question.limits), question.limits.max_devices
        self.job, self.variants = job, variants(job, question.search)
        self.separates, self.must_separate = may_separate(job, question.search), question.search.separate_prefill
        self.failure = RuncastError(f"{job.trace.name} cannot be laid out on {job.device.name}.")
        self.proposals: list[Proposal] = []
        self._sizes = [size for size in GROUP_SIZES if size <= self.max_devices]
        self._screened: dict[tuple[int, Role], list[Screened]] = {}  # by the number of the variant
        self._pipelines_left = [_MOST_PIPELINES] * len(self.variants)

    @property
    def next_cost(self) -> float:
        """The least that any proposal may cost which is not yet made."""
        return rented_devices(self.job, self._sizes[0]) if self._sizes else inf

    def widen(self) -> None:
        """Make the proposals that have a replica of the next size."""
        size = self._sizes.pop(0)
        for number, job in enumerate(self.variants):
            changes = job.server.num_speculative_tokens != self.job.server.num_speculative_tokens
            premium = LEAST_SAVING ** (changes + (job.server.kv_cache_dtype != self.job.server.kv_cache_dtype))
            for replica in self._replicas(number, size):
                others = _OtherLimits(job, replica, self.traffic)
                if not self.must_separate:
                    self.proposals.append(Proposal((self._screen(number, "both", others),), premium))
                if self.separates and replica.job.layout.pp == 1:  # engines hand no pipeline's cache over
                    self.proposals += [Proposal(pair, premium * LEAST_SAVING) for pair in self._pairs(number, others)]

    def _replicas(self, number: int, size: int) -> Iterator[Replica]:
        """A pipeline is only for what fits no other way. Replicas that share experts have the least tp that fits."""
        job = self.variants[number]
        for layout in tensor_layouts(job, size):
            drafts_were_added = job.server.num_speculative_tokens != self.job.server.num_speculative_tokens
            if layout.pp > 1 and (self._pipelines_left[number] <= 0 or drafts_were_added):
                continue
            if replica := self._fitting(job, layout):
                is_last = layout.ep > 1 or len(tensor_layouts(job, size)) == 1
                self._pipelines_left[number] = 0 if layout.pp == 1 else self._pipelines_left[number] - is_last
                yield replica
        for layout in shared_expert_layouts(job, size):
            if replica := self._fitting(job, layout):
                yield replica
                break

    def _fitting(self, job: Job, layout: Layout) -> Replica | None:
        try:
            return planned_replica(job, layout, self.traffic)
        except RuncastError as error:
            if job is self.variants[0] and layout.dp == 1:
                self.failure = error
            return None

    def _pairs(self, number: int, others: "_OtherLimits") -> Iterator[tuple[Screened, Screened]]:
        """The new layout in each role, with every earlier one in the other."""
        decode = self._screen(number, "decode", others)
        yield from ((decode, each) for each in self._screened.get((number, "prefill"), ()) if self._suit(decode, each))
        prefill = self._screen(number, "prefill", others)
        yield from ((each, prefill) for each in self._screened[number, "decode"] if self._suit(each, prefill))

    def _suit(self, decode: Screened, prefill: Screened) -> bool:
        """Recurrent states are handed over only between equal shares of a layer."""
        tp = decode.replica.job.layout.tp
        fits = decode.replica.group_devices + prefill.replica.group_devices <= self.max_devices
        return fits and (tp == prefill.replica.job.layout.tp or not model_on(self.job, tp).state_layers)

    def _screen(self, number: int, role: Role, others: "_OtherLimits") -> Screened:
        """With the best limits on a step, if the layout comes near enough to the best for those to matter."""
        earlier = self._screened.setdefault((number, role), [])
        best = self._estimated(others.default, role)
        rival = min((each.rank for each in earlier), default=(inf, inf))
        if best.groups > 1 and (best.idle_ratio > 1 or (1, best.devices / _MOST_GAIN_FROM_LIMITS) < rival):
            for other in (self._estimated(replica, role) for replica in others.replicas):
                if (other.rank[0], other.devices * _LEAST_GAIN_FROM_LIMITS) < best.rank:
                    best = other
        earlier.append(best)
        return best

    def _estimated(self, replica: Replica, role: Role) -> Screened:
        replica = (only_decoding(replica) if role == "decode" else replica).slowed(self.slowdown)
        limits, rate = self.limits, self.traffic.offered_rate or 0.0
        screened = replica
        if role == "decode":
            limits = decode_limits(replica, self.traffic, limits)
        elif role == "prefill":
            limits = prefill_limits(replica, self.traffic, limits)
            screened = replica.with_prefill(replica)  # for the interval of its first token
        most_groups = max(self.max_devices // replica.group_devices, 1)
        found = estimate(screened, role, self.request, limits, rate / most_groups)
        return Screened(replica, rate / found.rate, found.idle_ratio)


class _OtherLimits:
    """A replica with the default limits on a step, and with others, which are made once if at all."""

    def __init__(self, job: Job, default: Replica, traffic: Traffic) -> None:
        self.job, self.default, self.traffic = job, default, traffic

    @cached_property
    def replicas(self) -> list[Replica]:
        return list(with_other_limits(self.job, self.default, self.traffic))
