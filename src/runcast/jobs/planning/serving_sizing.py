"""The fewest replicas of one kind that serve a rate within the limits, found by simulating them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, sqrt
from typing import NamedTuple

import numpy as np

from runcast.base.units import format_apart, format_count
from runcast.jobs.planning.candidate import Miss
from runcast.jobs.planning.evaluating import rented_devices
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.serving_limits import (
    Tails,
    assumes_acceptance,
    at_slow_end,
    first_token_factor,
    with_few_accepted,
)
from runcast.jobs.planning.serving_screen import Role
from runcast.jobs.serving.fleet import STABLE_SHARE, STEADY_REQUESTS, Served, latencies, run_load, run_steady
from runcast.jobs.serving.pools import pools_of
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.saturation import pool_rate
from runcast.jobs.serving.traffic import Traffic

_SHORT_RUN_REQUESTS = 500
_RUN_BATCHES = 11  # a run that starts out this long need not be made again at a greater length
_CLOSE_ENOUGH = 1.03  # between a number of replicas that misses and one that does not
_FIRST_STRIDE = 1.07
_INSTANT = 1e-6  # the factor on the times of a pool that is only there to feed or to drain the other
# What a pool that only decodes may take of the limit on the first token, while a request waits for its place there.
_DECODE_SHARE_OF_FIRST_TOKEN = 0.4
_LEAST_PREFILL_SHARE_OF_LATENCY = 0.15


@dataclass(frozen=True, eq=False)
class Trial:
    """A deployment, held to the limits by runs that are too rough to report."""

    replica: Replica  # with the numbers of its replicas
    misses: tuple[Miss, ...]
    saturation: float | None = None  # requests a second at the predicted times, where that was worked out

    @property
    def miss_ratio(self) -> float:
        """That of the worst miss, or 1 if it meets every limit."""
        return self.misses[0].ratio if self.misses else 1.0


class Guess(NamedTuple):
    """Where the search starts, in groups: replicas, or sets of them that step together."""

    groups: float | None = None
    prefill_groups: float | None = None


def fewest_replicas(replica: Replica, traffic: Traffic, limits: Limits, guess: Guess | None = None) -> Trial:
    """With as many as fill the machines that are rented. If `limits.max_devices` are too few, it has misses.

    Where the replica has others that prefill for it, both pools are sized.
    """
    guess = guess or Guess()
    if replica.prefill:
        trial = _fewest_in_two_pools(replica, replica.prefill, traffic, limits, guess)
    else:
        trial = _fewest_in_one_pool(replica, traffic, limits, guess.groups)
    rented, allowed = rented_devices(replica.job, trial.replica.devices), limits.max_devices
    if rented > allowed and not trial.misses:
        miss = Miss(f"the limit of {allowed:,} devices", f"the {rented:,} that are rented together", rented / allowed)
        return replace(trial, misses=(miss,))
    return trial


def decode_limits(replica: Replica, traffic: Traffic, limits: Tails) -> Tails:
    """The part of the limits that is not kept for the pool that prefills."""
    first_token = limits.first_token * _DECODE_SHARE_OF_FIRST_TOKEN
    return Tails(first_token, limits.per_token, limits.latency * (1 - _prefill_share(replica, traffic)))


def prefill_limits(replica: Replica, traffic: Traffic, limits: Tails) -> Tails:
    """About what the pool that decodes leaves of them, since it seldom takes its whole share of the first token."""
    first_token = limits.first_token * (1 - _DECODE_SHARE_OF_FIRST_TOKEN / 2)
    return Tails(min(first_token, limits.latency * _prefill_share(replica, traffic)))


def _prefill_share(replica: Replica, traffic: Traffic) -> float:
    """Of the limit on a whole request. It goes by a lone request's times."""
    prompt = round(traffic.mean_prompt)
    prefill_seconds = replica.step_seconds(0, 0, ((prompt, 0),))
    answer_seconds = replica.step_seconds(1, prompt, ()) * traffic.mean_output / replica.policy.accepted_tokens
    return max(prefill_seconds / (prefill_seconds + answer_seconds), _LEAST_PREFILL_SHARE_OF_LATENCY)


def _fewest_in_one_pool(replica: Replica, traffic: Traffic, limits: Limits, guess: float | None) -> Trial:
    size = replica.group_devices
    filling = (rented_devices(replica.job, groups * size) for groups in range(1, limits.max_devices // size + 1))
    counts = sorted({devices // size for devices in filling if devices <= limits.max_devices})
    sizing = _PoolSizing(traffic, "both", replica.with_groups, replica.with_groups)
    found = sizing.fewest(counts or [max(limits.max_devices // size, 1)], Tails.allowed_by(limits), guess)
    saturation = None if assumes_acceptance(replica) else found.saturation
    return Trial(replica.with_groups(found.groups), found.misses, saturation)


def _fewest_in_two_pools(decode: Replica, prefill: Replica, traffic: Traffic, limits: Limits, guess: Guess) -> Trial:
    """Each pool is simulated by itself. The sum of their tails bounds those of the whole."""
    allowed = Tails.allowed_by(limits)
    devices = _most_rented(decode, limits.max_devices)

    def deployment(decode_groups: int, prefill_groups: int) -> Replica:
        return decode.with_groups(decode_groups).with_prefill(prefill.with_groups(prefill_groups))

    def only_decoding(groups: int) -> Replica:
        alone = decode.with_groups(groups)
        return alone.with_prefill(replace(alone, prefill=None).slowed(_INSTANT))

    def counts(replica: Replica, other_devices: int) -> range:
        return range(1, max((devices - other_devices) // replica.group_devices, 1) + 1)

    def only_prefilling(groups: int) -> Replica:
        drain = replace(decode, prefill=None).with_groups(groups).slowed(_INSTANT)
        return drain.with_prefill(prefill.with_groups(groups))

    # The pool that prefills is quick to simulate, and the least that it needs bounds the devices of the other.
    decode_groups = counts(decode, prefill.group_devices)[-1]
    prefilling = _PoolSizing(traffic, "prefill", only_prefilling, lambda groups: deployment(decode_groups, groups))
    limit = Tails(min(allowed.first_token, allowed.latency))
    least = prefilling.fewest(counts(prefill, decode.group_devices), limit, guess.prefill_groups)

    decoding = _PoolSizing(traffic, "decode", only_decoding, only_decoding)
    decode_counts = counts(decode, least.groups * prefill.group_devices)
    # Where the limits cannot be met, the closest deployment divides the devices by what the rate takes of each pool.
    for_decode = decoding.groups_for_the_rate(min(ceil(guess.groups or 1), decode_groups)) * decode.group_devices
    for_prefill = prefilling.groups_for_the_rate(least.groups) * prefill.group_devices
    if least.misses or for_decode + for_prefill > devices:
        share = devices * for_decode / (for_decode + for_prefill) / decode.group_devices
        decode_counts = range(1, min(max(round(share), 1), decode_groups) + 1)
    decoded = decoding.fewest(decode_counts, decode_limits(decode, traffic, allowed), guess.groups)

    decode_groups = decoded.groups
    left = min(allowed.first_token - decoded.tails.first_token, allowed.latency - decoded.tails.latency)
    prefill_counts = counts(prefill, decode_groups * decode.group_devices)
    fewest = min(least.groups, prefill_counts[-1])
    prefilled = prefilling.fewest(prefill_counts[fewest - 1 :], Tails(max(left, 1e-9)), least.groups)
    reached = Tails(
        first_token=prefilled.tails.first_token + decoded.tails.first_token,
        per_token=decoded.tails.per_token,
        latency=prefilled.tails.first_token + decoded.tails.latency,
    )
    if overloaded := [each for each in (decoded, prefilled) if each.is_overloaded]:
        misses = max(overloaded, key=lambda each: each.ratio).misses
    else:
        misses = reached.misses(allowed)
    sized = deployment(decoded.groups, prefilled.groups)
    if misses:
        return Trial(sized, misses)
    # A machine is paid for whole, so its spare devices go to the pool that is nearer to its limits.
    spare, more = rented_devices(sized.job, sized.devices) - sized.devices, {}
    for pool, _ in sorted([(prefill, prefilled.ratio), (decode, decoded.ratio)], key=lambda each: -each[1]):
        more[pool], spare = divmod(spare, pool.group_devices)
    return Trial(deployment(decoded.groups + more[decode], prefilled.groups + more[prefill]), ())


def _most_rented(replica: Replica, devices: int) -> int:
    """The most devices for which no more than so many are rented."""
    return bisect_left(range(1, devices + 1), devices + 1, key=lambda used: rented_devices(replica.job, used))


def _place(counts: Sequence[int], groups: float) -> int:
    """That of the first count with at least so many, or else of the last."""
    return min(bisect_left(counts, groups), len(counts) - 1)


class _Run(NamedTuple):
    groups: int
    ratio: float  # the worst of the load to the highest rate, and of a latency to its limit
    misses: tuple[Miss, ...]
    saturation: float  # of the pool, at the predicted times
    tails: Tails = Tails(0.0, 0.0, 0.0)
    is_overloaded: bool = False


class _PoolSizing:
    def __init__(
        self, traffic: Traffic, role: Role, alone: Callable[[int], Replica], deployed: Callable[[int], Replica]
    ) -> None:
        """For a number of groups, `alone` gives what shows the pool's latencies, and `deployed` its highest rate."""
        self.traffic, self.role, self.alone, self.deployed = traffic, role, alone, deployed
        self.rate, self.limits = traffic.offered_rate or 0.0, Tails()
        self._group_rates: dict[int, float] = {}  # by the number of groups that it was worked out for
        self._tails: dict[tuple[int, int], Tails] = {}  # by the groups and the requests of a run

    def fewest(self, counts: Sequence[int], limits: Tails, guess: float | None) -> _Run:
        """Short runs find the number among `counts`, and a full one confirms it."""
        self.limits = limits
        at = _place(counts, guess or 1)
        for_the_rate = self.groups_for_the_rate(counts[at])
        counts = counts[_place(counts, for_the_rate) :]
        at = _place(counts, guess or 1.5 * for_the_rate)
        if at == 0:  # the rate alone may decide
            run = self._run(counts[0], STEADY_REQUESTS)
            if not run.misses or len(counts) == 1:
                return run
            counts = counts[1:]
        at, run = self._bracket(counts, at)
        if run.misses:
            return run
        run = self._run(counts[at], STEADY_REQUESTS)
        while run.misses and at < len(counts) - 1:
            at = max(_place(counts, counts[at] * _CLOSE_ENOUGH * min(run.ratio, 1.2)), at + 1)
            run = self._run(counts[at], STEADY_REQUESTS)
        return run

    def groups_for_the_rate(self, groups: int) -> float:
        """Whatever the latencies, going by the highest rate of that many."""
        return groups * self.rate / self._highest_rate(groups, is_exact=False)

    def _bracket(self, counts: Sequence[int], at: int) -> tuple[int, _Run]:
        """Ever longer strides from that place, until a short run passes and the one below it does not."""
        too_few, passed, stride = -1, None, _FIRST_STRIDE
        enough = len(counts)
        while True:
            run = self._run(counts[at], _SHORT_RUN_REQUESTS)
            if not run.misses:
                enough, passed = at, run
            elif (too_few := at) == len(counts) - 1:
                return at, run
            if passed and counts[enough] < _CLOSE_ENOUGH * counts[too_few + 1]:
                return enough, passed
            if passed and too_few >= 0:
                wanted = sqrt(counts[too_few] * counts[enough])
            else:
                wanted = counts[at] / stride if passed else counts[at] * max(stride, min(run.ratio, 2))
                stride **= 3
            at = min(max(_place(counts, wanted), too_few + 1), enough - 1)

    def _highest_rate(self, groups: int, *, is_exact: bool) -> float:
        """That holds at the slow end."""
        return STABLE_SHARE * self._saturation(groups, is_exact=is_exact) / self.deployed(groups).intervals["tpot"][1]

    def _saturation(self, groups: int, *, is_exact: bool) -> float:
        """The more replicas that share a conversation's turns, the more each must compute again."""
        pools = pools_of(with_few_accepted(self.deployed(groups)))
        pool = pools.decode if self.role == "decode" else pools.entry
        if not self._group_rates or (is_exact and self.traffic.has_prefixes and groups not in self._group_rates):
            self._group_rates[groups] = pool_rate(pool, self.traffic, prefills=self.role != "decode") / groups
        rate = groups * self._group_rates[min(self._group_rates, key=lambda known: abs(known - groups))]
        if transfer := pool.kv_transfer:  # more replicas send no faster than the others receive
            return min(rate, pool.replica.job.layout.dp / transfer.sending_seconds(round(self.traffic.mean_prompt), 0))
        return rate

    def _run(self, groups: int, requests: int) -> _Run:
        is_exact = requests == STEADY_REQUESTS
        saturation = self._saturation(groups, is_exact=is_exact)
        highest_rate = self._highest_rate(groups, is_exact=is_exact)
        load = self.rate / highest_rate
        if load > 1:
            wanted, reached = format_apart(format_count, self.rate, highest_rate)
            miss = Miss(f"the rate of {wanted} requests a second", reached, load)
            return _Run(groups, load, (miss,), saturation, is_overloaded=True)
        if min(self.limits) == inf:
            return _Run(groups, load, (), saturation)
        tails = self._tails_of(groups, requests)
        return _Run(groups, max(load, tails.against(self.limits)), tails.misses(self.limits), saturation, tails)

    def _tails_of(self, groups: int, requests: int) -> Tails:
        replica = at_slow_end(self.alone(groups))
        requests = max(requests, ceil(_RUN_BATCHES * _least_batch(replica, self.traffic, self.rate / groups)))
        if self.traffic.replays:
            requests = len(self.traffic.listed)
        if (groups, requests) not in self._tails:
            ttft, tpot, e2el = latencies(self._served(replica, requests))
            first_token = float(np.percentile(ttft, 99))
            if self.role != "decode":
                first_token = max(first_token, float(ttft.mean()) * first_token_factor(replica))
            tails = Tails(first_token, float(np.percentile(tpot, 99)), float(np.percentile(e2el, 99)))
            self._tails[groups, requests] = tails
        return self._tails[groups, requests]

    def _served(self, replica: Replica, requests: int) -> Served:
        if self.traffic.replays:
            return run_load(replica, self.traffic)
        return run_steady(replica, self.traffic, self.rate, requests)


def _least_batch(replica: Replica, traffic: Traffic, rate: float) -> float:
    """The requests that decode at once in a group that gets that rate, by Little's law, if prompts took no time."""
    policy, context = replica.policy, traffic.mean_prompt + traffic.mean_output / 2
    if traffic.mean_output <= 1:
        return 0.0
    steps, batch = (traffic.mean_output - 1) / policy.accepted_tokens, 1.0
    for _ in range(8):
        step_seconds = replica.step_seconds(ceil(batch / replica.job.layout.pp), context, ())
        batch = min(rate * steps * step_seconds, policy.max_requests * policy.dp_attention_size)
    return batch
