"""The load on the servers, and the requests that it makes."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from runcast.base.errors import RuncastError
from runcast.base.options import Amount, Duration, Rate, Share, Typed, Whole, checked, declared, option
from runcast.jobs.serving.request_files import BLOCK_TOKENS, MAX_REQUESTS, MAX_TOKENS, Listed, read_requests
from runcast.jobs.serving.scheduler import Request

ROUNDS = 10  # requests from each client of a fixed concurrency
MOST_BURSTINESS = 1e6


def _seed(name: str, value: Any) -> int:
    if type(value) is not int or value < 0:
        raise RuncastError(f"{name} must be a whole number of at least 0, not {value!r}.")
    return value


@declared
class Load:
    rate: Rate | None = option(None, "Requests per second.")
    concurrency: Whole | None = option(None, "Clients, that each send a request as soon as their last has ended.")
    requests: Annotated[Any, Typed("FILE")] = option(
        None, "CSV or JSON Lines, replayed. With --rate or --concurrency, it gives only the lengths."
    )
    seq: Whole | None = option(None, "Tokens of a prompt. Default: 1024.")
    new_tokens: Whole | None = option(None, "Tokens of an answer. Default: 128.")
    length_spread: Share | None = option(None, "Lengths vary evenly by this share either way, such as 0.2.")
    prefix_tokens: Whole | None = option(None, "Tokens at the start of every prompt that are the same.")
    burstiness: Amount = option(1.0, "1 is a Poisson process, and less is burstier.")
    num_requests: Whole | None = option(None, "How many to send. Default: enough for a steady state.")
    seed: Annotated[int, checked(_seed), Typed("N", int)] = option(0, "")

    def __post_init__(self) -> None:
        if self.rate and self.concurrency:
            raise RuncastError("a load is a rate or a concurrency. Give one of them.")
        if self.requests is not None and (self.seq or self.new_tokens or self.length_spread or self.prefix_tokens):
            raise RuncastError(
                "the file of requests gives their lengths and prefixes. Leave the options for those out."
            )
        if max(self.num_requests or 0, self.concurrency or 0) > MAX_REQUESTS:
            raise RuncastError(f"the load is over the limit of {MAX_REQUESTS:,} requests.")
        if max(self.seq or 0, self.new_tokens or 0) > MAX_TOKENS:
            raise RuncastError(f"a length is over the limit of {MAX_TOKENS:,} tokens.")
        if not 0.01 <= self.burstiness <= MOST_BURSTINESS:
            raise RuncastError("burstiness must lie between 0.01 and 1,000,000.")
        if self.rate and not 1e-4 <= self.rate <= 1e9:
            raise RuncastError("rate must lie between 0.0001 and 1,000,000,000 requests a second.")


@declared
class Targets:
    """Limits on each request's latency."""

    max_latency_seconds: Duration | None = option(None, "Of a whole request.", flag="--max-latency")
    max_prefill_seconds: Duration | None = option(None, "Counts towards goodput.", flag="--max-first-token")
    max_decode_step_seconds: Duration | None = option(None, "For each later token.", flag="--max-per-token")

    @property
    def any(self) -> bool:
        return bool(self.max_latency_seconds or self.max_prefill_seconds or self.max_decode_step_seconds)


class Audience(NamedTuple):
    """The servers that a run stands for."""

    one_in: int = 1  # they get one of so many requests, at random
    caches: int = 1  # that each of their schedulers stands for, since replicas that step together share no prefixes
    page_tokens: int = 16


class Traffic:
    """A load with its file read and its defaults filled in."""

    def __init__(self, load: Load, seq: int = 1024, new_tokens: int = 128) -> None:
        if not (load.rate or load.concurrency or load.requests is not None):
            raise RuncastError("there is no load. Give a rate, a concurrency or a file of requests.")
        self.load, self.replays = load, not (load.rate or load.concurrency)
        self.listed = [Listed(load.seq or seq, load.new_tokens or new_tokens)]
        if load.requests is not None:
            self.listed = read_requests(load.requests, load.num_requests, timed=self.replays)
        if (load.prefix_tokens or 0) > self.listed[0].prompt:
            raise RuncastError(f"prefix_tokens is longer than the prompt of {self.listed[0].prompt:,} tokens.")
        self.has_prefixes = any(each.blocks for each in self.listed)  # which depend on the order of the requests
        self.count = load.num_requests  # None: as many as a steady state needs
        if self.replays:
            self.count = len(self.listed)
        elif load.concurrency:
            self.count = load.num_requests or min(max(ROUNDS * load.concurrency, len(self.listed)), MAX_REQUESTS)
        equal = load.length_spread is None and load.requests is None
        self.drifts = equal and 1 < (load.concurrency or 0) < (self.count or 0)

        self.mean_prompt, self.mean_output = np.mean([each[:2] for each in self.listed], axis=0).tolist()
        most, scale = max(self.listed, key=lambda each: each.prompt + each.output), 1 + (load.length_spread or 0)
        self.longest = round(most.prompt * scale), round(most.output * scale)  # the prompt and answer that must fit

    @property
    def offered_rate(self) -> float | None:
        span = self.listed[-1].arrival
        return self.load.rate or ((len(self.listed) - 1) / span if self.replays and span else None)

    def describe(self) -> str:
        lengths = f"{self.mean_prompt:,.0f} tokens in and {self.mean_output:,.0f} out"
        if len(self.listed) > 1:
            lengths += " on average"
        if self.load.concurrency:
            return f"{self.load.concurrency:,} at a time, {lengths}"
        arrivals = f"{float(f'{self.offered_rate:.3g}'):,g} a second" if self.offered_rate else "all at once"
        if self.replays:
            return f"{len(self.listed):,} requests, {arrivals}, {lengths}"
        return f"{arrivals}, {lengths}"

    def requests(
        self, count: int, rate: float | None, audience: Audience, *, drift: float = 0.0, room: int = MAX_TOKENS
    ) -> list[Request]:
        """At that rate, at the file's times, or else all at once.

        Where a fixed number of clients ask for equal lengths, the answers vary by `drift`, up to a request of `room`.
        """
        prompt_spread = self.load.length_spread or 0.0
        output_spread = drift if self.drifts else prompt_spread
        random = np.random.default_rng(self.load.seed)
        numbers = self._numbers(count, audience, random)
        listed = [self.listed[number % len(self.listed)] for number in numbers]
        prompts = _spread([each.prompt for each in listed], prompt_spread, random)
        outputs = _spread([each.output for each in listed], output_spread, random)
        arrivals = [each.arrival or 0.0 for each in listed] if self.replays else [0.0] * count
        if rate:
            times = np.cumsum(random.gamma(self.load.burstiness, size=count) + 1e-12)
            arrivals = (times * (count / rate / times[-1])).tolist()
        requests = []
        for number, each, arrival, prompt, output in zip(numbers, listed, arrivals, prompts, outputs, strict=True):
            request = Request(arrival, prompt, max(min(output, room - prompt), min(output, each.output)))
            cache = int(random.integers(audience.caches)) if audience.caches > 1 else 0
            if each.blocks:  # a file that is gone through again stands for new text
                lap = number // len(self.listed)
                request.blocks = [(lap, cache, block) for block in each.blocks] if lap or cache else each.blocks
                request.block_tokens = BLOCK_TOKENS
            elif shared := min(self.load.prefix_tokens or 0, prompt) // audience.page_tokens * audience.page_tokens:
                request.blocks, request.block_tokens = ((cache, shared),), shared
            requests.append(request)
        return requests

    def _numbers(self, count: int, audience: Audience, random: np.random.Generator) -> list[int]:
        """Which of the listed requests are sent. Past the last, the numbers go round again."""
        if self.has_prefixes:  # a sample of a conversation's turns has fewer hits, so only routing may leave any out
            return (np.cumsum(random.geometric(1 / audience.one_in, count)) - 1).tolist()
        if not self.replays and count < len(self.listed):
            return np.sort(random.choice(len(self.listed), count, replace=False)).tolist()
        return list(range(count))


def _spread(lengths: list[int], share: float, random: np.random.Generator) -> list[int]:
    """The lengths, varied evenly by that share either way."""
    varied = np.array(lengths) * (1 + share * random.permutation(_even(len(lengths))))
    return np.maximum(np.rint(varied), 1).astype(int).tolist()


def _even(count: int) -> Any:
    """From -1 to 1, with a mean of exactly zero."""
    return (2 * np.arange(count) + 1) / count - 1
