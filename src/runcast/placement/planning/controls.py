"""Pinning layers and operator types to a backend."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from runcast.base.errors import RuncastError, did_you_mean
from runcast.placement.backends.discovery import Roster
from runcast.placement.backends.protocol import EAGER
from runcast.placement.capture.flat_graph import FlatNode

Rule = tuple[str, str]  # a pattern and a backend


def read_rules(pin: Mapping[str, str] | None, bypass: str | Iterable[str], roster: Roster) -> list[Rule]:
    """A later rule overrides an earlier one, and a bypass is a pin to eager that comes last."""
    if not isinstance(pin, Mapping | None):
        raise RuncastError('pin maps a layer or an operator to a backend. Write it like {"layer1": "onnxruntime"}.')
    rules = [(str(pattern), roster.require(backend)) for pattern, backend in (pin or {}).items()]
    return rules + [(str(pattern), EAGER) for pattern in ([bypass] if isinstance(bypass, str) else bypass)]


def _layers(node: FlatNode) -> list[str]:
    """Names the node's own layer and those round it."""
    return list(accumulate(node.layer.split("."), lambda outer, name: f"{outer}.{name}"))


def _types(node: FlatNode) -> list[str]:
    return [node.name, *node.layer_types]


def _matches(pattern: str, node: FlatNode) -> bool:
    kind = pattern.lower().removeprefix("aten.").removeprefix("aten::")
    by_layer = any(layer == pattern or fnmatchcase(layer, pattern) for layer in _layers(node))
    return by_layer or any(fnmatchcase(name.lower(), kind) for name in _types(node))


def pinned_nodes(rules: Sequence[Rule], nodes: Sequence[FlatNode]) -> dict[FlatNode, str]:
    return {node: backend for pattern, backend in rules for node in nodes if _matches(pattern, node)}


def check_rules_match(rules: Sequence[Rule], nodes: Sequence[FlatNode], layers: Iterable[str]) -> None:
    """Refuses a rule that matches nothing.

    `layers` are all the model's own, since bypassing one that runs in Python anyway is no mistake.
    """
    names = [layer for layer in layers if layer]
    for pattern, backend in rules:
        if not any(_matches(pattern, node) for node in nodes) and not (backend == EAGER and pattern in names):
            known = {name for node in nodes for name in (*_layers(node), *_types(node)) if name}
            raise RuncastError(
                f'"{pattern}" matches no layer or operator that can be placed.{did_you_mean(pattern, known)} '
                "The report of a run without it lists the names."
            )
