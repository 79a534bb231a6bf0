"""Adding to each step the generation or the acting that feeds it."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low

from runcast.sources.emulation.ahead.rollouts import Rollout
from runcast.sources.tracing.step_finding import FoundStep

GENERATES = "Every step calls generate(), so that is in its time. It is taken to run to its limit."
ACTS = "The script steps an environment, so all its model calls are in the time. The environment's own time is not."


def with_generation(steps: list[FoundStep], generations: Sequence[range], notes: list[str]) -> list[FoundStep]:
    """Adds generation to the steps, if every one of them generates.

    Generated text reaches the loss by way of the host, where the flow of data cannot be followed.
    """
    spans = [range(before.positions[-1], step.positions[-1]) for before, step in pairwise(steps)]
    rollouts = [[at for each in generations if each.start in span for at in each] for span in spans]
    if not all(rollouts):
        return steps
    notes.append(GENERATES)
    joined = (
        step._replace(positions=sorted({*step.positions, *own}), evaluations=0)
        for step, own in zip(steps[1:], rollouts, strict=True)
    )
    return [steps[0], *joined]


def with_acting(steps: Sequence[FoundStep]) -> list[FoundStep]:
    """Where the loop that trains also acts, the calls of a policy between two updates belong to the step.

    Far more of them than usual are an evaluation, or fill a buffer before the training.
    """
    usual = median_low(step.evaluations for step in steps[1:])
    return [
        step._replace(positions=list(range(before.positions[-1] + 1, step.positions[-1] + 1)), evaluations=0)
        if before is not step and step.evaluations <= 4 * max(usual, 4)
        else step
        for before, step in pairwise([steps[0], *steps])
    ]


def rollout_note(rollout: Rollout, line: str) -> str:
    return (
        f"The time includes the rollouts at {line}: {rollout.iterations_per_step:,.3g} of their iterations for each "
        "step. An environment's own time is not counted."
    )
