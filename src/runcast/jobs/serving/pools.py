"""The schedulers of a deployment: those that decode, and those that only prefill."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.scheduler import Request, Scheduler


class Pool(NamedTuple):
    """Alike replicas. Replicas that step together count as one."""

    replica: Replica
    replicas: int
    prefill_only: bool = False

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
        return Scheduler(policy, replace(cache, capacity_bytes=capacity), self.replica.step_seconds)


class Pools(NamedTuple):
    decode: Pool  # it also prefills, if there is no other
    prefill: Pool | None

    @property
    def entry(self) -> Pool:
        """The one that new requests go to."""
        return self.prefill or self.decode

    def hand_over(self, request: Request, now: float) -> float:
        """For a request whose prompt was prefilled at that time. Returns when a decoding scheduler has it."""
        request.first_token = now + self.decode.replica.table.kv_transfer_seconds(request.prompt)
        return request.first_token


def pools_of(replica: Replica) -> Pools:
    layout, prefill_replicas = replica.job.layout, replica.job.server.prefill_replicas
    prefill = Pool(replica, prefill_replicas, prefill_only=True) if prefill_replicas else None
    return Pools(Pool(replica, layout.dp // layout.dp_attention_size), prefill)
