"""Sending a prompt's cache from the replica that prefilled it to the one that decodes."""

from functools import lru_cache
from typing import NamedTuple

from runcast.hardware.cluster import Wiring
from runcast.hardware.device import Device
from runcast.jobs.serving.replica import Replica
from runcast.runtimes.kernels import Collective
from runcast.step.costs.choosing import cost_model_for
from runcast.step.kv_cache import CacheShape

_LARGE_BYTES = 2**30  # a message that a link carries at its full rate


class KvTransfer(NamedTuple):
    """All the devices of a replica send or receive their parts at once, each over its own link."""

    cache: CacheShape  # of a device that receives
    start_seconds: float
    byte_seconds: float  # for each byte that such a device receives, when one request has the links to itself
    shared_byte_seconds: float  # the same when every replica that prefills is sending

    def seconds(self, tokens: int) -> float:
        return self.start_seconds + self.byte_seconds * self.cache.bytes_of(tokens)

    def sending_seconds(self, tokens: int, computed: int) -> float:
        """How long a chunk of a prompt keeps its replica's links busy."""
        before = self.cache.bytes_of(computed) if computed else 0.0
        return self.shared_byte_seconds * max(self.cache.bytes_of(computed + tokens) - before, 0.0)


def kv_transfer(decode: Replica, prefill: Replica) -> KvTransfer:
    """Any replica may send to any other, so a cache crosses the nearest link that joins the whole deployment.

    Where tensor parallelism copies a cache, as it does a latent one, each device gets its own copy.
    """
    receiving, sending = decode.job.layout, prefill.job.layout
    start_seconds, byte_seconds = _link(decode.device, decode.job.wiring, _joined_devices(decode))
    parts_for_each_sender = receiving.tp * receiving.pp / (sending.tp * sending.pp)
    # Each replica that prefills has its own links, or its share of all that receive if that is less.
    shared_parts = max(parts_for_each_sender, sending.dp / receiving.dp)
    lone_parts = max(parts_for_each_sender, 1)
    return KvTransfer(decode.cache, start_seconds, byte_seconds * lone_parts, byte_seconds * shared_parts)


def _joined_devices(decode: Replica) -> int:
    """A count of devices that crosses the same link as the deployment does."""
    tiers = decode.job.cluster.tiers
    crossed = [tier for tier in tiers if tier.devices < decode.devices]
    return int(crossed[-1].devices) + 1 if crossed else 2


@lru_cache(maxsize=64)
def _link(device: Device, wiring: Wiring, devices: int) -> tuple[float, float]:
    """The seconds to start a message among that many devices, and those for each of its bytes."""
    messages = [Collective("send", size_bytes, 2, stride=(devices + 1) // 2) for size_bytes in (1, _LARGE_BYTES)]
    small, large = cost_model_for(device, wiring).price(messages).seconds.tolist()
    return small, (large - small) / _LARGE_BYTES
