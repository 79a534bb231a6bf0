"""What the tracer needs to know about each torch operator, read once from its schema."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from runcast.trace.formulas.registry import FORMULAS

# They alias their input although their schemas do not say so.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift"}
# Where a tensor is put says nothing about the work, and differs between tracing machines.
_PLACEMENT = {"device", "layout", "pin_memory", "non_blocking", "generator"}
_READS_VALUES = {"_local_scalar_dense", "equal", "allclose", "_pack_padded_sequence", "_ctc_loss"}


@dataclass(frozen=True, slots=True, eq=False)
class Schema:
    name: str
    overload: str
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    kept: tuple[str, ...]  # the arguments that a trace records
    mutated: tuple[str, ...]
    tag: str
    is_view: bool  # launches nothing
    is_composite: bool  # torch runs it as other operators
    reads_values: bool  # its result's shape, or the result itself if that is no tensor, depends on its inputs' values

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = dict(zip(self.arguments, args, strict=False)) | kwargs
        return {name: given.get(name, self.defaults.get(name)) for name in self.arguments}


def operator_name(qualified: str) -> str:
    """An operator's name without aten's prefix, and without the underscore of an in-place variant."""
    name = qualified.removeprefix("aten::")
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def schema_of(operator: OpOverload) -> Schema:
    schema, tags = operator._schema, {tag.name for tag in operator.tags}
    name = operator_name(schema.name)
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    tag = next((tag for tag in ("pointwise", "reduction") if tag in tags | _functional_tags(operator, name)), "")
    is_counted = bool(tag) or name in FORMULAS

    def has_kernel(key: str) -> bool:
        known = torch._C._dispatch_has_kernel(operator.name())
        return known and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)

    returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    reads_values = name in _READS_VALUES or bool(tags & {"dynamic_output_shape", "data_dependent_output"})
    is_query = not (returns_tensors or written or reads_values) and operator.namespace == "aten"
    return Schema(
        name=name,
        overload=schema.overload_name,
        arguments=tuple(each.name for each in schema.arguments),
        defaults={each.name: each.default_value for each in schema.arguments if each.has_default_value()},
        kept=tuple(each.name for each in schema.arguments if each.name not in _PLACEMENT and not each.is_out),
        mutated=tuple(each.name for each in written),
        tag=tag,
        is_view=operator.is_view
        or "inplace_view" in tags
        or name in _UNDECLARED_VIEWS
        or is_query
        or operator.namespace in ("prim", "profiler"),
        is_composite=has_kernel("CompositeImplicitAutograd") and not (is_counted and has_kernel("CUDA")),
        reads_values=reads_values,
    )


def _functional_tags(operator: OpOverload, name: str) -> set[str]:
    """An in-place variant often lacks the tag that its functional variant has."""
    if operator.namespace != "aten" or operator._opname == name:
        return set()
    functional = getattr(getattr(torch.ops.aten, name, None), operator._overloadname, None)
    return {tag.name for tag in functional.tags} if functional else set()
