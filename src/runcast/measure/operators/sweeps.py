"""Sweeps: an operator and the values of its parameters, as a grid or a seeded random sample."""

import inspect
import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runcast.base.errors import RuncastError, did_you_mean
from runcast.base.files.documents import read_toml
from runcast.base.files.tables import column_name
from runcast.base.files.writing import StrPath
from runcast.base.options import choose, positive
from runcast.measure.operators.builders import CHOICES, OPERATORS
from runcast.measure.operators.configurations import find_builder, operator_name
from runcast.measure.operators.values import MAX_SIZE, ValueRange, parse_values
from runcast.measure.recordings import COLUMNS
from runcast.sources.workloads.naming import is_factory
from runcast.sources.workloads.tensors import DTYPES

MAX_CONFIGURATIONS = 1_000_000
PASSES = ("forward", "backward")

_SETTINGS = ("dtype", "pass", "samples", "seed")
_DRAWS_PER_SAMPLE = 20  # before a sample gives up looking for configurations that it has not had


@dataclass(frozen=True, slots=True)
class Sweep:
    operator: str
    parameters: Mapping[str, list[Any]]
    dtypes: tuple[str, ...]
    passes: tuple[str, ...]
    samples: int | None
    seed: int

    def configurations(self) -> Iterator[dict[str, Any]]:
        for dtype, *values in self._grid() if self.samples is None else self._sample(self.samples):
            parameters = dict(zip(self.parameters, values, strict=True))
            for which in self.passes:
                yield {"operator": self.operator, "pass": which, "dtype": dtype, "parameters": parameters}

    def size(self) -> int:
        """Counts the configurations. It is an upper bound, since repeated values count twice."""
        counts = (
            sum(len(each.grid()) if isinstance(each, ValueRange) else 1 for each in axis) for axis in self._axes()
        )
        return len(self.passes) * (self.samples or math.prod(counts))

    def _axes(self) -> list[list[Any]]:
        return [list(self.dtypes), *self.parameters.values()]

    def _grid(self) -> Iterator[tuple[Any, ...]]:
        spread = (
            (v for each in axis for v in (each.grid() if isinstance(each, ValueRange) else [each]))
            for axis in self._axes()
        )
        return itertools.product(*map(dict.fromkeys, spread))

    def _sample(self, count: int) -> Iterator[tuple[Any, ...]]:
        generator, seen = random.Random(self.seed), set[tuple[Any, ...]]()
        for _ in range(_DRAWS_PER_SAMPLE * count):
            picks = [generator.choice(axis) for axis in self._axes()]
            values = tuple(pick.draw(generator) if isinstance(pick, ValueRange) else pick for pick in picks)
            if values not in seen and len(seen) < count:
                seen.add(values)
                yield values


def make_sweep(operator: str, entries: Mapping[str, Any], folder: Path = Path()) -> Sweep:
    """Builds the sweep of an operator.

    `entries` holds parameters and settings as written. A user's file is looked for in `folder`.
    """
    operator = (
        str((folder / Path(operator).expanduser()).absolute()) if is_factory(operator) else operator_name(operator)
    )
    entries = _folded(entries)
    dtypes = [choose("dtype", text, tuple(DTYPES)) for text in parse_values("dtype", entries.get("dtype", "fp32"), "")]
    passes = [choose("pass", text, PASSES) for text in parse_values("pass", entries.get("pass", list(PASSES)), "")]
    samples = positive("samples", _unquoted(entries["samples"])) if "samples" in entries else None
    if type(seed := _unquoted(entries.get("seed", 0))) is not int:
        raise RuncastError(f"seed must be a whole number, not {seed!r}.")
    parameters = _parameters(operator, {name: value for name, value in entries.items() if name not in _SETTINGS})
    sweep = Sweep(operator, parameters, tuple(dict.fromkeys(dtypes)), tuple(dict.fromkeys(passes)), samples, seed)
    check_size(sweep.size())
    return sweep


def _unquoted(value: object) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def check_size(configurations: int) -> None:
    if configurations > MAX_CONFIGURATIONS:
        raise RuncastError(
            f"the sweep has {configurations:,} configurations, over the limit of {MAX_CONFIGURATIONS:,}. "
            "Take a random sample of them with --samples."
        )


def _folded(entries: Mapping[str, Any]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for written, value in entries.items():
        if (name := column_name(written)) in folded:
            raise RuncastError(f"{name} is given twice. Remove one.")
        folded[name] = value
    return folded


def _declared(operator: str) -> dict[str, inspect.Parameter]:
    declared = inspect.signature(find_builder(operator)).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {each.name.casefold(): each for each in declared if each.kind not in variadic and each.name != "dtype"}


def _parameters(operator: str, entries: Mapping[str, Any]) -> dict[str, list[Any]]:
    declared, title = _declared(operator), Path(operator).name
    for name in entries.keys() - declared.keys():
        raise RuncastError(
            f'{title} has no parameter "{name}".{did_you_mean(name, declared)} It has: {", ".join(declared) or "none"}.'
        )
    parameters = {}
    for name, parameter in declared.items():
        default = parameter.default
        if name in (*COLUMNS, *_SETTINGS):
            raise RuncastError(f'{title}: "{name}" is a name that recordings use themselves. Rename the parameter.')
        if name in entries:
            values = parameters[parameter.name] = parse_values(name, entries[name], default)
            if operator in OPERATORS:
                _check_built_in(operator, name, values, default)
        elif default is parameter.empty:
            raise RuncastError(f"{title} needs values for {name}, such as --{name.replace('_', '-')} 1,8,64.")
        elif isinstance(default, bool | int | float | str):
            parameters[parameter.name] = [default]
    return parameters


def _check_built_in(operator: str, name: str, values: list[Any], default: Any) -> None:
    for index, value in enumerate(values):
        if (operator, name) in CHOICES:
            choices = tuple(choice.replace("_", "-") for choice in CHOICES[operator, name])
            values[index] = choose(name, value, choices).replace("-", "_")
        elif type(default) is int and not min(default, 1) <= getattr(value, "low", value) <= MAX_SIZE:
            raise RuncastError(
                f"{name} must be from {min(default, 1)} to {MAX_SIZE:,}, not {getattr(value, 'low', value)}."
            )
        elif type(default) is float and (isinstance(value, ValueRange) or not 0 <= value < 1):
            raise RuncastError(f"{name} must be from 0 up to 1, not {value}.")


def read_sweeps(path: StrPath, overrides: Mapping[str, Any]) -> list[Sweep]:
    """One sweep, or several under [[sweep]] or their operators' names. Keys above them apply to each that has them."""
    document = read_toml(path)
    try:
        shared, tables = _tables(_folded(document))
        sweeps, unused = [], set(shared := shared | (overrides := _folded(overrides)))
        for number, table in enumerate(tables, 1):
            if not isinstance(operator := (table := _folded(table)).pop("operator", shared.get("operator")), str):
                raise RuncastError(f'sweep {number} names no operator. Add a line such as operator = "linear".')
            found = str(Path(path).parent / Path(operator).expanduser()) if is_factory(operator) else operator
            taken = {name: value for name, value in shared.items() if name in (*_SETTINGS, *_declared(found))}
            unused -= {"operator", *taken}
            forced = {name: value for name, value in overrides.items() if name in taken}
            sweeps.append(make_sweep(operator, taken | table | forced, Path(path).parent))
        for name in sorted(unused):
            known = [*_SETTINGS, *(parameter for sweep in sweeps for parameter in sweep.parameters)]
            raise RuncastError(f'no sweep has a parameter "{name}".{did_you_mean(name, known)}')
        check_size(sum(sweep.size() for sweep in sweeps))
    except RuncastError as error:
        raise RuncastError(f"{path}: {error}") from None
    return sweeps


def _tables(document: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    shared, tables = {}, []
    for name, value in document.items():
        listed = value if isinstance(value, list) and value else [value]
        if all(isinstance(each, dict) and not {"min", "max"} & _folded(each).keys() for each in listed):
            tables += [each if name in ("sweep", "sweeps") else {"operator": name, **each} for each in listed]
        else:
            shared[name] = value
    return shared, tables or [{}]
