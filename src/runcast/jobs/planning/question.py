"""What a plan is asked: the jobs that its search starts from, and the limits that it must meet."""

from dataclasses import dataclass, field

from runcast.jobs.planning.limits import Limits
from runcast.jobs.planning.serving_options import ServingSearch
from runcast.jobs.serving.traffic import Traffic
from runcast.step.job import Job


@dataclass(frozen=True, kw_only=True)
class PlanQuestion:
    jobs: tuple[Job, ...]  # one for each device; a search changes their layout and batch
    limits: Limits
    notes: tuple[str, ...]
    fixed_batch: bool = False
    traffic: Traffic | None = None  # in a plan for a rate
    slowdown: float = 1.0  # of every serving step, by the user's own measurements
    search: ServingSearch = field(default_factory=ServingSearch)  # what a plan for a rate may try
