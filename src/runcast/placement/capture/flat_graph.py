"""A model's operators as a flat, purely functional list with fixed shapes."""

import hashlib
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A tensor that flows through a graph. Two values are equal only if they are the same one."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: Tensor) -> "Value":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}@{self.device}"


def substitute(item: Any, replace: Callable[[Value], Any]) -> Any:
    """An operator's argument, with something else in place of each value."""
    if isinstance(item, Value):
        return replace(item)
    if isinstance(item, list | tuple):
        return [substitute(part, replace) for part in item]
    if isinstance(item, dict):
        return {name: substitute(part, replace) for name, part in item.items()}
    return item


@dataclass(frozen=True, eq=False)
class FlatNode:
    """One call of an ATen operator. An output that nothing reads is None."""

    target: torch._ops.OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    outputs: tuple[Value | None, ...]
    layer: str = ""
    layer_types: tuple[str, ...] = ()  # the classes of the modules around it, outermost first

    @property
    def name(self) -> str:
        """The operator's name as users know it, such as conv2d."""
        name = self.target._schema.name.partition("::")[2]
        return "batch_norm" if "batch_norm" in name else name

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        """Lists the values that the node reads, in the order of the arguments, repeats included."""
        found: list[Value] = []
        substitute([self.args, self.kwargs], found.append)
        return tuple(found)

    @cached_property
    def results(self) -> tuple[Value, ...]:
        return tuple(value for value in self.outputs if value is not None)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Every argument by its name in the operator's schema, defaults included."""
        schema = self.target._schema.arguments
        given = dict(zip((argument.name for argument in schema), self.args, strict=False))
        return {argument.name: argument.default_value for argument in schema} | given | dict(self.kwargs)

    @cached_property
    def signature(self) -> str:
        """Gives a text that is the same for nodes that compute the same function of their inputs."""
        return f"{self.target}{self.args}{self.kwargs} -> {self.outputs}"

    @property
    def returns_many(self) -> bool:
        returns = self.target._schema.returns
        return len(returns) != 1 or isinstance(returns[0].type, torch.ListType)

    def call(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Computes the node's `results` from one tensor for each of its `inputs`."""
        supply = iter(tensors)
        args, kwargs = substitute([self.args, self.kwargs], lambda _: next(supply))
        returned = self.target(*args, **kwargs)
        returned = (returned or ()) if self.returns_many else (returned,)
        return [tensor for value, tensor in zip(self.outputs, returned, strict=True) if value is not None]

    def evaluate(self, known: MutableMapping[Value, Tensor]) -> None:
        known.update(zip(self.results, self.call(known[value] for value in self.inputs), strict=True))


@dataclass(frozen=True, eq=False)
class FlatGraph:
    """A whole captured module or a segment of one. `constants` are its weights and all that follows from them alone."""

    inputs: tuple[Value, ...]
    nodes: tuple[FlatNode, ...]
    outputs: tuple[Value, ...]
    constants: Mapping[Value, Tensor] = field(repr=False)

    @cached_property
    def last_use(self) -> dict[Value, int]:
        """The index of the last node to read each value. Outputs are read after every node."""
        uses = {value: index for index, node in enumerate(self.nodes) for value in node.inputs}
        return uses | dict.fromkeys(self.outputs, len(self.nodes))

    def segment(self, start: int, stop: int) -> "FlatGraph":
        nodes = self.nodes[start:stop]
        made = dict.fromkeys(value for node in nodes for value in node.results)
        read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
        return FlatGraph(
            inputs=tuple(value for value in read if value not in self.constants),
            nodes=nodes,
            outputs=tuple(value for value in made if self.last_use.get(value, -1) >= stop),
            constants={value: self.constants[value] for value in read if value in self.constants},
        )

    @cached_property
    def fingerprint(self) -> str:
        """Covers operators, wiring and shapes, but neither layer names nor the values of weights."""
        numbers: dict[Value, int] = {}

        def number(values: Iterable[Value]) -> list[int]:
            return [numbers.setdefault(value, len(numbers)) for value in values]

        lines: list[object] = [self.inputs, number(self.inputs)]
        lines += [(node.signature, number(node.inputs), number(node.results)) for node in self.nodes]
        return hashlib.sha256(repr([lines, number(self.outputs)]).encode()).hexdigest()

    def to_fx(self) -> fx.GraphModule:
        """A module that takes `inputs`, holds `constants` as buffers, and returns `outputs` as a tuple."""
        graph, root = fx.Graph(), torch.nn.Module()
        made = {value: graph.placeholder(f"input_{index}") for index, value in enumerate(self.inputs)}
        for index, (value, tensor) in enumerate(self.constants.items()):
            root.register_buffer(f"constant_{index}", tensor)
            made[value] = graph.get_attr(f"constant_{index}")
        for node in self.nodes:
            args, kwargs = substitute([node.args, node.kwargs], made.__getitem__)
            call = graph.call_function(node.target, tuple(args), kwargs)
            for index, output in enumerate(node.outputs):
                if output is not None:
                    made[output] = graph.call_function(operator.getitem, (call, index)) if node.returns_many else call
        graph.output(tuple(made[value] for value in self.outputs))
        return fx.GraphModule(root, graph)
