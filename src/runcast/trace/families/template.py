"""A template: the document of a trace, with a formula in place of each number that depends on the size."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from runcast.trace.families.sizes import Formula, FormulaFinder, Size, value_at

Document = Mapping[str, Any]  # as `trace_document` gives it
Template = dict[str, Any]

_CALL_COLUMNS = ("call", "first_call")
_SIZED_PARTS = ("options", "notes", "calls", "argument_order", "segments", "probe")


class NoTemplate(Exception):
    """The traces differ in more than numbers that a formula gives."""


def have_same_structure(first: Document, second: Document) -> bool:
    """Whether they run as many ops, in the same modules, and pass memory between them in the same way."""
    return _structure(first) == _structure(second)


def _structure(document: Document) -> list[Any]:
    structure = [_without(document, _SIZED_PARTS), document["probe"] is None, len(document["segments"])]
    for segment in _all_segments(document):
        ops = segment["ops"]
        structure += [list(ops), _without(ops, _CALL_COLUMNS), _without(segment["storages"], ("size_bytes",))]
    return structure


def _without(parts: Document, names: Iterable[str]) -> dict[str, Any]:
    return {name: part for name, part in parts.items() if name not in names}


def _all_segments(document: Document) -> list[Any]:
    return [*document["segments"], *(document["probe"] or ())]


def template_of(documents: Sequence[Document], sizes: Sequence[Size]) -> Template:
    """It gives each of the documents at its size. Raises NoTemplate if none does."""
    first = documents[0]
    if not all(have_same_structure(first, other) for other in documents[1:]):
        raise NoTemplate("their ops differ")
    # Two calls that are equal at one size may differ at another, so a call of the template is one of each document.
    calls: dict[tuple[int, ...], int] = {}
    storage_sizes: dict[tuple[int, ...], int] = {}
    merger = _Merger(FormulaFinder(sizes, _window_lengths(first)))

    def merged_segment(*segments: Any) -> dict[str, Any]:
        ops = dict(segments[0]["ops"])
        for name in ops.keys() & _CALL_COLUMNS:
            ops[name] = _numbered([each["ops"][name] for each in segments], calls)
        size_bytes = _numbered([each["storages"]["size_bytes"] for each in segments], storage_sizes)
        steps = merger.merged([each["steps"] for each in segments])
        return {
            **segments[0],
            "steps": steps,
            "ops": ops,
            "storages": segments[0]["storages"] | {"size_bytes": size_bytes},
        }

    def merged_table(name: str) -> list[Any]:
        return [merger.merged([each[name][at] for each, at in zip(documents, call, strict=True)]) for call in calls]

    template = dict(first)
    for name in ("segments", "probe"):
        template[name] = first[name] and list(map(merged_segment, *(each[name] for each in documents)))
    for name in ("options", "notes"):
        template[name] = merger.merged([each[name] for each in documents])
    template["calls"], template["argument_order"] = merged_table("calls"), merged_table("argument_order")
    template["storage_sizes"] = [merger.merged(values) for values in storage_sizes]
    template["formulas"] = list(merger.formulas)
    return template


def _window_lengths(document: Document) -> list[int]:
    """The keys that each kind of attention layer reads, or chooses."""
    windows = document["windows"].values()
    chosen = {each["sparsity"]["selected"] for each in windows if "sparsity" in each}
    return sorted({each["tokens"] for each in windows} | chosen)


def _numbered(columns: Sequence[Sequence[Any]], table: dict[tuple[int, ...], int]) -> list[int | None]:
    """The place in the table of each row of the columns. New rows are added to it."""
    numbers: list[int | None] = []
    for row in zip(*columns, strict=True):
        if None not in row:
            numbers.append(table.setdefault(row, len(table)))
        elif all(each is None for each in row):
            numbers.append(None)
        else:
            raise NoTemplate("an op grows from step to step at only some sizes")
    return numbers


class _Merger:
    """Makes one value of those at each size. Where they differ, it holds a dict whose one key starts with "="."""

    def __init__(self, finder: FormulaFinder) -> None:
        self._finder = finder
        self.formulas: dict[Formula, int] = {}

    def merged(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if any(type(each) is not type(first) for each in values):
            raise NoTemplate(f"{values} are of different kinds")
        if all(each == first for each in values):
            return first
        if isinstance(first, dict) and all(each.keys() == first.keys() for each in values):
            return {name: self.merged([each[name] for each in values]) for name in first}
        if isinstance(first, list | tuple) and all(len(each) == len(first) for each in values):
            return [self.merged(column) for column in zip(*values, strict=True)]
        if type(first) is int and (formula := self._finder.through(values)):
            return {"=": self.formulas.setdefault(formula, len(self.formulas))}
        if type(first) is float and all(each.is_integer() for each in values):
            return {"=float": self.merged([int(each) for each in values])}
        if type(first) is str and len({re.sub(r"\d+", "0", each) for each in values}) == 1:
            return {"=text": self.merged([_words_and_numbers(each) for each in values])}
        raise NoTemplate(f"no formula gives {values}")


def _words_and_numbers(text: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([1-9]\d*)", text))]


def document_at(template: Template, size: Size) -> dict[str, Any]:
    numbers = [value_at(formula, size) for formula in template["formulas"]]

    def filled(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [filled(each) for each in value]
        if not isinstance(value, dict):
            return value
        if "=" in value:
            return numbers[value["="]]
        if "=float" in value:
            return float(filled(value["=float"]))
        if "=text" in value:
            return "".join(map(str, filled(value["=text"])))
        return {name: filled(each) for name, each in value.items()}

    storage_sizes = filled(template["storage_sizes"])

    def filled_segment(segment: Any) -> dict[str, Any]:
        size_bytes = [storage_sizes[at] for at in segment["storages"]["size_bytes"]]
        return {
            **segment,
            "steps": filled(segment["steps"]),
            "storages": segment["storages"] | {"size_bytes": size_bytes},
        }

    document = _without(template, ("formulas", "storage_sizes"))
    for name in ("options", "notes", "calls"):
        document[name] = filled(template[name])
    for name in ("segments", "probe"):
        document[name] = template[name] and [filled_segment(each) for each in template[name]]
    return document
