"""What the model's own code answers at chosen shapes, to hold contenders against."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from runcast.placement.capture.call_capture import Arguments, Example, call_runner
from runcast.placement.capture.checking import perturbed, seeded
from runcast.placement.capture.exporting import CaptureError
from runcast.placement.capture.snapshot import State
from runcast.placement.capture.structure import Structure
from runcast.placement.ranges.region import OutputOrder
from runcast.placement.ranges.shape_range import Sizes, without_sizes


@dataclass(frozen=True, slots=True)
class Probe:
    sizes: Sizes
    examples: Sequence[Example]
    is_raced: bool


class Reference:
    """The model as a function of the tensors of calls like `call`, of which `inputs` are one."""

    def __init__(self, model: nn.Module, call: Arguments, layout: Structure, inputs: Sequence[Tensor]) -> None:
        self.model, self.run = model, call_runner(model, call, layout)
        self.output_layout, outputs = seeded(lambda: self.run(inputs))
        self._positions = _positions(outputs)
        self._state = self._current_state()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Runs the model, and gives its distinct outputs."""
        versions = [tensor._version for tensor in tensors]
        layout, outputs = self.run(tensors)
        if without_sizes(layout) != without_sizes(self.output_layout) or _positions(outputs) != self._positions:
            raise CaptureError("what it returns changes with the shapes")
        if versions != [tensor._version for tensor in tensors] or {*map(id, outputs)} & {*map(id, tensors)}:
            raise CaptureError("it writes to an input, or returns one")
        return list({id(tensor): tensor for tensor in outputs}.values())

    def probe(self, sizes: Sizes, inputs: Sequence[Sequence[Tensor]], *, is_raced: bool, mirror: bool) -> Probe:
        """The inputs, and a perturbed copy of the first. Its mirror image is as large, which tests int8's scales."""
        examples = [self._example(tensors) for tensors in inputs]
        made_up = [[_with_distinct_rows(tensor) for tensor in perturbed(inputs[0])]] if is_raced else []
        if mirror and any(map(_is_signal, inputs[0])):
            made_up.append([tensor.flip(-1) if _is_signal(tensor) else tensor for tensor in inputs[0]])
        for tensors in made_up:
            with suppress(Exception):  # the model may have rules for its inputs that the made-up ones break
                examples.append(self._example(tensors))
        if self._current_state() != self._state:
            raise CaptureError("it keeps state that depends on the shapes")
        return Probe(sizes, examples, is_raced)

    def accept_state(self) -> None:
        """torch.export puts copies in the place of the lists and dicts that a model holds."""
        self._state = self._current_state()

    def output_order(self, inputs: Sequence[Tensor]) -> OutputOrder:
        return OutputOrder(self._positions, tuple(map(_dim_order, seeded(lambda: self(inputs)))))

    def _example(self, tensors: Sequence[Tensor]) -> Example:
        return Example(tensors, seeded(lambda: self(tensors)))

    def _current_state(self) -> list[State]:
        return [State.of_module(module) for module in self.model.modules()]


def _is_signal(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dim() > 2


def _positions(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(id(tensor), len(numbers)) for tensor in tensors)


def _dim_order(tensor: Tensor) -> tuple[int, ...]:
    dims = range(tensor.dim())
    is_plain = tensor.is_contiguous() or 0 in tensor.stride()
    return tuple(dims if is_plain else sorted(dims, key=lambda dim: -tensor.stride()[dim]))


def _with_distinct_rows(tensor: Tensor) -> Tensor:
    """A batch of repeated rows would hide a graph that mixes them up."""
    if tensor.dim() < 2 or tensor.is_floating_point() or not tensor.numel():
        return tensor
    return torch.stack([row.roll(index, -1) for index, row in enumerate(tensor)])
