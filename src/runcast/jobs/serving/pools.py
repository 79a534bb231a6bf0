"""The schedulers of a deployment: those that decode, and those that only prefill."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import starmap
from math import ceil
from typing import NamedTuple

from runcast.jobs.serving.kv_transfer import KvTransfer, kv_transfer
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.scheduler import Request, Scheduler, StepSeconds
from runcast.jobs.serving.step_table import Chunk


class Pool(NamedTuple):
    """Alike replicas. Replicas that step together count as one."""

    replica: Replica
    replicas: int
    kv_transfer: KvTransfer | None = None  # by which a pool that only prefills sends its caches

    @property
    def prefill_only(self) -> bool:
        return self.kv_transfer is not None

    @property
    def schedulers(self) -> int:
        """A pipeline keeps as many batches in flight as it has stages. Each is scheduled on its own."""
        return self.replicas * self.replica.job.layout.pp

    def scheduler(self, longest: int) -> Scheduler:
        """One of them, with its share of the cache."""
        policy, cache, stages = self.replica.policy, self.replica.cache, self.replica.job.layout.pp
        capacity = max(
            cache.capacity_bytes * policy.dp_attention_size / stages, cache.bytes_of(longest + 2 * policy.decode_tokens)
        )
        policy = policy._replace(max_requests=ceil(policy.max_requests / stages), prefill_only=self.prefill_only)
        return Scheduler(policy, replace(cache, capacity_bytes=capacity), self.step_seconds)

    @property
    def step_seconds(self) -> StepSeconds:
        """Caches are sent while later steps run, so a pool prefills no faster than its links carry them away."""
        seconds, transfer, job = self.replica.step_seconds, self.kv_transfer, self.replica.job
        if transfer is None:
            return seconds
        # The batches of a pipeline share its links, and replicas that step together each have their own.
        share = job.layout.pp / job.layout.dp_attention_size
        sending_seconds = lru_cache(maxsize=4096)(transfer.sending_seconds)

        def with_sending(decoding: int, context: float, chunks: Sequence[Chunk]) -> float:
            sending = sum(starmap(sending_seconds, chunks))
            return max(seconds(decoding, context, chunks), share * sending)

        return with_sending


class Pools(NamedTuple):
    decode: Pool  # it also prefills, if there is no other
    prefill: Pool | None

    @property
    def entry(self) -> Pool:
        """The one that new requests go to."""
        return self.prefill or self.decode

    def hand_over(self, request: Request, now: float) -> float:
        """For a request whose prompt was prefilled at that time. Returns when a decoding scheduler has it."""
        assert self.prefill is not None
        assert self.prefill.kv_transfer is not None
        request.first_token = now + self.prefill.kv_transfer.seconds(request.prompt)
        return request.first_token


def pools_of(replica: Replica) -> Pools:
    decode, prefill = Pool(replica, replica.groups), replica.prefill
    return Pools(decode, Pool(prefill, prefill.groups, kv_transfer(replica, prefill)) if prefill else None)
