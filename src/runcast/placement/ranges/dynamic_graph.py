"""A model's whole `forward` as one graph, in which the axes of a range are symbols."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from runcast.base.errors import describe
from runcast.placement.capture.exporting import CaptureError, export_program, hushed
from runcast.placement.ranges.shape_range import Bounds, ShapeRange, resized

Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_VIOLATED = "Constraints violated"


@dataclass(frozen=True, slots=True)
class DynamicGraph:
    """A graph for a range of shapes. `module` takes the tensors of a call, of which `inputs` are a sample."""

    module: fx.GraphModule
    range: ShapeRange
    inputs: tuple[Tensor, ...]


def export_dynamic(model: nn.Module, forward: Forward, example: Sequence[Tensor], wanted: ShapeRange) -> DynamicGraph:
    """Models often take a path of their own for a size of 1. The range then starts at 2."""
    axes = wanted.axes
    raised = [replace(axis, low=2) if axis.low == 1 and axis.high > 2 else axis for axis in axes]
    failure = None
    for attempt in dict.fromkeys((*axes[:kept], *raised[kept:]) for kept in range(len(axes), -1, -1)):
        shapes = replace(wanted, axes=attempt)
        # Distinct sizes above 1, so that none is taken for another or for a constant.
        sizes = tuple(min(max(axis.low, 2) + index, axis.high) for index, axis in enumerate(attempt))
        inputs = tuple(map(resized, example, shapes.shapes_at(sizes)))
        try:
            program = export_over(model, forward, inputs, shapes)
            with hushed():
                return DynamicGraph(program.module(check_guards=False), shapes, inputs)
        except Exception as error:
            failure = error
    raise export_failure(failure or Exception()) from failure


def export_failure(error: Exception) -> CaptureError:
    if isinstance(error, CaptureError):
        return CaptureError(str(error))
    if _VIOLATED in str(error):
        return CaptureError("its code takes another path at some of these sizes")
    return CaptureError(f"torch.export failed with {describe(error)}")


def export_over(model: nn.Module, forward: Forward, inputs: Sequence[Tensor], shapes: ShapeRange) -> ExportedProgram:
    """Raises unless the one graph holds for every size in the range."""

    def export(dims: Mapping[str, Any]) -> ExportedProgram:
        dynamic = [{i: dims[size] for i, size in enumerate(shape) if isinstance(size, str)} for shape in shapes.shapes]
        return export_symbolic(model, forward, inputs, dynamic)

    try:
        program = export({axis.name: torch.export.Dim(axis.name, min=axis.low, max=axis.high) for axis in shapes.axes})
    except Exception as error:
        if _VIOLATED not in str(error) or all(axis.low > 1 for axis in shapes.axes):
            raise
        # torch also refuses its own layers' short cuts at a size of 1. With these it leaves the guards to us.
        program = export({axis.name: torch.export.Dim.AUTO(min=axis.low, max=axis.high) for axis in shapes.axes})
    name_at = {
        (number, dim): size
        for number, shape in enumerate(shapes.shapes)
        for dim, size in enumerate(shape)
        if isinstance(size, str)
    }
    guards = Guards(program, name_at, len(inputs))
    if guards.fixed:
        raise CaptureError("its code fixes a size that is to vary")
    # torch lets some conditions on sizes through, such as one that only rules out 1, to test them at run time.
    if not guards.hold({axis.name: (axis.low, axis.high) for axis in shapes.axes}):
        raise CaptureError("its code takes another path at some of these sizes")
    return program


def export_symbolic(
    model: nn.Module, forward: Forward, inputs: Sequence[Tensor], dynamic: Sequence[Mapping[int, Any]]
) -> ExportedProgram:
    """Exports a model with symbolic sizes.

    `dynamic` has a `torch.export.Dim` for each axis of each input that is to be a symbol.
    """
    from torch.fx.experimental import _config

    shapes = (tuple(dynamic),) if any(dynamic) else None
    # Left alone, torch assumes that no size is 1, and passes over a branch on that without a word.
    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return export_program(model, lambda *tensors: forward(tensors), inputs, shapes)


class Guards:
    """What an exported graph assumes of its inputs' sizes. `name_at` names some axes, by their input and dimension."""

    def __init__(self, program: ExportedProgram, name_at: Mapping[tuple[int, int], str], input_count: int) -> None:
        given = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-input_count:]
        sizes = {(number, dim): given[number].shape[dim] for number, dim in name_at}
        nodes = {
            place: size.node
            for place, size in sizes.items()
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
        }
        self.fixed = sizes.keys() - nodes.keys()  # the axes that have become constants
        # Axes of one name are equal in every call, whether or not the model compares them.
        self._symbols = {name_at[place]: node.expr for place, node in nodes.items()}
        same = {
            symbol: self._symbols[name_at[place]] for place, node in nodes.items() for symbol in (node.expr, node._expr)
        }
        self._conditions: list[tuple[Any, bool]] = []  # each with whether torch's own code asked for it
        if nodes:
            environment: Any = next(iter(nodes.values())).shape_env
            self._conditions = [
                (environment.replace(guard.expr.xreplace(same)), _is_torchs(guard.sloc)) for guard in environment.guards
            ]

    def hold(self, bounds: Mapping[str, Bounds]) -> bool:
        """Whether they all do, at every size within the bounds.

        torch's own layers take short cuts at a size of 1, to the same result. That is left to the probe at that size.
        """
        above_one = {name: (max(low, min(2, high)), high) for name, (low, high) in bounds.items()}
        return all(
            self._holds(condition, above_one if is_torchs else bounds) for condition, is_torchs in self._conditions
        )

    def _holds(self, condition: Any, bounds: Mapping[str, Bounds]) -> bool:
        from torch.utils._sympy.functions import Min
        from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

        ranges = {symbol: ValueRanges(*bounds[name]) for name, symbol in self._symbols.items()}
        if not condition.free_symbols <= ranges.keys():
            return False
        # A slice of a table of positions has min(limit, length) rows. Intervals alone cannot tell that this is length.
        for least in condition.atoms(Min):
            first, *others = sorted(least.args, key=lambda term: bound_sympy(term, ranges).lower)
            if all(bound_sympy(first, ranges).upper <= bound_sympy(other, ranges).lower for other in others):
                condition = condition.xreplace({least: first})
        return bool(bound_sympy(condition, ranges).lower)


def _is_torchs(location: Any) -> bool:
    filename = getattr(location.framework_loc, "filename", "")
    return Path(filename).is_relative_to(Path(torch.__file__).parent)
