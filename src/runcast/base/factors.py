"""Fitted numbers that all things share, with factors for some kinds of them."""

from collections.abc import Iterable, Mapping


def with_factors(
    values: Mapping[str, float], factors: Mapping[str, Mapping[str, float]], traits: Iterable[str]
) -> dict[str, float]:
    """`factors` go by trait and then by name. A trait that has none changes nothing."""
    resolved = dict(values)
    for trait in traits:
        for name, factor in factors.get(trait, {}).items():
            resolved[name] *= factor
    return resolved
