"""From an operator in a profiler trace to the `Call` that the tracer would have recorded for it."""

from collections.abc import Sequence
from typing import Any

from runcast.sources.profiler.priced.results import result_of
from runcast.sources.profiler.priced.schemas import ARGUMENT_NAMES
from runcast.sources.profiler.recorded import ProfiledInput
from runcast.trace.counting import work_of
from runcast.trace.formulas.registry import FORMULAS
from runcast.trace.strides import broadcast_axes_of, layout_of
from runcast.trace.trace import Call, Tensor, tensors_in

# Operators that torch tags as pointwise, and that therefore have no formula of their own.
_POINTWISE = frozenset(
    """clamp_min clamp_max addcmul addcdiv lerp maximum minimum square sign floor ceil round log1p expm1 log2 exp2
    isnan isinf isneginf nan_to_num logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or""".split()  # noqa: SIM905
)
_PLAIN_EXPONENTS = (2, 3, -1, -2, 0.5, -0.5)  # torch has a kernel for each that calls no power function
_NEEDS_NAMES = ("matmul", "convolution", "attention", "softmax", "layer_norm", "batch_norm", "pool", "index", "reduce")
_UNFIT_ARGUMENTS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


def call_of(operator_name: str, inputs: Sequence[ProfiledInput] | None, list_dtype: str = "") -> Call | None:
    """None if runcast has no formula for it, or if the trace does not record all that the formula needs.

    No trace has the type of the tensors in a list. `list_dtype` is that.
    """
    if not inputs or not operator_name.startswith("aten::"):
        return None
    spelled = operator_name.removeprefix("aten::")
    in_place = spelled.endswith("_") and not spelled.endswith("__")
    name = spelled[:-1] if in_place else spelled
    try:
        call = _call(name, [_argument(each, list_dtype) for each in inputs], in_place)
        work_of(call)
    except _UNFIT_ARGUMENTS:  # an older schema, another overload, or scalars that were not recorded
        return None
    return call


def _call(name: str, values: list[Any], in_place: bool) -> Call:
    if name == "pow" and len(values) == 2 and values[1] in _PLAIN_EXPONENTS:
        name = "square"
    is_foreach = name.startswith("_foreach_")
    family = "elementwise" if name in _POINTWISE or is_foreach else FORMULAS[name][0]
    names = ARGUMENT_NAMES[name] if family in _NEEDS_NAMES else ARGUMENT_NAMES.get(name)
    args = dict(zip(names or ("self", "other", *(f"other{at}" for at in range(len(values)))), values, strict=False))
    if any(not each.dtype or min(each.shape, default=0) < 0 for each in tensors_in(tuple(args.values()))):
        raise ValueError("a tensor's type or shape is not known")
    if family == "attention":
        args = _attention_arguments(name, args)
    if is_foreach:
        outputs = tuple(args["self"])
        if not outputs:
            raise ValueError("a long list is not recorded")
    else:
        outputs = (args["self"] if in_place else result_of(name, family, args),)
    if family == "convolution" and "backward" in name and len(args["output_mask"]) != 3:
        raise ValueError("which gradients it takes is not recorded")
    return Call(name, args, outputs, ("self",) if in_place else (), tag="" if name in FORMULAS else "pointwise")


def _attention_arguments(name: str, args: dict[str, Any]) -> dict[str, Any]:
    """With the names that the logical operator gives to what changes the kernel."""
    if len(args["query"].shape) == 3 or args.get("cu_seqlens_q"):
        raise ValueError("the lengths of packed sequences are not recorded")
    mask = args.get("bias") or args.get("attn_bias") or args.get("attn_mask")
    return {
        **{each: args[each] for each in ("query", "key", "value", "grad_out") if each in args},
        "mask": mask if mask and mask.elements else None,
        "causal": bool(args.get("is_causal") or args.get("custom_mask_type")),
        "kernel": "cudnn" if "cudnn" in name else "flash2" if name.startswith("_flash") else "",
    }


def _argument(given: ProfiledInput, list_dtype: str) -> Any:
    if given.tensors:
        return tuple(tensor_of(each, list_dtype) for each in given.tensors)
    return tensor_of(given, given.dtype) if given.dtype or given.shape else given.value


def tensor_of(given: ProfiledInput, dtype: str) -> Tensor:
    shape, strides = given.shape, given.strides
    if strides is None or len(strides) != len(shape):
        return Tensor(shape, dtype)
    return Tensor(shape, dtype, layout_of(shape, strides), broadcast_axes_of(shape, strides))
