"""Search for the fewest replicas of a model that does not generate, or that has an encoder."""

from runcast.base.errors import RuncastError
from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.serving_sizing import Trial, fewest_replicas
from runcast.jobs.serving.traced_replica import traced_replica
from runcast.jobs.serving.traffic import Traffic
from runcast.step.job import Job

_TENSOR_SIZES = (1, 2, 4, 8)


def fewest_traced_replicas(job: Job, traffic: Traffic, limits: Limits) -> Trial:
    """Splitting a replica adds communication, so it is split only as far as its memory or a latency needs."""
    trials: list[Trial] = []
    errors = []
    for tp in _TENSOR_SIZES:
        if tp > min(limits.max_devices, job.cluster.node_devices):
            break
        try:
            trial = fewest_replicas(traced_replica(job.changed(tp=tp), traffic), traffic, limits)
        except RuncastError as error:
            errors.append(error)
            continue
        if trials and trial.miss_ratio >= trials[-1].miss_ratio:
            break
        trials.append(trial)
        if not (trial.misses and trial.misses[0].final):
            break
    if not trials:
        raise errors[0]
    return trials[-1]
