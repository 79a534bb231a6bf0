"""A pool's scheduler, with what stands beside it for a load."""

from math import ceil

from runcast.jobs.serving.batcher import Batcher
from runcast.jobs.serving.image_encoder import encoder_seconds
from runcast.jobs.serving.pools import Pool
from runcast.jobs.serving.prefix_cache import HostCache, PrefixCache
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.scheduler import Scheduler, shared_token_bytes
from runcast.jobs.serving.traffic import Traffic
from runcast.runtimes.kernels import Collective
from runcast.step.pricing import cost_model_of

_LARGE_BYTES = 2**30  # a copy that goes at the link's full rate


def scheduler_of(pool: Pool, traffic: Traffic, longest: int) -> Scheduler:
    replica, job = pool.replica, pool.replica.job
    if not traffic.generates:
        return Batcher(replica.policy, replica.cache, replica.step_seconds, job.server.max_queue_delay_seconds or 0.0)
    scheduler = pool.scheduler(longest)
    if traffic.pictured:
        seconds, replicas = encoder_seconds(job, traffic.pictured), job.layout.dp_attention_size
        scheduler.encoder_seconds = lambda images: replica.slowdown * seconds(ceil(images / replicas))
    if job.server.cpu_cache and not pool.replica.prefill:
        # Like the device's cache, it is counted for one device and one batch in flight.
        layout = job.layout
        capacity_bytes = job.server.cpu_cache / (layout.tp * layout.pp) * layout.dp_attention_size / layout.pp
        prefixes = PrefixCache(shared_token_bytes(scheduler.cache))
        scheduler.host_cache = HostCache(prefixes, capacity_bytes, host_seconds_per_byte(pool.replica))
    return scheduler


def host_seconds_per_byte(replica: Replica) -> float:
    """To copy to one device. The devices of a replica each copy their part over their own link."""
    costs = cost_model_of(replica.job).price([Collective("offload", _LARGE_BYTES, 1)])
    return float(costs.seconds[0]) / _LARGE_BYTES
