"""A quick estimate of the rate that a replica serves within the limits. It only decides what is simulated.

Requests are taken as a fluid of the mean lengths, with the tails that Poisson arrivals give a batch and a queue.
"""

from collections.abc import Callable
from math import ceil, exp, log, sqrt
from typing import Literal, NamedTuple

from runcast.jobs.planning.serving_limits import Tails, at_slow_end, first_token_factor
from runcast.jobs.serving.fleet import STABLE_SHARE
from runcast.jobs.serving.replica import Replica

Role = Literal["both", "prefill", "decode"]

_TAIL_DEVIATIONS = 2.33  # of a normal distribution, at its 99th percentile
_LIGHTEST_SHARE = 1e-4  # of the highest load
_HALVINGS = 9


class MeanRequest(NamedTuple):
    prompt: float
    output: float
    cached: float = 0.0  # of the prompt's tokens, that the prefix cache holds


class Estimate(NamedTuple):
    """For replicas that step together, or for one by itself."""

    rate: float  # at the lightest load, if even that misses a limit
    idle_ratio: float  # of the worst latency to its limit, at the lightest load


class _Point(NamedTuple):
    rate: float
    tails: Tails


def estimate(replica: Replica, role: Role, request: MeanRequest, limits: Tails, least_rate: float) -> Estimate:
    """No replica gets less than `least_rate`, since there may be only so many."""
    fluid = _Fluid(at_slow_end(replica), request, first_token_factor(replica))
    at_load = fluid.prefilling() if role == "prefill" else fluid.decoding(prefills=role == "both")
    stages = replica.job.layout.pp
    full = at_load(1.0)
    most_rate = STABLE_SHARE * full.rate * stages
    point = at_load(low := _LIGHTEST_SHARE)
    idle_ratio = point.tails.against(limits)
    if idle_ratio > 1:
        return Estimate(min(least_rate, most_rate), idle_ratio)
    if full.tails.against(limits) <= 1:
        return Estimate(most_rate, idle_ratio)
    high = 1.0
    for _ in range(_HALVINGS):
        middle = sqrt(low * high)
        if (tried := at_load(middle)).tails.against(limits) <= 1:
            low, point = middle, tried
        else:
            high = middle
    return Estimate(min(point.rate * stages, most_rate), idle_ratio)


class _Fluid:
    """One scheduler. A load is a share of its full batch or, if it only prefills, of its highest rate."""

    def __init__(self, replica: Replica, request: MeanRequest, first_token_factor: float) -> None:
        policy, cache = replica.policy, replica.cache
        self.policy, self.seconds, self.first_token_factor = policy, replica.step_seconds, first_token_factor
        self.front_end_seconds = replica.front_end_seconds(round(request.prompt))
        self.context = request.prompt + request.output / 2
        self.decode_steps = max(request.output - 1, 1e-3) / policy.accepted_tokens
        held = request.prompt + request.output if policy.reserve_full_kv else self.context
        requests = min(policy.max_requests, cache.capacity_bytes / cache.bytes_of(ceil(held)))
        self.slots = max(requests * policy.dp_attention_size / replica.job.layout.pp, 1.0)
        computed = max(request.prompt - request.cached, 1.0)
        self.num_chunks = ceil(computed / policy.max_tokens) if policy.chunked else 1
        tokens = ceil(computed / self.num_chunks)
        self.chunk = tokens, round(request.cached + (computed - tokens) / 2)
        self.most_chunks = max(policy.max_tokens * policy.dp_attention_size // tokens, 1)

    def decoding(self, *, prefills: bool) -> Callable[[float], _Point]:
        policy = self.policy
        slots = self.slots
        if prefills and policy.mixed_batches:  # a step ends no more requests than its budget starts
            budget = policy.max_tokens * policy.dp_attention_size
            slots = min(slots, max(budget * self.decode_steps / (self.chunk[0] * self.num_chunks), 1.0))

        def at_load(share: float) -> _Point:
            batch = share * slots
            answer_seconds, prompt_seconds = self._answer(batch, prefills=prefills)
            rate = batch / answer_seconds
            # The more that a larger batch slows each answer, the further the batch strays from its mean.
            larger = batch + 1 + _TAIL_DEVIATIONS * sqrt(batch)
            slowing = self._answer(larger, prefills=prefills)[0] / answer_seconds
            elasticity = max(1 - log(slowing) / log(larger / batch), 0.05)
            largest = batch + 1 + _TAIL_DEVIATIONS * sqrt(batch / elasticity)
            slowest_answer = self._answer(min(largest, slots), prefills=prefills)[0]
            step_seconds = answer_seconds / self.decode_steps
            waiting = max(largest - slots, 0) * slowest_answer / slots if batch * _TAIL_DEVIATIONS > 0.1 else 0.0
            first_token = step_seconds + waiting
            if prefills:
                own = self.num_chunks * self._prompt_step(round(batch), 1)
                first_token = self._first_token(own, step_seconds, prompt_seconds, rate * prompt_seconds, waiting)
            per_token = slowest_answer / self.decode_steps / policy.accepted_tokens
            return _Point(rate, Tails(first_token, per_token, slowest_answer + first_token / 2))

        return at_load

    def prefilling(self) -> Callable[[float], _Point]:
        chunks = min(self.most_chunks, self.policy.max_requests * self.policy.dp_attention_size)
        lone_seconds, full_seconds = self._prompt_step(0, 1), self._prompt_step(0, chunks)
        prompt_seconds = self.num_chunks * full_seconds / chunks
        chunk_seconds = (full_seconds - lone_seconds) / max(chunks - 1, 1)

        def at_load(share: float) -> _Point:
            chunk_rate = share * self.num_chunks / prompt_seconds
            step_seconds = (lone_seconds - chunk_seconds) / max(1 - chunk_rate * chunk_seconds, 1e-9)
            step_seconds = min(max(step_seconds, lone_seconds), full_seconds)
            running = step_seconds * min(100 * chunk_rate * step_seconds, 1) * (chunks > 1)
            first_token = self._first_token(self.num_chunks * step_seconds, running, prompt_seconds, share, 0.0)
            return _Point(share / prompt_seconds, Tails(first_token, 0.0, first_token))

        return at_load

    def _answer(self, batch: float, *, prefills: bool) -> tuple[float, float]:
        """The seconds of an answer among that many, and those by which one prompt holds the others up."""
        decoding = max(round(batch), 1)
        step_seconds = self.seconds(decoding, self.context, ())
        prompt_seconds = 0.0
        if prefills:
            per_step = batch / self.decode_steps * self.num_chunks
            together = min(round(per_step / (1 - exp(-per_step))), self.most_chunks)  # in a step that has any
            more_seconds = self._prompt_step(decoding, together) - (step_seconds if self.policy.mixed_batches else 0)
            prompt_seconds = max(more_seconds, 0) * self.num_chunks / together
        return self.decode_steps * step_seconds + max(batch - 1, 0) * prompt_seconds, prompt_seconds

    def _prompt_step(self, decoding: int, chunks: int) -> float:
        return self.seconds(decoding if self.policy.mixed_batches else 0, self.context, (self.chunk,) * chunks)

    def _first_token(
        self, own: float, step_seconds: float, prompt_seconds: float, busy: float, waiting: float
    ) -> float:
        """A prompt waits for the running step, and in a queue with equal times of service that is `busy`."""
        busy = min(max(busy, 1e-9), 0.999)
        steps_ahead = 2 if self.policy.async_scheduling else 1
        queued = prompt_seconds * max(log(100 * busy), 0) / (-1.8 * log(busy))
        tail = self.front_end_seconds + own + steps_ahead * step_seconds + queued + waiting
        mean = (
            self.front_end_seconds + own + (steps_ahead - 0.5) * step_seconds + prompt_seconds * busy / (2 - 2 * busy)
        )
        return max(tail, mean * self.first_token_factor)
