"""An operator's inputs and a collective's sizes, from the way in which Kineto spells them."""

import re
from itertools import zip_longest
from math import prod
from typing import Any

import msgspec

from runcast.sources.profiler.kineto_file import EventArgs
from runcast.sources.profiler.recorded import ProfiledCollective, ProfiledInput

# Runcast's name, the bytes of an element, and then its names in C++ on each platform and as a ScalarType.
_DTYPES = (
    ("fp64", 8, "double"),
    ("fp32", 4, "float"),
    ("fp16", 2, "half"),
    ("bf16", 2, "bfloat16"),
    ("fp8", 1, "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    ("int64", 8, "long int", "long", "long long", "__int64", "long unsigned int", "unsigned long", "uint64"),
    ("int32", 4, "int", "unsigned int", "uint32", "qint32"),
    ("int16", 2, "short int", "short", "short unsigned int", "unsigned short", "uint16"),
    ("int8", 1, "signed char", "char", "qint8"),
    ("uint8", 1, "unsigned char", "byte", "quint8", "float4_e2m1fn_x2"),
    ("bool", 1, "bool"),
    ("complex64", 8, "complex<float>", "complexfloat"),
    ("complex128", 16, "complex<double>", "complexdouble"),
)
_DTYPE_BY_SPELLING = {spelling: row[0] for row in _DTYPES for spelling in row[2:]}
ELEMENT_BYTES = {row[0]: row[1] for row in _DTYPES}
# Traces of 2021 give scalars these types, where a tensor's type is in lower case.
_OLD_SCALARS = ("Int", "Double", "Bool")

# Longer names first, as "reduce" is a part of others.
_COLLECTIVES = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "crossdevicereduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "send": "send_recv",
    "recv": "send_recv",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}


def dtype_name(spelling: object) -> str:
    return _DTYPE_BY_SPELLING.get(str(spelling).lower().removeprefix("struct ").removeprefix("c10::"), "")


def parse_inputs(dims: bytes, types: bytes, strides: bytes, values: bytes) -> tuple[ProfiledInput, ...]:
    """Each argument is the JSON of a list with an entry for each input, or empty."""
    columns = (_list(dims), _list(types), _list(strides), _list(values))
    return tuple(_input(*entries) for entries in zip_longest(*columns))


def _list(text: bytes | str) -> list[Any]:
    try:
        value = msgspec.json.decode(text) if text else None
    except (msgspec.DecodeError, RecursionError):
        return []
    return value if isinstance(value, list) else []


def integers(value: Any) -> tuple[int, ...] | None:
    """None if it is no list of whole numbers. A tool that rewrote the file may have spelled one as 5.0 or "5"."""
    if value is None:
        return None
    try:
        numbers = msgspec.convert(value, tuple[int, ...], strict=False)
    except msgspec.ValidationError:
        return None
    return numbers if max(map(abs, numbers), default=0) < 2**63 else None


def integer(value: Any) -> int | None:
    if value is None or type(value) is int:
        return value
    found = integers([value])
    return found[0] if found else None


def _input(dims: Any, type_name: Any, strides: Any, value: Any) -> ProfiledInput:
    shape = integers(dims)
    if shape is None and isinstance(dims, list):
        pairs = zip_longest(dims, strides if isinstance(strides, list) else [])
        return ProfiledInput(tensors=tuple(ProfiledInput("", integers(d) or (), integers(s)) for d, s in pairs))
    dtype = "" if type_name in _OLD_SCALARS else dtype_name(type_name)
    if dtype or shape:
        return ProfiledInput(dtype, shape or (), integers(strides))
    return ProfiledInput(value=_value(value))


def _value(text: Any) -> Any:
    if not isinstance(text, str) or not text:
        return None
    if text.startswith("[") and text.endswith("]"):
        return tuple(_scalar(each.strip()) for each in text[1:-1].split(",") if each.strip())
    return _scalar(text)


def _scalar(text: str) -> bool | int | float | str:
    if text in ("True", "False"):
        return text == "True"
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        return text


def collective_name(text: str) -> str:
    """Finds the kind of collective in the name of a kernel or an operator."""
    letters = re.sub(r"[^a-z]", "", text.lower())
    return next((name for spelling, name in _COLLECTIVES.items() if spelling in letters), "")


def parse_collective(args: EventArgs) -> ProfiledCollective:
    dtype = dtype_name(args.dtype)

    def size(elements: Any) -> int | None:
        count = integer(elements)
        return count * ELEMENT_BYTES[dtype] if dtype and count is not None else None

    ranks = _list(args.group_ranks) if isinstance(args.group_ranks, str) else args.group_ranks
    return ProfiledCollective(
        name=collective_name(str(args.collective)),
        dtype=dtype,
        input_bytes=size(args.input_elements),
        output_bytes=size(args.output_elements),
        group_size=integer(args.group_size),
        group=str(args.group or ""),
        ranks=integers(ranks) or (),
    )


def collective_of_range(name: str, inputs: tuple[ProfiledInput, ...] | None) -> ProfiledCollective:
    """What a range such as "nccl:all_reduce" says, in a trace that records no more."""
    tensors = [each for each in inputs or () if each.dtype]
    if not tensors:
        return ProfiledCollective(collective_name(name))
    size = sum(prod(each.shape) * ELEMENT_BYTES[each.dtype] for each in tensors)
    return ProfiledCollective(collective_name(name), tensors[0].dtype, input_bytes=size)
