"""Options, declared once. Python keywords, flags and their help all come from the fields of a `@declared` class."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial, wraps
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

from typing_extensions import dataclass_transform

from runcast.base.errors import RuncastError, did_you_mean
from runcast.base.units import parse_bytes, parse_count, parse_money, parse_rate, parse_seconds

T = TypeVar("T")

_SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_MOST_DIGITS = 100


def choose(name: str, value: object, choices: tuple[str, ...]) -> str:
    """The choice that `value` spells, whatever its case."""
    text = str(value).strip().lower().removeprefix("torch.").replace("_", "-")
    text = _SPELLINGS.get(text, text)
    if text not in choices:
        raise RuncastError(f'unknown {name} "{value}". Choose from {", ".join(choices)}.')
    return text


def positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise RuncastError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def amount(name: str, value: Any) -> float:
    """Its products with other amounts stay finite."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:  # type: ignore[operator]
        raise RuncastError(f"{name} must be a number above zero, not {value!r}.")
    if not 1e-30 <= value <= 1e30:  # type: ignore[operator]
        raise RuncastError(f"{name} is out of range: it must lie between 1e-30 and 1e30.")
    return value  # type: ignore[return-value]


def _amount_with_unit(parse: Callable[[str], float], name: str, value: Any) -> float:
    """A keyword also takes the text that its flag would."""
    return amount(name, parse(value) if isinstance(value, str) else value)


def share(name: str, value: Any) -> float:
    if isinstance(value, bool) or (value != 0 and amount(name, value) > 1):
        raise RuncastError(f"{name} must lie between 0 and 1, not {value!r}.")
    return float(value)


def parse_whole(text: str) -> int:
    """Also 4k or 1M, which are 4,000 and 1,000,000. A number below zero is left for the option's check."""
    digits = text.strip().removeprefix("-").removeprefix("+")
    return int(text) if digits.isdecimal() and len(digits) < _MOST_DIGITS else parse_count(text)


class Typed(NamedTuple):
    """How a value is typed in a flag or a form."""

    metavar: str
    parse: Callable[[str], Any] = str
    choices: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class _Check:
    check: Callable[[str, Any], Any]


def checked(check: Callable[[str, Any], Any]) -> _Check:
    """`check` gets the option's name and its value, and returns the value to keep."""
    return _Check(check)


def one_of(*choices: str) -> tuple[object, ...]:
    """For `Annotated[str, *one_of("a", "b")]`."""
    return checked(partial(choose, choices=choices)), Typed("NAME", str, choices)


Whole = Annotated[int, checked(positive), Typed("N", parse_whole)]
Amount = Annotated[float, checked(amount), Typed("X", float)]
Share = Annotated[float, checked(share), Typed("SHARE", float)]
Size = Annotated[float, checked(amount), Typed("N", parse_count)]
Money = Annotated[float, checked(amount), Typed("X", parse_money)]
Rate = Annotated[float, checked(amount), Typed("N", parse_rate)]
Duration = Annotated[float, checked(partial(_amount_with_unit, parse_seconds)), Typed("TIME", parse_seconds)]
Bytes = Annotated[float, checked(partial(_amount_with_unit, parse_bytes)), Typed("SIZE", parse_bytes)]


def option(default: Any, about: str, *, flag: str | None = None) -> Any:
    """A field that users set. Its flag is its name with hyphens, unless `flag` gives another."""
    return dataclasses.field(default=default, metadata={"about": about, "flag": flag})


@dataclass_transform(kw_only_default=True, frozen_default=True)
def declared(cls: type[T]) -> type[T]:
    """A frozen dataclass that checks its values, and raises RuncastError for the first bad one."""
    result: Any = dataclasses.dataclass(cls, frozen=True, kw_only=True)
    store, fields = result.__init__, dataclasses.fields(result)
    checks = {each.name: _annotation(each, _Check) or _Check(partial(_of_type, each.type)) for each in fields}
    optional = {each.name for each in fields if each.default is None}

    @wraps(store)
    def __init__(self: T, **values: Any) -> None:
        for name, value in values.items():
            if name not in checks:
                raise RuncastError(f'unknown option "{name}".{did_you_mean(name, checks)}')
            if value is not None or name not in optional:
                values[name] = checks[name].check(name, value)
        store(self, **values)

    result.__init__ = __init__
    return result


def _of_type(kind: Any, name: str, value: Any) -> Any:
    """For a switch or plain text. pydantic is slow to import, so it sees only a value that is not of that type yet."""
    wanted = _plain_type(kind)
    if wanted is Any or isinstance(value, wanted):
        return value
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(wanted).validate_python(value)
    except ValidationError:
        raise RuncastError(f"{name} must be {'True or False' if wanted is bool else 'text'}, not {value!r}.") from None


def _plain_type(kind: Any) -> Any:
    """Without None and without annotations."""
    while arguments := get_args(kind):
        kind = arguments[0]
    return kind


def options_of(*classes: Any) -> dict[str, dataclasses.Field[Any]]:
    """By name."""
    return {each.name: each for cls in classes for each in dataclasses.fields(cls) if each.metadata}


def typed(field: dataclasses.Field[Any]) -> Typed | None:
    """None for a switch."""
    return _annotation(field, Typed)


def _annotation(field: dataclasses.Field[Any], wanted: type[T]) -> T | None:
    kinds = (field.type, *getattr(field.type, "__args__", ()))
    return next(
        (each for kind in kinds for each in getattr(kind, "__metadata__", ()) if isinstance(each, wanted)), None
    )


def take(cls: type[T], values: dict[str, Any]) -> T:
    """Build it from its own keywords, which are removed from `values`. None stands for an option's default."""
    own = {name: values.pop(name, None) for name in options_of(cls)}
    return cls(**{name: value for name, value in own.items() if value is not None})


def refuse_unknown(values: Mapping[str, Any], *classes: Any, also: tuple[str, ...] = ()) -> None:
    known = [*options_of(*classes), *also]
    for name in values:
        if name not in known:
            raise RuncastError(f'unknown workload option "{name}".{did_you_mean(name, known)}')


def with_keywords(*classes: Any, without: tuple[str, ...] = ()) -> Callable[[T], T]:
    """List the classes' options in the signature of a function that takes them as `**options`, for help()."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *own, rest = signature.parameters.values()
        listed = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for name, field in options_of(*classes).items()
            if name not in (*without, *signature.parameters)
        ]
        function.__signature__ = signature.replace(parameters=[*own, *listed, rest])
        return function

    return decorate
