"""Search the batch, in a few plain layouts."""

from runcast.base.progress import progress
from runcast.hardware.device import Device
from runcast.jobs.planning.candidate import Candidate
from runcast.jobs.planning.evaluating import MAX_BATCH, Evaluator
from runcast.jobs.planning.ranking import best_on_each_device, cheapest_first
from runcast.jobs.prediction.result import Prediction
from runcast.step.job import Job

_TP_SIZES = (2, 4, 8)
_REFINED_DEVICES = 3
# Once doubling the batch gains less than this, a larger one only adds latency.
_WORTHWHILE_GAIN = 1.03


def search_batches(evaluator: Evaluator) -> None:
    jobs = _layouts(evaluator.job, evaluator.limits.max_devices)
    with progress("Searching", len(jobs)) as advance:
        for job in jobs:
            _double_batch(evaluator, job)
            advance(1)
    for best in best_on_each_device(evaluator.findings)[:_REFINED_DEVICES]:
        _refine(evaluator, best.job.device)


def _layouts(job: Job, max_devices: int) -> list[Job]:
    if job.trace.loop and job.trace.loop.devices > 1:  # a script has divided its work already
        return [job]
    jobs = [job, *(job.changed(tp=tp) for tp in _TP_SIZES if tp <= max_devices)]
    if job.trace.options.mode == "train":
        counts = {max_devices, *(2**power for power in range(max_devices.bit_length()))} - {1}
        jobs += [job.changed(dp=count, shard=shard) for count in sorted(counts) for shard in ("none", "fsdp")]
    return jobs


def _double_batch(evaluator: Evaluator, job: Job) -> None:
    """Doubles the batch on each device until it misses a limit for good, or gains too little."""
    batch = evaluator.smallest_batch
    device_hours = dict.fromkeys(evaluator.devices, float("inf"))  # at the last batch, of the devices that go on
    while device_hours:
        found = evaluator.evaluate(evaluator.at_batch(job, batch), list(device_hours))
        batch *= 2
        if not evaluator.varies_batch or batch > MAX_BATCH:
            return
        device_hours = {
            device: candidate.device_hours
            for device, candidate in found.items()
            if _is_worth_doubling(candidate, device_hours[device])
        }


def _is_worth_doubling(candidate: Candidate[Prediction], device_hours_before: float) -> bool:
    if candidate.misses:
        return not any(miss.final for miss in candidate.misses)
    return candidate.device_hours * _WORTHWHILE_GAIN < device_hours_before


def _refine(evaluator: Evaluator, device: Device) -> None:
    """In each layout, a batch just below one that missed a limit may be cheaper than the best so far."""

    def on_device() -> list[Candidate[Prediction]]:
        return [each for each in evaluator.findings.candidates if each.job.device == device]

    feasible = {(each.job.layout, each.answer.batch): each for each in on_device() if not each.misses}
    for missed in cheapest_first(each for each in on_device() if each.misses):
        least_cost = min(each.cost for each in on_device() if not each.misses)
        half = feasible.get((missed.job.layout, (missed.answer.batch or 1) // 2))
        if half and min(missed.cost, half.cost) <= least_cost:
            _bisect_batch(evaluator, half)


def _bisect_batch(evaluator: Evaluator, candidate: Candidate[Prediction]) -> None:
    """Looks between the candidate's batch and its double, to within an eighth."""
    job, device = evaluator.job.changed(**vars(candidate.job.layout)), candidate.job.device
    low = (candidate.answer.batch or 1) // evaluator.smallest_batch
    high = 2 * low
    while high - low > max(1, low // 8):
        middle = (low + high) // 2
        found = evaluator.evaluate(evaluator.at_batch(job, middle * evaluator.smallest_batch), [device]).get(device)
        if found and not found.misses:
            low = middle
        else:
            high = middle
