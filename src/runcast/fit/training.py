"""The second fit of the datasheet model: what only whole training runs show, on top of the kernels' parameters."""

from collections.abc import Sequence
from dataclasses import replace

from runcast.fit.datasheet import fit
from runcast.fit.observations import Observations
from runcast.fit.priors import Prior, prior_parameters
from runcast.step.costs.datasheet.evidence import TRAINING_RUNS
from runcast.step.costs.datasheet.parameters import TRAINING_TRAITS, Parameters

_ROUNDS = 10


def fit_training(observations: Sequence[Observations], base: Parameters) -> Parameters:
    """Fits the factors of training from their priors. The rest of `base` stays as it is."""
    return fit(observations, base=_with_training_priors(base), freedom=_training_only, rounds=_ROUNDS)


def _training_only(prior: Prior, kind: str) -> float:
    return prior.spreads.get(kind, 0) if kind in TRAINING_TRAITS else 0


def _with_training_priors(parameters: Parameters) -> Parameters:
    kept = {trait: of for trait, of in parameters.factors.items() if not _of_training(trait)}
    believed = {trait: of for trait, of in prior_parameters().factors.items() if _of_training(trait)}
    evidence = {
        device: kernels
        for device, topics in parameters.evidence.items()
        if (kernels := [topic for topic in topics if topic != TRAINING_RUNS])
    }
    return replace(parameters, factors=kept | believed, evidence=evidence)


def _of_training(trait: str) -> bool:
    return trait.partition("=")[0] in TRAINING_TRAITS
