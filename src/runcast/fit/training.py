"""The second fit of the datasheet model: what only whole training runs show, on top of the kernels' parameters."""

from collections.abc import Sequence
from dataclasses import replace

from runcast.fit.datasheet import fit
from runcast.fit.observations import Observations
from runcast.fit.priors import Prior, prior_parameters
from runcast.step.costs.datasheet.parameters import TRAINING_TRAITS, Parameters

_SLOW_HOST = 4
_ROUNDS = 15


def fit_training(observations: Sequence[Observations], base: Parameters) -> Parameters:
    """Fits the factors of training and of its frameworks from their priors. The rest of `base` stays as it is."""
    base = _with_training_priors(base)
    # A host that keeps ahead of the device leaves no trace in the times, so the search starts from a slow one.
    traits = {trait for seen in observations if seen.weights.any() for trait in seen.traits}
    slow = {trait: {"host.slowness": _SLOW_HOST} for trait in traits if trait.startswith("layers=")}
    start = replace(base, factors={**base.factors, **slow})
    return fit(observations, base=base, freedom=_training_only, start=start, rounds=_ROUNDS)


def _training_only(prior: Prior, kind: str) -> float:
    return prior.spreads.get(kind, 0) if kind in TRAINING_TRAITS else 0


def _with_training_priors(parameters: Parameters) -> Parameters:
    kept = {trait: of for trait, of in parameters.factors.items() if not _of_training(trait)}
    believed = {trait: of for trait, of in prior_parameters().factors.items() if _of_training(trait)}
    return replace(parameters, factors=kept | believed)


def _of_training(trait: str) -> bool:
    return trait.partition("=")[0] in TRAINING_TRAITS
