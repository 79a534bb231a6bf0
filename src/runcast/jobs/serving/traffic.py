"""The load on the servers, and the requests that it makes."""

from copy import copy
from dataclasses import replace
from math import ceil, inf
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runcast.base.errors import RuncastError
from runcast.base.options import Amount, Duration, Rate, Share, Typed, Whole, amount, checked, declared, option
from runcast.base.units import format_seconds, parse_seconds
from runcast.jobs.serving.conversations import Turns, turns_in_time
from runcast.jobs.serving.drawn_requests import Drawn
from runcast.jobs.serving.request_files import LENGTHS, MAX_IMAGES, MAX_REQUESTS, MAX_TOKENS, Listed, read_requests
from runcast.jobs.serving.shared_text import Counts, Sharing, Text
from runcast.step.costs.cost_model import Array
from runcast.trace.trace import Trace

ROUNDS = 10  # requests from each client of a fixed concurrency
MOST_BURSTINESS = 1e6
MAX_TURNS = 10_000
USUAL_PROMPT_TOKENS = 1024
USUAL_PAUSE_SECONDS = 10.0
_MOST_PAUSE_SECONDS = 86400


def _seed(name: str, value: Any) -> int:
    if type(value) is not int or value < 0:
        raise RuncastError(f"{name} must be a whole number of at least 0, not {value!r}.")
    return value


def _pause(name: str, value: Any) -> float:
    if isinstance(value, bool) or (value != 0 and amount(name, value) > _MOST_PAUSE_SECONDS):
        raise RuncastError(f"{name} must lie between 0 and a day, not {value!r}.")
    return float(value)


@declared
class Load:
    rate: Rate | None = option(None, "How many requests arrive each second.")
    concurrency: Whole | None = option(
        None, "How many clients there are. Each sends a request as soon as its last one has ended."
    )
    requests: Annotated[Any, Typed("FILE")] = option(
        None,
        "Replay the requests in this CSV or JSON Lines file. If --rate or a number of clients is given too, only "
        "their lengths are used.",
    )
    seq: Whole | None = option(None, "The tokens in each prompt. Default: 1024.")
    new_tokens: Whole | None = option(None, "The tokens in each answer. Default: 128.")
    length_spread: Share | None = option(
        None, "Vary the lengths of prompts and answers at random by up to this share either way, such as 0.2."
    )
    prefix_tokens: Whole | None = option(
        None, "How many tokens at the start are the same in every prompt, as a system prompt is."
    )
    images: Whole | None = option(
        None, "How many images each prompt of a vision-language model has. --seq counts their tokens too."
    )
    turns: Whole | None = option(
        None, "How many requests one conversation has. Each prompt repeats the earlier prompts and answers."
    )
    turn_tokens: Whole | None = option(
        None, "How many new tokens the prompt of each later turn adds. Default: --seq minus --prefix-tokens."
    )
    pause_seconds: Annotated[float, checked(_pause), Typed("TIME", parse_seconds)] | None = option(
        None, f"The mean time from an answer to the next turn. Default: {USUAL_PAUSE_SECONDS:g}s.", flag="--pause"
    )
    burstiness: Amount = option(
        1.0, "How evenly requests arrive. 1 is at random (a Poisson process), and less than 1 is burstier."
    )
    num_requests: Whole | None = option(None, "How many requests to send. Default: enough to reach a steady state.")
    seed: Annotated[int, checked(_seed), Typed("N", int)] = option(0, "The seed for drawing the requests.")

    def __post_init__(self) -> None:
        if self.rate and self.concurrency:
            raise RuncastError("a load is a rate or a concurrency. Give one of them.")
        lengths = (self.seq, self.new_tokens, self.length_spread, self.prefix_tokens, self.turns, self.turn_tokens)
        if self.requests is not None and any(lengths):
            raise RuncastError(
                "the file of requests gives their lengths and prefixes. Leave the options for those out."
            )
        if self.requests is None and (self.turns or 1) == 1 and (self.turn_tokens or self.pause_seconds is not None):
            name = "turn_tokens" if self.turn_tokens else "pause_seconds"
            raise RuncastError(f"{name} is for conversations. Give turns of 2 or more.")
        if (self.images or 0) > MAX_IMAGES:
            raise RuncastError(f"images is over the limit of {MAX_IMAGES}.")
        if (self.turns or 0) > MAX_TURNS:
            raise RuncastError(f"turns is over the limit of {MAX_TURNS:,}.")
        if max(self.num_requests or 0, self.concurrency or 0) > MAX_REQUESTS:
            raise RuncastError(f"the load is over the limit of {MAX_REQUESTS:,} requests.")
        if max(self.seq or 0, self.new_tokens or 0, self.turn_tokens or 0) > MAX_TOKENS:
            raise RuncastError(f"a length is over the limit of {MAX_TOKENS:,} tokens.")
        if not 0.01 <= self.burstiness <= MOST_BURSTINESS:
            raise RuncastError("burstiness must lie between 0.01 and 1,000,000.")
        if self.rate and not 1e-4 <= self.rate <= 1e9:
            raise RuncastError("rate must lie between 0.0001 and 1,000,000,000 requests a second.")


@declared
class Targets:
    """Limits on each request's latency."""

    max_latency_seconds: Duration | None = option(
        None,
        "Count a request as good only if it ends within this time. Goodput is the rate of good requests.",
        flag="--max-latency",
    )
    max_prefill_seconds: Duration | None = option(
        None, "Count a request as good only if its first token comes within this time.", flag="--max-first-token"
    )
    max_decode_step_seconds: Duration | None = option(
        None,
        "Count a request as good only if its later tokens each take at most this long, on average.",
        flag="--max-per-token",
    )

    @property
    def any(self) -> bool:
        return bool(self.max_latency_seconds or self.max_prefill_seconds or self.max_decode_step_seconds)

    def check_for(self, traffic: "Traffic") -> None:
        if self.max_decode_step_seconds and not traffic.generates:
            raise RuncastError("a model that does not generate has no later tokens. Limit its latency instead.")

    def met_by(self, ttft: Array, tpot: Array, e2el: Array) -> NDArray[np.bool_]:
        """Whether each request with those latencies is within all the limits."""
        limits = (self.max_prefill_seconds, self.max_decode_step_seconds, self.max_latency_seconds)
        met = [values <= (limit or inf) for values, limit in zip((ttft, tpot, e2el), limits, strict=True)]
        return np.asarray(np.all(met, axis=0))


class Audience(NamedTuple):
    """The servers that a run stands for."""

    one_in: float = 1  # they get one of so many requests
    by_prefix: bool = False  # then they get whole conversations, and otherwise requests at random
    page_tokens: int = 16
    token_seconds: float = 0.0  # that each token of an answer takes at the least


class Traffic:
    """A load with its file read and its defaults filled in."""

    def __init__(
        self,
        load: Load,
        seq: int = USUAL_PROMPT_TOKENS,
        new_tokens: int = 128,
        *,
        lengths: tuple[str, ...] = LENGTHS,
        shares_prefixes: bool = True,
    ) -> None:
        """`lengths` are those in which the model's requests may differ."""
        if not (load.rate or load.concurrency or load.requests is not None):
            raise RuncastError("there is no load. Give a rate, a concurrency or a file of requests.")
        self.lengths, self.generates, self.turns = lengths, "output_tokens" in lengths, load.turns or 1
        self.input_unit = "tokens"
        self.images = load.images or 0  # in each first prompt, unless the file says
        self.pictured: Trace | None = None  # a generation in which each prompt has one image
        listed = Listed(np.array([load.seq or seq]), np.array([load.new_tokens or new_tokens]))
        if load.requests is not None:
            timed = not (load.rate or load.concurrency)
            listed = read_requests(load.requests, load.num_requests, timed=timed, lengths=lengths)
            if "input_tokens" not in lengths:
                listed = replace(listed, prompts=np.full(len(listed), seq))
            if not shares_prefixes:
                listed = replace(listed, sharing=None, images=None, notes=())
        if (load.prefix_tokens or 0) > listed.prompts[0]:
            raise RuncastError(f"prefix_tokens is longer than the prompt of {listed.prompts[0]:,} tokens.")
        self._take(load, listed)
        if load.pause_seconds is not None and not self.has_turns:
            raise RuncastError("pause_seconds is for conversations, and the file has no session_id with several turns.")

    def _take(self, load: Load, listed: Listed) -> None:
        self.load, self.listed, self.replays = load, listed, not (load.rate or load.concurrency)
        self._seconds = 0.0  # of the part of a file that this is
        self.has_prefixes = bool(listed.sharing) or self.turns > 1  # which depend on the order of the requests
        self.has_turns = self.turns > 1 or bool(listed.sharing and listed.sharing.previous is not None)
        self.pause_seconds = load.pause_seconds or 0.0
        if load.pause_seconds is None and self.has_turns and listed.arrivals is None:
            self.pause_seconds = USUAL_PAUSE_SECONDS
        self.count = load.num_requests  # None: as many as a steady state needs
        if self.replays:
            self.count = len(listed)
        elif load.concurrency:
            rounds = self.turns * max(ceil(ROUNDS / self.turns), 2)
            self.count = load.num_requests or min(max(rounds * load.concurrency, len(listed)), MAX_REQUESTS)
        equal = load.length_spread is None and load.requests is None and self.turns == 1 and self.generates
        self.drifts = equal and 1 < (load.concurrency or 0) < (self.count or 0)

        self.turn_tokens = load.turn_tokens or max(int(listed.prompts[0]) - (load.prefix_tokens or 0), 1)
        history = (self.turns - 1) * (self.turn_tokens + int(listed.outputs[0]))  # of the last turn
        self.mean_prompt = float(listed.prompts.mean()) + history / 2
        self.mean_output = float(listed.outputs.mean())
        most, (prompt_spread, output_spread) = (listed.prompts + listed.outputs).argmax(), self._spreads
        output = round(int(listed.outputs[most]) * (1 + output_spread))
        prompt, added = (
            round(int(tokens) * (1 + prompt_spread)) for tokens in (listed.prompts[most], self.turn_tokens)
        )
        self.longest = prompt + (self.turns - 1) * (added + output), output  # the prompt and answer that must fit
        self.shortest_prompt = max(round(int(listed.prompts.min()) * (1 - prompt_spread)), 1)

    @property
    def _spreads(self) -> list[float]:
        """Those of a prompt and of an answer."""
        return [self.load.length_spread or 0.0 if name in self.lengths else 0.0 for name in LENGTHS]

    def part(self, rows: slice, seconds: float, *, replays: bool = True) -> "Traffic":
        """Those requests of a file, which came in that time: at their own moments, or else steadily at their rate."""
        part, listed = copy(self), self.listed.part(np.arange(rows.start, rows.stop))
        part._take(replace(self.load, rate=None if replays else len(listed) / seconds, num_requests=None), listed)
        part.longest, part.shortest_prompt, part._seconds = self.longest, self.shortest_prompt, seconds
        return part

    @property
    def offered_rate(self) -> float | None:
        if self.load.rate or not self.replays or self.listed.arrivals is None:
            return self.load.rate
        if self._seconds:
            return len(self.listed) / self._seconds
        span = float(self.listed.arrivals[-1])
        return (len(self.listed) - 1) / span if span else None

    def describe(self) -> str:
        sizes = {
            "input_tokens": f"{self.mean_prompt:,.0f} {self.input_unit} in",
            "output_tokens": f"{self.mean_output:,.0f} out",
        }
        lengths = " and ".join(sizes[name] for name in self.lengths)
        if self.lengths == LENGTHS[1:]:
            lengths = f"{self.mean_output:,.0f} tokens out"
        if lengths and (len(self.listed) > 1 or self.turns > 1):
            lengths += " on average"
        unit = "a second" if self.replays else "requests a second"
        words = [f"{float(f'{self.offered_rate:.3g}'):,g} {unit}" if self.offered_rate else "all at once", lengths]
        if self.load.concurrency:
            words[0] = f"{self.load.concurrency:,} at a time"
        if self.replays:
            words.insert(0, f"{len(self.listed):,} requests")
        if self.turns > 1:
            words.append(f"{self.turns:,} turns with pauses of {format_seconds(self.pause_seconds)}")
        if self.load.images:
            words.append(f"{self.images:,} image{'s' if self.images > 1 else ''}")
        return ", ".join(filter(None, words))

    def draw(
        self, count: int, rate: float | None, audience: Audience, *, drift: float = 0.0, room: int = MAX_TOKENS
    ) -> Drawn:
        """Requests at that rate, at the file's times, or else all at once.

        Where a fixed number of clients ask for equal lengths, the answers vary by `drift`, up to a request of `room`.
        """
        random = np.random.default_rng(self.load.seed)
        prefix_tokens = (self.load.prefix_tokens or 0) // audience.page_tokens * audience.page_tokens
        system = Text() if prefix_tokens else None
        if self.turns > 1:
            return self._conversations(count, rate, audience, system, prefix_tokens, random)
        laps, rows = np.divmod(self._numbers(count, audience, random), len(self.listed))
        prompt_spread, output_spread = self._spreads
        prompts = _spread(self.listed.prompts[rows], prompt_spread, random)
        stated = self.listed.outputs[rows]
        outputs = _spread(stated, drift if self.drifts else output_spread, random)
        outputs = np.maximum(np.minimum(outputs, room - prompts), np.minimum(outputs, stated))
        arrivals = self.listed.arrivals if self.replays and not rate and self.listed.arrivals is not None else None
        arrivals = self._arrivals(count, rate, random) if arrivals is None else arrivals[rows]
        sharing = self.listed.sharing and _in_laps(self.listed.sharing, laps, rows)
        if system:
            first = np.zeros(count, np.int64)
            sharing = Sharing([system], first, np.minimum(prompts, prefix_tokens), first)
        images = np.full(count, self.images) if self.listed.images is None else self.listed.images[rows]
        pauses = random.exponential(self.pause_seconds, count)
        return Drawn(Listed(prompts, outputs, arrivals, sharing, images), pauses)

    def _arrivals(self, count: int, rate: float | None, random: np.random.Generator) -> Array:
        if not rate:
            return np.zeros(count)
        times = np.cumsum(random.gamma(self.load.burstiness, size=count) + 1e-12)
        return np.asarray(times * (count / rate / times[-1]))

    def _numbers(self, count: int, audience: Audience, random: np.random.Generator) -> Counts:
        """Which of the listed requests are sent. Past the last, the numbers go round again."""
        listed = self.listed
        if listed.sharing and audience.by_prefix and audience.one_in > 1:
            return _whole_families(listed.sharing.family, count, audience.one_in, random)
        if listed.sharing:  # a sample of a conversation's turns has fewer hits, so only routing may leave any out
            return np.cumsum(random.geometric(1 / audience.one_in, count)) - 1
        if count < len(listed):
            return np.sort(random.choice(len(listed), count, replace=False))
        return np.arange(count)

    def _conversations(
        self,
        count: int,
        rate: float | None,
        audience: Audience,
        system: Text | None,
        prefix_tokens: int,
        random: np.random.Generator,
    ) -> Drawn:
        """Under a rate, the load is steady from its start."""
        one_in = 1 if audience.by_prefix else audience.one_in
        shape = (ceil(count * one_in / self.turns), self.turns)
        spread = self.load.length_spread or 0.0
        added = np.full(shape, self.turn_tokens)
        added[:, 0] = self.listed.prompts[0]
        pauses = random.exponential(self.pause_seconds, shape)
        pauses[:, 0] = 0
        turn_numbers = np.arange(added.size).reshape(shape)
        turns = Turns(
            added=_spread(added.ravel(), spread, random).reshape(shape),
            outputs=_spread(np.full(added.size, self.listed.outputs[0]), spread, random).reshape(shape),
            pauses=pauses,
            is_sent=(turn_numbers if one_in == 1 else random.permutation(added.size).reshape(shape)) < count,
        )
        starts = self._arrivals(shape[0], rate and rate * shape[0] / count, random)
        period = count / rate if rate else None
        listed, pauses = turns_in_time(turns, starts, audience.token_seconds, system, prefix_tokens, period)
        assert listed.images is not None
        return Drawn(replace(listed, images=listed.images * self.images), pauses)


def _whole_families(family: Counts, count: int, one_in: float, random: np.random.Generator) -> Counts:
    """The numbers of that many requests, where each family is sent whole or not at all. Each lap takes others."""
    families = np.unique(family, return_inverse=True)[1]
    laps: list[Counts] = []
    while sum(len(lap) for lap in laps) < count:
        is_sent = random.random(families.max() + 1) * one_in < 1
        laps.append(np.flatnonzero(is_sent[families]) + len(laps) * len(family))
    return np.concatenate(laps)[:count]


def _in_laps(sharing: Sharing, laps: Counts, rows: Counts) -> Sharing:
    """That of those rows. A file that is gone through again stands for new text."""
    texts, text = sharing.texts, sharing.text[rows]
    if laps.any():
        used, number = np.unique((laps * len(texts) + text)[text >= 0], return_inverse=True)
        texts = [texts[each % len(texts)].copy(("lap", each // len(texts))) for each in used.tolist()]
        text[text >= 0] = number
    previous = None
    if sharing.previous is not None:  # a session's turns have one text
        order = text.argsort(kind="stable")
        follows = (np.diff(text[order]) == 0) & (text[order][1:] >= 0)
        previous = np.full(len(rows), -1)
        previous[order[1:][follows]] = order[:-1][follows]
    return Sharing(texts, text, sharing.tokens[rows], sharing.family[rows], previous)


def _spread(lengths: Counts, share: float, random: np.random.Generator) -> Counts:
    """The lengths, varied evenly by that share either way."""
    even = (2 * np.arange(len(lengths)) + 1) / len(lengths) - 1  # from -1 to 1, with a mean of exactly zero
    return np.asarray(np.maximum(np.rint(lengths * (1 + share * random.permutation(even))), 1), np.int64)
