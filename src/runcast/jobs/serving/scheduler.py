"""Continuous batching, as vLLM does it.

Each step gives every decoding request its token, spends the rest of the token budget on prompts in the order of their
arrival, and preempts the newest request when the cache is full. Steps in which nothing changes but the length of the
contexts are taken together, so the work goes by the number of requests and not by the number of tokens.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import ceil, inf
from typing import NamedTuple

from runcast.jobs.serving.prefix_cache import PrefixPool
from runcast.jobs.serving.step_table import Chunk
from runcast.step.kv_cache import CacheShape

# From a step's decoding requests, their mean context and its chunks of prompts.
StepSeconds = Callable[[int, float, Sequence[Chunk]], float]


_ROUNDING_BYTES = 0.5  # sums of sizes may be off by this


@dataclass(slots=True, eq=False)
class Request:
    arrival: float
    prompt: int
    output: int
    blocks: Sequence[Hashable] = ()  # ids of the leading blocks of its prompt; equal ids are equal text
    block_tokens: int = 0
    first_token: float = inf
    finish: float = inf
    # While it decodes, the next three stay as they were at `decoding_since`.
    num_output_tokens: float = 0
    num_computed_tokens: float = 0  # in the cache
    held_bytes: float = 0.0  # besides its shared blocks
    token_bytes: float = 0.0  # that each further token takes
    decoding_since: int = 0  # a step's number

    @property
    def num_tokens(self) -> float:
        return self.prompt + self.num_output_tokens


class Policy(NamedTuple):
    """The switches mean what those of `ServingFacts` do."""

    max_tokens: int  # of a step
    max_requests: int
    chunked: bool = True
    mixed_batches: bool = True
    reserve_full_kv: bool = False
    async_scheduling: bool = False
    max_waiting_steps: int = 0
    prefix_caching: bool = True
    decode_tokens: int = 1  # that a decoding request puts into a step, with its draft's
    accepted_tokens: float = 1  # those that it keeps, on average
    dp_attention_size: int = 1  # replicas that step together, each with these limits
    prefill_only: bool = False


class Steps(NamedTuple):
    """One step, or several that only decode."""

    start: float
    end: float
    steps: int
    decoding: int
    context: float
    chunks: Sequence[Chunk]
    waiting: int
    running: int
    used_bytes: float  # at the end


class _Ending(NamedTuple):
    """When a decoding request has its last token. A preemption makes the entry stale."""

    step: int
    ticket: int
    request: Request


class _Claim(NamedTuple):
    """What admitting a request takes from the cache."""

    own_bytes: float
    token_bytes: float  # for each token that it decodes later
    blocks: Sequence[Hashable]  # that it may share with others
    block_bytes: float


class Scheduler:
    def __init__(
        self,
        policy: Policy,
        cache: CacheShape,
        seconds: StepSeconds,
        done: Callable[[Request, float], None] = lambda request, now: None,
    ) -> None:
        """Every request must fit the cache on its own. `done` hears of each that leaves."""
        self.policy, self.cache, self.seconds, self.done = policy, cache, seconds, done
        self.now = 0.0
        self.used_bytes = 0.0
        self.log: list[Steps] = []
        self.preemptions = 0
        self.prefix_hits = 0
        self._tickets = count()
        self._arriving: list[tuple[float, int, Request]] = []  # a heap, by when the scheduler gets each
        self._waiting: deque[Request] = deque()
        self._prefilling: deque[Request] = deque()
        self._decoding: dict[Request, int] = {}  # with its ticket, oldest first
        self._endings: list[_Ending] = []  # a heap
        self._prefixes = PrefixPool()
        self._decode_steps = 0  # so far
        self._last_prefill_step = 0
        self._context_tokens = 0.0  # of all decoding requests together
        self._growth_bytes = 0.0  # for one more token of each of them
        self._scheduled_ahead = 0.0  # how long before its start the next step was chosen

    def submit(self, request: Request, ready: float) -> None:
        heappush(self._arriving, (ready, next(self._tickets), request))

    @property
    def next_time(self) -> float:
        """When its next step starts."""
        if self._decoding or self._prefilling or self._waiting:
            return self.now
        return max(self.now, self._arriving[0][0]) if self._arriving else inf

    def run(self, until: float = inf) -> None:
        """Take every step that starts before that time."""
        while (start := self.next_time) < until:
            self._receive(start)
            preempted = self._make_room()
            prefills = self._schedule_prefills(may_admit=not preempted) if self._waiting or self._prefilling else []
            is_holding_prompts = bool(self._waiting and self.policy.max_waiting_steps)
            self._execute(start, prefills, may_repeat_until=start if preempted or is_holding_prompts else until)
            self._postprocess(prefills)

    def _receive(self, start: float) -> None:
        """The requests that were there when this step was scheduled."""
        scheduled = start - self._scheduled_ahead if self._decoding or self._prefilling else start
        while self._arriving and self._arriving[0][0] <= scheduled:
            self._waiting.append(heappop(self._arriving)[2])

    def _make_room(self) -> bool:
        """The newest requests give up their cache, and later compute it again. Returns whether any had to."""
        preempted = False
        while not self._has_room(self._growth_bytes * self.policy.accepted_tokens):
            request = self._prefilling.pop() if self._prefilling else next(reversed(self._decoding))
            self._release(request)
            request.num_computed_tokens = 0
            self._waiting.appendleft(request)
            self.preemptions += 1
            preempted = True
        return preempted

    def _has_room(self, size_bytes: float) -> bool:
        return self.used_bytes + size_bytes <= self.cache.capacity_bytes + _ROUNDING_BYTES

    def _schedule_prefills(self, *, may_admit: bool) -> list[tuple[Request, Chunk]]:
        """Spend the step's budget of tokens on the prompts that have begun, and then on new ones."""
        policy, prefilling = self.policy, self._prefilling
        budget = policy.max_tokens * policy.dp_attention_size
        if policy.mixed_batches:
            budget -= len(self._decoding) * policy.decode_tokens
        may_admit = may_admit and self._has_waited_enough()
        prefills: list[tuple[Request, Chunk]] = []
        while budget > 0:
            if len(prefills) == len(prefilling):
                # A replica's first prompt in a step may be longer than its budget.
                room = inf if len(prefills) < policy.dp_attention_size else budget
                if not (may_admit and self._waiting and self._admit(self._waiting[0], room)):
                    break
                if len(prefills) == len(prefilling):  # it came with its cache, and decodes at once
                    budget -= policy.decode_tokens
                    continue
            request = prefilling[len(prefills)]
            tokens = ceil(request.num_tokens - request.num_computed_tokens)
            if policy.chunked:
                tokens = min(tokens, budget, policy.max_tokens)
            prefills.append((request, (tokens, int(request.num_computed_tokens))))
            budget -= tokens
        return prefills

    def _has_waited_enough(self) -> bool:
        """Some engines interrupt decoding only for many prompts, and for fewer the longer these have waited."""
        if not (self.policy.max_waiting_steps and self._decoding):
            return True
        waited_share = (self._decode_steps - self._last_prefill_step) / self.policy.max_waiting_steps
        return len(self._waiting) >= int(len(self._decoding) * (1 - waited_share))

    def _admit(self, request: Request, budget: float) -> bool:
        """Returns whether there was room for it."""
        policy = self.policy
        if len(self._decoding) + len(self._prefilling) >= policy.max_requests * policy.dp_attention_size:
            return False
        claim, has_cache = self._claim(request), bool(request.num_computed_tokens)
        new_bytes, cached_tokens = claim.own_bytes, 0
        if claim.blocks:
            new_bytes += self._prefixes.needs(claim.blocks, claim.block_bytes)
            cached_tokens = min(self._prefixes.hits(claim.blocks) * request.block_tokens, request.prompt - 1)
        growth_bytes = self._growth_bytes + claim.token_bytes if has_cache else self._growth_bytes
        is_alone = self.used_bytes <= _ROUNDING_BYTES
        if not (is_alone or self._has_room(new_bytes + growth_bytes * policy.accepted_tokens)):
            return False
        if not (policy.chunked or has_cache) and request.num_tokens - cached_tokens > budget:
            return False
        self._waiting.popleft()
        self._prefixes.hold(claim.blocks, claim.block_bytes)
        self.used_bytes += new_bytes
        request.held_bytes, request.token_bytes = claim.own_bytes, claim.token_bytes
        if has_cache:
            self._start_decoding(request)
            return True
        request.num_computed_tokens = cached_tokens
        if not request.num_output_tokens:  # finding its own prompt after a preemption is no hit
            self.prefix_hits += cached_tokens
        self._prefilling.append(request)
        return True

    def _claim(self, request: Request) -> _Claim:
        policy = self.policy
        final_tokens = request.prompt + (1 if policy.prefill_only else request.output) + policy.decode_tokens - 1
        fixed_bytes, token_bytes = self.cache.charge(final_tokens)
        blocks = request.blocks if policy.prefix_caching else ()
        block_bytes = request.block_tokens * token_bytes
        tokens = final_tokens if policy.reserve_full_kv else request.num_tokens
        own_bytes = fixed_bytes + tokens * token_bytes - len(blocks) * block_bytes
        return _Claim(own_bytes, 0.0 if policy.reserve_full_kv else token_bytes, blocks, block_bytes)

    def _execute(self, start: float, prefills: list[tuple[Request, Chunk]], may_repeat_until: float) -> None:
        """Run the step. One that only decodes is repeated for as long as nothing else happens."""
        policy, chunks = self.policy, tuple(chunk for _, chunk in prefills) if prefills else ()
        decoding = len(self._decoding) if policy.mixed_batches or not chunks else 0
        context = self._context_tokens / decoding if decoding else 0.0
        steps, seconds = 1, self.seconds(decoding, context, chunks)
        if not chunks and may_repeat_until > start:
            steps = self._quiet_steps(start, seconds, may_repeat_until)
            if steps > 1:
                context += policy.accepted_tokens * (steps - 1) / 2
                seconds = self.seconds(decoding, context, ())
        self.now = start + steps * seconds
        self._scheduled_ahead = seconds if policy.async_scheduling else 0.0
        if decoding:
            self._decode_steps += steps
            self._context_tokens += decoding * steps * policy.accepted_tokens
            self.used_bytes += self._growth_bytes * steps * policy.accepted_tokens
        waiting, running = len(self._waiting), len(self._decoding) + len(self._prefilling)
        self.log.append(Steps(start, self.now, steps, decoding, context, chunks, waiting, running, self.used_bytes))
        self._prefixes.shrink(self.cache.capacity_bytes - self.used_bytes)

    def _quiet_steps(self, start: float, seconds: float, until: float) -> int:
        """How many can pass before a request ends, the cache fills or another request arrives."""
        endings, policy = self._endings, self.policy
        while self._decoding.get(endings[0].request) != endings[0].ticket:
            heappop(endings)
        if self._arriving:
            arrival = self._arriving[0][0]
            until = min(until, arrival + seconds if policy.async_scheduling else arrival)
        steps = min(endings[0].step - self._decode_steps, (until - start) / seconds + 1 - 1e-9)
        if self._growth_bytes > _ROUNDING_BYTES:
            free_bytes = self.cache.capacity_bytes - self.used_bytes
            steps = min(steps, free_bytes / (self._growth_bytes * policy.accepted_tokens))
        return max(1, int(steps))

    def _postprocess(self, prefills: list[tuple[Request, Chunk]]) -> None:
        """Let the finished requests go, and start to decode those whose prompts are done."""
        while self._endings and self._endings[0].step <= self._decode_steps:
            ending = heappop(self._endings)
            if self._decoding.get(ending.request) == ending.ticket:
                self._leave(ending.request)
        for request, (tokens, _) in prefills:
            self._last_prefill_step = self._decode_steps
            request.num_computed_tokens += tokens
            if request.num_computed_tokens < request.num_tokens:
                continue
            self._prefilling.remove(request)
            request.num_output_tokens += 1
            request.first_token = min(request.first_token, self.now)
            if request.num_output_tokens >= request.output or self.policy.prefill_only:
                self._leave(request)
            else:
                self._start_decoding(request)

    def _start_decoding(self, request: Request) -> None:
        ticket = self._decoding[request] = next(self._tickets)
        request.decoding_since = self._decode_steps
        steps = ceil((request.output - request.num_output_tokens) / self.policy.accepted_tokens - 1e-9)
        heappush(self._endings, _Ending(self._decode_steps + steps, ticket, request))
        self._context_tokens += request.num_computed_tokens + 1
        self._growth_bytes += request.token_bytes

    def _release(self, request: Request) -> None:
        if self._decoding.pop(request, None) is not None:
            decoded = (self._decode_steps - request.decoding_since) * self.policy.accepted_tokens
            request.num_output_tokens += decoded
            request.held_bytes += decoded * request.token_bytes
            self._context_tokens -= request.num_computed_tokens + 1 + decoded
            self._growth_bytes -= request.token_bytes
        self.used_bytes -= request.held_bytes
        if request.blocks and self.policy.prefix_caching:
            self.used_bytes -= self._prefixes.release(request.blocks)
        if not (self._decoding or self._prefilling):  # rounding errors go no further
            self.used_bytes = self._context_tokens = self._growth_bytes = 0.0

    def _leave(self, request: Request) -> None:
        self._release(request)
        if request.num_output_tokens >= request.output - 1e-6:
            request.finish = self.now
        self.done(request, self.now)
