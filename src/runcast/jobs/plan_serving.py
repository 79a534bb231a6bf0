"""Goes once the command line takes this from `runcast.jobs.plan`."""

from runcast.jobs.plan import FOR_A_RATE

__all__ = ["FOR_A_RATE"]
