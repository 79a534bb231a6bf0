"""The layouts that serving engines take, for the replicas that decode and for those that only prefill."""

from math import gcd

from runcast.base.errors import RuncastError
from runcast.runtimes.layout import MAX_DEVICES, Layout
from runcast.runtimes.server_settings import PREFILL_POOL, ServerSettings
from runcast.step.job import Job

# The options of a layout that are for training.
NOT_DEPLOYED = ("cp", "virtual_stages", "shard", "shard_group", "accumulate")


def devices_of(layout: Layout, server: ServerSettings) -> int:
    """With those that only prefill."""
    prefill_replica_devices = (server.prefill_tp or layout.tp) * (server.prefill_pp or layout.pp)
    return layout.devices + prefill_replica_devices * (server.prefill_replicas or 0)


def check_deployment(layout: Layout, server: ServerSettings, ep: int) -> None:
    """`ep` comes apart from the layout, which would refuse it first and by a looser rule."""
    if (devices := devices_of(layout, server)) > MAX_DEVICES:
        raise RuncastError(f"the layout has {devices:,} devices, over the limit of {MAX_DEVICES:,}.")
    if not _takes_ep(ep, layout.tp, layout.dp):
        raise RuncastError(
            f"ep is {ep}, which must divide tp ({layout.tp}), or be tp times a divisor of dp ({layout.dp})."
        )
    tp, replicas = server.prefill_tp or layout.tp, server.prefill_replicas or 1
    if server.prefill_ep and not _takes_ep(server.prefill_ep, tp, replicas):
        raise RuncastError(
            f"prefill_ep is {server.prefill_ep}, which must divide prefill_tp ({tp}), or be prefill_tp times a "
            f"divisor of prefill_replicas ({replicas})."
        )


def _takes_ep(ep: int, tp: int, replicas: int) -> bool:
    return tp % ep == 0 or (ep % tp == 0 and replicas % (ep // tp) == 0)


def prefill_layout(layout: Layout, server: ServerSettings) -> Layout | None:
    """Its `dp` counts the replicas that only prefill."""
    if not (replicas := server.prefill_replicas):
        return None
    tp = server.prefill_tp or layout.tp
    ep = server.prefill_ep or gcd(layout.ep, tp * replicas)
    if not _takes_ep(ep, tp, replicas):
        ep = gcd(ep, tp)
    return Layout(tp=tp, pp=server.prefill_pp or layout.pp, ep=ep, dp=replicas)


def prefill_job(job: Job) -> Job | None:
    """That of the pool that only prefills, as if it were a deployment by itself."""
    if (layout := prefill_layout(job.layout, job.server)) is None:
        return None
    return job.changed(
        **vars(layout),
        **dict.fromkeys(PREFILL_POOL),
        max_num_seqs=job.server.prefill_max_num_seqs or job.server.max_num_seqs,
        max_num_batched_tokens=job.server.prefill_max_num_batched_tokens or job.server.max_num_batched_tokens,
    )
