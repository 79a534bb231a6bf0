"""A template's indices as differences, which repeat from layer to layer and so compress to almost nothing."""

from collections.abc import Callable, Iterable, Sequence
from operator import add, sub
from typing import Any

from runcast.trace.families.template import Template

_Coder = Callable[[Iterable[Sequence[int]], Sequence[int]], list[Any]]


def packed(template: Template) -> Template:
    return _recoded(template, _differences)


def unpacked(template: Template) -> Template:
    return _recoded(template, _sums)


def _recoded(template: Template, coder: _Coder) -> Template:
    def single(values: Sequence[int], kinds: Sequence[int]) -> list[int]:
        return [value for (value,) in coder(zip(values), kinds)]

    def recoded(segment: Any) -> dict[str, Any]:
        ops, storages = dict(segment["ops"]), dict(segment["storages"])
        ops["module"] = single(ops["module"], ops["call"])
        for name in ("reads", "writes"):
            ops[name] = coder(ops[name], ops["call"])
        for name in ("born", "freed"):
            storages[name] = single(storages[name], storages["size_bytes"])
        return {**segment, "ops": ops, "storages": storages}

    return template | {name: template[name] and list(map(recoded, template[name])) for name in ("segments", "probe")}


def _differences(rows: Iterable[Sequence[int]], kinds: Sequence[int]) -> list[Any]:
    """Each row less the last one of its kind."""
    last: dict[int, Sequence[int]] = {}
    differences = []
    for row, kind in zip(rows, kinds, strict=True):
        differences.append(tuple(map(sub, row, last[kind])) if kind in last else row)
        last[kind] = row
    return differences


def _sums(differences: Iterable[Sequence[int]], kinds: Sequence[int]) -> list[Any]:
    last: dict[int, Sequence[int]] = {}
    rows = []
    for difference, kind in zip(differences, kinds, strict=True):
        last[kind] = row = tuple(map(add, difference, last[kind]) if kind in last else difference)
        rows.append(row)
    return rows
