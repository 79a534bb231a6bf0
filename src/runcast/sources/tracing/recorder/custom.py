"""Formulas that users register for their own operators."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from runcast.base.errors import RuncastError, describe
from runcast.sources.tracing.recorder.schemas import operator_name

Counter = Callable[..., int]

REGISTERED: dict[str, tuple[Counter | None, Counter | None]] = {}


def register(operator: object, macs: Counter | None, flops: Counter | None) -> None:
    names = (getattr(operator, attribute, None) for attribute in ("_qualname", "_qualified_op_name", "_name"))
    name = operator if isinstance(operator, str) else next((name for name in names if isinstance(name, str)), "")
    if "::" not in name:
        raise RuncastError(f'{operator!r} names no operator. Give a torch.ops entry, or a name like "library::name".')
    if not (macs or flops) or not all(formula is None or callable(formula) for formula in (macs, flops)):
        raise RuncastError(f"the formula of {name} needs macs= or flops=, each a function of the operator's arguments.")
    REGISTERED[operator_name(name.partition(".")[0])] = (macs, flops)


def declared(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int] | None:
    """MACs and all FLOPs, if the operator has a user's formula."""
    if name not in REGISTERED:
        return None
    try:
        macs, flops = (formula(*args, **kwargs) if formula else 0 for formula in REGISTERED[name])
    except Exception as error:
        raise RuncastError(f"the formula registered for {name} failed: {describe(error)}") from error
    if not all(isinstance(count, Integral) and count >= 0 for count in (macs, flops)):
        raise RuncastError(f"the formula registered for {name} must return a whole number, not {macs or flops!r}.")
    return int(macs), int(2 * macs + flops)
