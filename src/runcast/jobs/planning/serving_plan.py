"""Goes once the views take these from `runcast.jobs.planning.result`."""

from runcast.jobs.planning.result import ServingChoice, ServingPlan

__all__ = ["ServingChoice", "ServingPlan"]
