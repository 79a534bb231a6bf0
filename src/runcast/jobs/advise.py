"""`runcast.advise`"""

from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import with_keywords
from runcast.hardware.device import Device
from runcast.jobs.parsing import STEP_OPTIONS, parse_jobs
from runcast.jobs.planning.advice import Advice, advise_on


@with_keywords(*STEP_OPTIONS)
def advise(model: Any, *, on: str | Device, **options: Any) -> Advice:
    """What would make a workload fit on one device, or make it faster there. It takes what `predict` takes."""
    jobs = parse_jobs(model, on, options)
    if len(jobs) != 1:
        raise RuncastError(f"advice is for one device at a time, and {len(jobs)} were named.")
    return advise_on(jobs[0])
