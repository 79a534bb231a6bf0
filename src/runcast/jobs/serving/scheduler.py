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


@dataclass(slots=True, eq=False)
class Request:
    arrival: float
    prompt: int
    output: int
    blocks: Sequence[Hashable] = ()  # ids of the leading blocks of its prompt; equal ids are equal text
    block_tokens: int = 0
    first_token: float = inf
    finish: float = inf
    made: float = 0  # tokens of the answer, when it last started to decode
    computed: float = 0  # tokens in the cache then
    held_bytes: float = 0.0  # then, besides its shared blocks
    token_bytes: float = 0.0  # that each further token takes
    since: int = 0  # that step


class Policy(NamedTuple):
    max_tokens: int  # of a step
    max_requests: int
    chunked: bool = True
    mixed_batches: bool = True
    reserve_full_kv: bool = False
    async_scheduling: bool = False
    max_waiting_steps: int = 0
    prefix_caching: bool = True
    decode_tokens: int = 1  # tokens that a decoding request puts into a step
    accepted_tokens: float = 1  # and those that it keeps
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
        self.now = self.used_bytes = 0.0
        self.log: list[Steps] = []
        self.preemptions = self.prefix_hits = 0
        self._order = count()
        self._inbox: list[tuple[float, int, Request]] = []
        self._waiting: deque[Request] = deque()
        self._filling: deque[Request] = deque()
        self._decoding: dict[Request, int] = {}  # with its ticket, oldest first
        self._ends: list[tuple[int, int, Request]] = []  # the step, and the ticket that it is valid for
        self._prefixes = PrefixPool()
        self._step = self._last_prefill = 0
        self._context = self._growth_bytes = self._lag = 0.0

    def submit(self, request: Request, ready: float) -> None:
        heappush(self._inbox, (ready, next(self._order), request))

    @property
    def next_time(self) -> float:
        busy = self._decoding or self._filling or self._waiting
        return self.now if busy else max(self.now, self._inbox[0][0]) if self._inbox else inf

    def run(self, until: float = inf) -> None:
        """Take every step that starts before that time."""
        policy, inbox, waiting, decoding = self.policy, self._inbox, self._waiting, self._decoding
        while (now := self.next_time) < until:
            lag = self._lag if decoding or self._filling else 0.0
            while inbox and inbox[0][0] <= now - lag:
                waiting.append(heappop(inbox)[2])
            before = self.preemptions
            self._make_room()
            chunks = self._prompts(admits=self.preemptions == before) if waiting or self._filling else []
            active = len(decoding) if policy.mixed_batches or not chunks else 0
            context, steps = self._context / active if active else 0.0, 1
            seconds = self.seconds(active, context, [chunk for _, chunk in chunks])
            if not chunks and self.preemptions == before and not (waiting and policy.max_waiting_steps):
                arrival = inbox[0][0] + seconds * policy.async_scheduling if inbox else inf
                if (steps := self._quiet_steps((min(arrival, until) - now) / seconds)) > 1:
                    context += policy.accepted_tokens * (steps - 1) / 2
                    seconds = self.seconds(active, context, ())
            self.now, self._lag = now + steps * seconds, seconds * policy.async_scheduling
            if active:
                self._step += steps
                self._context += active * steps * policy.accepted_tokens
                self.used_bytes += self._growth_bytes * steps * policy.accepted_tokens
            running = len(decoding) + len(self._filling)
            sizes = tuple(chunk for _, chunk in chunks)
            self.log.append(Steps(now, self.now, steps, active, context, sizes, len(waiting), running, self.used_bytes))
            self._prefixes.shrink(self.cache.capacity_bytes - self.used_bytes)
            self._finish_step(chunks)

    def _quiet_steps(self, until_arrival: float) -> int:
        """How many can pass before a request ends, the cache fills or another request arrives."""
        ends = self._ends
        while self._decoding.get(ends[0][2]) != ends[0][1]:
            heappop(ends)
        steps = min(ends[0][0] - self._step, until_arrival + 1 - 1e-9)
        if self._growth_bytes > 0.5:
            steps = min(
                steps,
                (self.cache.capacity_bytes - self.used_bytes) / (self._growth_bytes * self.policy.accepted_tokens),
            )
        return max(1, int(steps))

    def _make_room(self) -> None:
        """The newest request gives up its cache, and later computes it again."""
        while self.used_bytes + self._growth_bytes * self.policy.accepted_tokens > self.cache.capacity_bytes + 0.5:
            request = self._filling.pop() if self._filling else next(reversed(self._decoding))
            self._release(request)
            request.computed = 0
            self._waiting.appendleft(request)
            self.preemptions += 1

    def _prompts(self, *, admits: bool) -> list[tuple[Request, Chunk]]:
        policy, filling = self.policy, self._filling
        budget = (
            policy.max_tokens * policy.dp_attention_size
            - len(self._decoding) * policy.decode_tokens * policy.mixed_batches
        )
        if policy.max_waiting_steps and self._decoding:
            patience = 1 - (self._step - self._last_prefill) / policy.max_waiting_steps
            admits = admits and len(self._waiting) >= int(len(self._decoding) * patience)
        chunks: list[tuple[Request, Chunk]] = []
        while budget > 0:
            if len(chunks) == len(filling):
                if not (admits and self._waiting and self._admit(self._waiting[0], budget if chunks else inf)):
                    break
                if len(chunks) == len(filling):  # it came with its cache
                    budget -= policy.decode_tokens
                    continue
            request = filling[len(chunks)]
            tokens = ceil(request.prompt + request.made - request.computed)
            tokens = min(tokens, budget, policy.max_tokens) if policy.chunked else tokens
            chunks.append((request, (tokens, int(request.computed))))
            budget -= tokens
        return chunks

    def _admit(self, request: Request, budget: float) -> bool:
        policy, tokens = self.policy, request.prompt + request.made
        if len(self._decoding) + len(self._filling) >= policy.max_requests * policy.dp_attention_size:
            return False
        final = request.prompt + (1 if policy.prefill_only else request.output) + policy.decode_tokens - 1
        fixed, token_bytes = self.cache.charge(final)
        blocks = request.blocks if policy.prefix_caching else ()
        block_bytes = request.block_tokens * token_bytes
        own = fixed + (final if policy.reserve_full_kv else tokens) * token_bytes - len(blocks) * block_bytes
        size, cached = own, 0
        if blocks:
            size += self._prefixes.needs(blocks, block_bytes)
            cached = min(self._prefixes.hits(blocks) * request.block_tokens, request.prompt - 1)
        growth = (
            self._growth_bytes + token_bytes * bool(request.computed and not policy.reserve_full_kv)
        ) * policy.accepted_tokens
        if self.used_bytes + size + growth > self.cache.capacity_bytes + 0.5 and self.used_bytes > 0.5:
            return False
        if not (policy.chunked or request.computed) and tokens - cached > budget:
            return False
        self._waiting.popleft()
        self._prefixes.hold(blocks, block_bytes)
        self.used_bytes += size
        request.held_bytes, request.token_bytes = own, 0.0 if policy.reserve_full_kv else token_bytes
        if request.computed:
            self._start_decoding(request)
        else:
            request.computed = cached
            self.prefix_hits += cached * (not request.made)
            self._filling.append(request)
        return True

    def _finish_step(self, chunks: list[tuple[Request, Chunk]]) -> None:
        ends = self._ends
        while ends and ends[0][0] <= self._step:
            _, ticket, request = heappop(ends)
            if self._decoding.get(request) == ticket:
                self._leave(request)
        for request, (tokens, _) in chunks:
            self._last_prefill = self._step
            request.computed += tokens
            if request.computed >= request.prompt + request.made:
                self._filling.remove(request)
                request.made += 1
                request.first_token = min(request.first_token, self.now)
                if request.made >= request.output or self.policy.prefill_only:
                    self._leave(request)
                else:
                    self._start_decoding(request)

    def _start_decoding(self, request: Request) -> None:
        request.since, self._decoding[request] = self._step, next(self._order)
        steps = ceil((request.output - request.made) / self.policy.accepted_tokens - 1e-9)
        heappush(self._ends, (self._step + steps, self._decoding[request], request))
        self._context += request.computed + 1
        self._growth_bytes += request.token_bytes

    def _release(self, request: Request) -> None:
        if self._decoding.pop(request, None) is not None:
            gained = (self._step - request.since) * self.policy.accepted_tokens
            request.made += gained
            request.held_bytes += gained * request.token_bytes
            self._context -= request.computed + 1 + gained
            self._growth_bytes -= request.token_bytes
        self.used_bytes -= request.held_bytes
        if request.blocks and self.policy.prefix_caching:
            self.used_bytes -= self._prefixes.release(request.blocks)
        if not (self._decoding or self._filling):  # rounding errors go no further
            self.used_bytes = self._context = self._growth_bytes = 0.0

    def _leave(self, request: Request) -> None:
        self._release(request)
        if request.made >= request.output - 1e-6:
            request.finish = self.now
        self.done(request, self.now)
