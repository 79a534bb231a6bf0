"""The results of operators. A trace records only their arguments."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from runcast.trace.trace import ITEM_BYTES, Tensor, tensors_in

Arguments: TypeAlias = Mapping[str, Any]

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isneginf", "logical_not", "logical_and")


def result_of(name: str, family: str, args: Arguments) -> Tensor:
    """The largest result. Raises LookupError, TypeError or ValueError if the arguments do not tell it."""
    if name in _BY_NAME:
        return _BY_NAME[name](args)
    return _BY_FAMILY[family](name, args)


def _first(args: Arguments) -> Tensor:
    first, *_ = tensors_in(tuple(args.values()))
    return first


def _like(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """A new tensor keeps the order of its operand's axes, but none of its gaps."""
    shape = tensor.shape if shape is None else tuple(shape)
    keeps_order = tensor.layout != "strided" and len(shape) == len(tensor.shape)
    return Tensor(shape, tensor.dtype, tensor.layout if keeps_order else "contiguous")


def _broadcast(name: str, args: Arguments) -> Tensor:
    tensors = list(tensors_in(tuple(args.values())))
    sizes = zip_longest(*(reversed(each.shape) for each in tensors), fillvalue=1)
    shape = tuple(reversed([max(each) for each in sizes]))
    # A number that is wrapped in a tensor has no say in the type.
    deciding = [each for each in tensors if each.shape] or tensors
    widest = max(deciding, key=lambda each: (each.dtype.startswith(("fp", "bf", "complex")), ITEM_BYTES[each.dtype]))
    result = _like(max(tensors, key=lambda each: each.elements), shape)
    return result._replace(dtype="bool" if name in _COMPARISONS else widest.dtype)


def _product(name: str, args: Arguments) -> Tensor:
    left = args.get("mat1") or args.get("batch1") or args["self"]
    right = args.get("mat2") or args["batch2"]
    dtype = {"fp8": "bf16", "int8": "int32"}.get(left.dtype, left.dtype)
    groups = (args["offs"].elements,) if args.get("offs") and len(right.shape) == len(left.shape) == 2 else ()
    return Tensor((*groups, *left.shape[:-1], right.shape[-1]), dtype)


def _per_axis(value: Any, rank: int, default: int | None = None) -> tuple[int, ...]:
    if not value and default is not None:
        return (default,) * rank
    sizes = tuple(value)
    return sizes * rank if len(sizes) == 1 else sizes


def _convolved(name: str, args: Arguments) -> Tensor:
    if "backward" in name:
        return _like(args["input"])
    image, weight = _first(args), args["weight"]
    rank = len(image.shape) - 2
    stride, padding, dilation = (_per_axis(args[each], rank) for each in ("stride", "padding", "dilation"))
    spans = [step * (window - 1) + 1 for step, window in zip(dilation, weight.shape[2:], strict=True)]
    axes = list(zip(image.shape[2:], stride, padding, spans, strict=True))
    if args.get("transposed") or "transpose" in name:
        extra = _per_axis(args["output_padding"], rank, 0)
        sizes = [(size - 1) * step - 2 * pad + span + extra[at] for at, (size, step, pad, span) in enumerate(axes)]
        return _like(image, (image.shape[0], weight.shape[1] * args["groups"], *sizes))
    sizes = [(size + 2 * pad - span) // step + 1 for size, step, pad, span in axes]
    return _like(image, (image.shape[0], weight.shape[0], *sizes))


def _pooled(name: str, args: Arguments) -> Tensor:
    image = args["self"]
    if "backward" in name:
        return _like(image)
    if "output_size" in args:
        sizes = tuple(args["output_size"])
        return _like(image, (*image.shape[: -len(sizes)], *sizes))
    rank = 3 if "3d" in name else 2
    window = _per_axis(args["kernel_size"], rank)
    stride, padding = _per_axis(args["stride"] or window, rank), _per_axis(args["padding"], rank, 0)
    axes = zip(image.shape[-rank:], window, stride, padding, strict=True)
    return _like(
        image, (*image.shape[:-rank], *((size + 2 * pad - span) // step + 1 for size, span, step, pad in axes))
    )


def _reduced(name: str, args: Arguments) -> Tensor:
    tensor, axes = _first(args), args.get("dim")
    if isinstance(axes, Tensor):  # max and min of two tensors
        raise TypeError("not a reduction")
    if isinstance(axes, bool) or axes is None or axes == ():
        return Tensor((), tensor.dtype)
    gone = {axis % len(tensor.shape) for axis in (axes if isinstance(axes, tuple) else (axes,))}
    return Tensor(tuple(size for axis, size in enumerate(tensor.shape) if axis not in gone), tensor.dtype)


def _joined(args: Arguments) -> Tensor:
    tensors = [each for each in args["tensors"] if each.elements]
    shape = list(tensors[0].shape)
    shape[args["dim"]] = sum(each.shape[args["dim"]] for each in tensors)
    return Tensor(tuple(shape), tensors[0].dtype)


def _selected(args: Arguments) -> Tensor:
    shape = list(args["self"].shape)
    shape[args["dim"]] = args["index"].elements
    return Tensor(tuple(shape), args["self"].dtype)


def _same(name: str, args: Arguments) -> Tensor:
    return _like(_first(args))


_BY_NAME: dict[str, Callable[[Arguments], Tensor]] = {
    "mv": lambda args: Tensor(args["self"].shape[:1], args["self"].dtype),
    "addmv": lambda args: Tensor(args["mat"].shape[:1], args["mat"].dtype),
    "dot": lambda args: Tensor((), args["self"].dtype),
    "cat": _joined,
    "clone": lambda args: _like(args["self"]),
    "index_select": _selected,
    "gather": lambda args: Tensor(args["index"].shape, args["self"].dtype),
    "embedding": lambda args: Tensor((*args["indices"].shape, args["weight"].shape[-1]), args["weight"].dtype),
    "embedding_dense_backward": lambda args: Tensor(
        (int(args["num_weights"]), args["grad_output"].shape[-1]), args["grad_output"].dtype
    ),
    "nll_loss_forward": lambda args: Tensor((), args["self"].dtype),
    "nll_loss_backward": lambda args: _like(args["self"]),
    "native_dropout": lambda args: _like(args["input"]),
    "cumsum": lambda args: _like(args["self"]),
}
_BY_FAMILY: dict[str, Callable[[str, Arguments], Tensor]] = {
    "elementwise": _broadcast,
    "matmul": _product,
    "convolution": _convolved,
    "pool": _pooled,
    "reduce": _reduced,
    **dict.fromkeys(("attention", "softmax", "layer_norm", "batch_norm"), _same),
}
