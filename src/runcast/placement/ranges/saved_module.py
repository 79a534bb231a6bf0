"""A placed module as a file, and the module that runs that file without the model's code.

The file is a zip archive of `module.json` and ONNX graphs.
"""

import inspect
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runcast.base import extras
from runcast.base.errors import RuncastError, describe
from runcast.base.files.documents import check_format, parse_json, validated
from runcast.base.files.writing import StrPath, atomic_path
from runcast.placement.capture.structure import unflatten
from runcast.placement.planning.decisions import PlacementReport
from runcast.placement.ranges.contenders import OPENVINO, ORT, Contender, Limits, UnfitInputError, on_runtime
from runcast.placement.ranges.plain_data import build, outline
from runcast.placement.ranges.region import OutputOrder, RangePlan
from runcast.placement.ranges.shape_range import ShapeRange, Sizes, nearest
from runcast.placement.runtime.regions import holds_nan

FORMAT, VERSION = "runcast-placed-module", 1
_DOCUMENT = "module.json"
_MAX_DOCUMENT_BYTES, _MAX_GRAPH_BYTES = 64 * 2**20, 2**31
_EXTRAS = {ORT: "onnx", OPENVINO: "openvino"}


@dataclass(frozen=True, slots=True, kw_only=True)
class _SavedContender:
    name: str
    backend: str
    precision: str | None
    graph: str
    limits: Limits
    probes: tuple[Sizes, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class _SavedRange:
    """A range of shapes, as a file holds it.

    `inputs` is the outline of a call by its arguments' names. The graphs take its tensors in `input_order`.
    """

    range: ShapeRange
    inputs: Any
    input_order: tuple[int, ...]
    outputs: Any
    order: OutputOrder
    contenders: tuple[_SavedContender, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class _SavedDocument:
    positional_names: tuple[str, ...]
    ranges: tuple[_SavedRange, ...]
    report: PlacementReport


def _by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = {names[index] if index < len(names) else f"#{index}": part for index, part in enumerate(args)}
    if twice := named.keys() & kwargs.keys():
        raise RuncastError(f"{min(twice)} is given both by position and by name.")
    return dict(sorted((named | kwargs).items()))


def save_module(
    path: StrPath, signature: inspect.Signature, plans: Sequence[RangePlan], report: PlacementReport
) -> None:
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = tuple(name for name, parameter in signature.parameters.items() if parameter.kind in positional)
    graphs: dict[int, tuple[str, Any]] = {}
    ranges = []
    for plan in plans:
        contenders = tuple(
            _SavedContender(
                name=each.name,
                backend=each.backend,
                precision=each.precision,
                graph=graphs.setdefault(id(each.onnx), (f"graph_{len(graphs)}.onnx", each.onnx))[0],
                limits=each.limits,
                probes=tuple(sizes for sizes, best in plan.savable.items() if best is each),
            )
            for each in dict.fromkeys(plan.savable.values())
        )
        given = list(_stand_ins(plan.input_layout))
        supply, found = iter(given), list[Tensor]()
        args, kwargs = (unflatten(part, supply) for part in plan.input_layout)
        inputs = outline(_by_name(names, args, kwargs), found)
        input_order = tuple(list(map(id, found)).index(id(tensor)) for tensor in given)
        outputs = _output_outline(plan)
        ranges.append(
            _SavedRange(
                range=plan.range,
                inputs=inputs,
                input_order=input_order,
                outputs=outputs,
                order=plan.order,
                contenders=contenders,
            )
        )
    document = asdict(_SavedDocument(positional_names=names, ranges=tuple(ranges), report=report))
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        archive.writestr(_DOCUMENT, json.dumps({"format": FORMAT, "version": VERSION, **document}, indent=1))
        for name, model in graphs.values():
            archive.writestr(name, model.SerializeToString())


def _stand_ins(layout: Any) -> Iterator[Tensor]:
    """A tensor without values for each one in a layout."""
    if len(layout) == 4 and layout[0] == "tensor" and isinstance(layout[1], torch.Size):
        yield torch.empty(layout[1], dtype=layout[2], device="meta")
    elif not (len(layout) == 3 and layout[0] == "constant"):
        for part in layout:
            yield from _stand_ins(part) if type(part) is tuple else ()


def _output_outline(plan: RangePlan) -> Any:
    given = list(_stand_ins(plan.output_layout))
    numbers = {id(tensor): number for number, tensor in enumerate(given)}
    return outline(unflatten(plan.output_layout, iter(given)), [], numbers)


class LoadedModule(nn.Module):
    """Runs a saved placed module. With no model to fall back on, a call that its graphs do not cover is an error."""

    def __init__(self, saved: _SavedDocument, contenders: Sequence[dict[Sizes, Contender]]) -> None:
        super().__init__()
        self.training = False
        self.report = saved.report
        self._names, self._ranges = saved.positional_names, list(zip(saved.ranges, contenders, strict=True))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        found: list[Tensor] = []
        inputs = outline(_by_name(self._names, args, kwargs), found)
        saved, contenders = next((pair for pair in self._ranges if pair[0].inputs == inputs), (None, {}))
        if saved is None:
            known = " or ".join(json.dumps(each.inputs) for each, _ in self._ranges)
            raise RuncastError(f"the module was saved for the inputs {known}, not {json.dumps(inputs)}.")
        tensors = [found[index] for index in saved.input_order]
        shapes = [list(tensor.shape) for tensor in tensors]
        if (sizes := saved.range.sizes_of(shapes)) is None:
            wanted = [list(shape) for shape in saved.range.shapes]
            raise RuncastError(f"the module was saved for {saved.range}, as {wanted}, not for {shapes}.")
        if not all(tensor.is_cpu for tensor in tensors):
            raise RuncastError("a loaded module runs on the CPU. Move its inputs there.")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuncastError("a loaded module has no gradients. Call it under torch.no_grad().")
        if holds_nan(tensors):
            raise RuncastError("an input holds a NaN, which a loaded module could turn into a number.")
        try:
            results = contenders[nearest(list(contenders), sizes)](tensors)
        except UnfitInputError as error:
            raise RuncastError(f"the loaded module cannot take this call: {error}.") from None
        return build(saved.outputs, saved.order.arrange(results))

    def extra_repr(self) -> str:
        return self.report.model


def load_module(path: StrPath) -> LoadedModule:
    try:
        with zipfile.ZipFile(path) as archive:
            document = parse_json(_member(archive, _DOCUMENT, _MAX_DOCUMENT_BYTES), path)
            check_format(document, path, name=FORMAT, version=VERSION)
            saved = validated(_SavedDocument, document, f"{path} is damaged")
            return LoadedModule(saved, [_compile(archive, each) for each in saved.ranges])
    except RuncastError:
        raise
    except OSError as error:
        raise RuncastError(f"cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        raise RuncastError(f"{path} is not a saved placed module, or is damaged: {describe(error)}") from error


def _member(archive: zipfile.ZipFile, name: str, max_bytes: int) -> bytes:
    if archive.getinfo(name).file_size > max_bytes:
        raise RuncastError(f"{name} in {archive.filename} is over the limit of {math.ceil(max_bytes / 2**20)} MiB.")
    return archive.read(name)


def _compile(archive: zipfile.ZipFile, saved: _SavedRange) -> dict[Sizes, Contender]:
    for each in saved.contenders:
        extras.require(_EXTRAS[each.backend], f"a module saved for {each.backend}")
    import onnx

    contenders: dict[Sizes, Contender] = {}
    for each in saved.contenders:
        model = onnx.ModelProto.FromString(_member(archive, each.graph, _MAX_GRAPH_BYTES))
        contender = on_runtime(each.name, each.backend, each.precision, model, torch.get_num_threads(), each.limits)
        contenders |= dict.fromkeys(each.probes, contender)
    return contenders
