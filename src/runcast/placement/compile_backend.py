"""`torch.compile(model, backend="runcast")`: each graph that Dynamo finds is placed when it first runs."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, fx, nn

from runcast.base.errors import RuncastError, did_you_mean
from runcast.placement.backends.discovery import open_backends
from runcast.placement.backends.protocol import EAGER
from runcast.placement.capture.checking import seeded
from runcast.placement.capture.snapshot import same_tensor
from runcast.placement.capture.watching import WeightWatch
from runcast.placement.placer import Settings, place_copy, plain_torch
from runcast.placement.planning.controls import read_rules
from runcast.placement.runtime.regions import Events

# Past these limits a graph runs as it is, so that ever-new shapes or weights do not mean ever more planning.
MAX_SHAPES = 8
MAX_WEIGHT_CHANGES = 3
MAX_WEIGHT_SETS = 128

_log = logging.getLogger("runcast.place")


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: object = None,
) -> Callable[..., Any]:
    """Places a graph for torch.compile.

    `options` are the keyword options of `runcast.place`. torch.compile's `mode` has no effect here.
    """
    known = [field.name for field in fields(Settings)]
    for name in options or {}:
        if name not in known:
            raise RuncastError(f'unknown option "{name}".{did_you_mean(name, known)} There are: {", ".join(known)}.')
    settings = Settings(**(options or {}))
    read_rules(settings.pin, settings.bypass, open_backends(settings.backends, opencl=settings.opencl))
    return _LazyPlacement(graph, [i for i, example in enumerate(example_inputs) if _is_weight(example)], settings)


def _is_weight(example: object) -> bool:
    """Dynamo passes a module's parameters and buffers as inputs, and marks them as static."""
    return isinstance(example, nn.Parameter) or (
        isinstance(example, Tensor) and hasattr(example, "_dynamo_static_input_type")
    )


class DynamoGraph(nn.Module):
    """The graph with its weights filled in, which lets backends fold and repack them."""

    def __init__(self, graph: fx.GraphModule, weights: Mapping[int, Tensor], count: int) -> None:
        super().__init__()
        # As a function it is neither copied nor searched for state: it holds all of Dynamo's tracing context.
        self.graph, self.count = lambda *inputs: graph(*inputs), count
        self.weights = nn.ParameterDict({str(i): nn.Parameter(tensor.detach(), False) for i, tensor in weights.items()})

    def forward(self, *activations: Any) -> Any:
        supply = iter(activations)
        return self.graph(
            *(self.weights[str(i)] if str(i) in self.weights else next(supply) for i in range(self.count))
        )


@dataclass
class _WeightSet:
    watch: WeightWatch  # it holds the weights, so their ids stay theirs
    placed: dict[object, nn.Module | None]  # None where eager won, which needs no check for changes
    changes: int = 0


class _LazyPlacement:
    """One graph can serve many layers of one class, and many shapes, so there is a placement for each pair."""

    def __init__(self, graph: fx.GraphModule, weight_positions: list[int], settings: Settings) -> None:
        self._graph, self._settings = graph, settings
        self._candidates = weight_positions
        self._positions: tuple[list[int], list[int]] | None = None
        self._entries: dict[tuple[int, ...], _WeightSet] = {}

    def __call__(self, *inputs: Any) -> Any:
        if torch.is_grad_enabled() and any(isinstance(item, Tensor) and item.requires_grad for item in inputs):
            warnings.warn("runcast places inference only: call the model under torch.no_grad().", stacklevel=1)
            return self._graph(*inputs)
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            return self._graph(*inputs)
        self._positions = self._positions or self._sort_inputs(inputs)
        weights, activations = ([inputs[index] for index in positions] for positions in self._positions)
        placed = self._find(weights, activations, self._positions[0])
        return self._graph(*inputs) if placed is None else placed(*activations)

    def _sort_inputs(self, inputs: Sequence[Any]) -> tuple[list[int], list[int]]:
        """A buffer that the graph writes to is no weight: the write has to reach the user's tensor."""
        with plain_torch():
            copies = [item.detach().clone() if isinstance(item, Tensor) else item for item in inputs]
            versions = {index: copies[index]._version for index in self._candidates}
            seeded(lambda: self._graph(*copies))
        fixed = [i for i in self._candidates if copies[i]._version == versions[i] and same_tensor(copies[i], inputs[i])]
        return fixed, sorted(set(range(len(inputs))) - set(fixed))

    def _find(self, weights: list[Tensor], activations: list[Any], positions: list[int]) -> nn.Module | None:
        identity = tuple(map(id, weights))
        if identity not in self._entries:
            if len(self._entries) >= MAX_WEIGHT_SETS:
                return None
            self._entries[identity] = _WeightSet(WeightWatch(weights), {})
        entry = self._entries[identity]
        shapes = tuple(item.shape if isinstance(item, Tensor) else repr(item) for item in activations)
        if shapes in entry.placed and entry.placed[shapes] is None:
            return None
        if entry.changes <= MAX_WEIGHT_CHANGES and entry.watch.has_changed():
            entry.watch, entry.placed, entry.changes = WeightWatch(weights), {}, entry.changes + 1
        if shapes not in entry.placed and len(entry.placed) < MAX_SHAPES and entry.changes <= MAX_WEIGHT_CHANGES:
            entry.placed[shapes] = self._place(weights, activations, positions)
        return entry.placed.get(shapes)

    def _place(self, weights: list[Tensor], activations: list[Any], positions: list[int]) -> nn.Module | None:
        """Places the graph with these weights as its constants. Gives None if eager wins."""
        with plain_torch():
            own = {
                index: tensor.clone() if tensor.is_inference() else tensor
                for index, tensor in zip(positions, weights, strict=True)
            }
            bound = DynamoGraph(self._graph, own, len(weights) + len(activations))
            call = tuple(item.detach().clone() if isinstance(item, Tensor) else item for item in activations)
        placed = place_copy(bound, [(call, {})], self._settings, Events(), is_fragment=True)
        _log.info("%s", placed.report)
        return None if placed.report.winner == EAGER else placed.snapshot
