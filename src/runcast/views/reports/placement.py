"""The report of a placement. It takes a dict, since `placement` stands above this package."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from runcast.base.units import format_seconds
from runcast.views.report import Cells, Column, Report, Section, Table, Text, table, table_of
from runcast.views.wording import counted, time_text

Document = Mapping[str, Any]


def placement_report(placed: Document) -> Report:
    origin = "reloaded a saved plan" if placed["reused"] else "planned"
    machine = f"{placed['cpu']}, {counted(placed['threads'], 'thread')}"
    return Report(
        title=placed["model"],
        subtitle=f"{machine}, {origin} in {format_seconds(placed['planning_seconds'])}",
        verdict=(
            f"{placed['model']} runs fastest on {placed['winner']}: it takes {format_seconds(placed['seconds'])}, at "
            f"{placed['speedup']:.2f}x eager's speed, with a relative error of {placed['relative_error']:.1e}."
        ),
        sections=[_race(placed), *(replace(section, is_detail=True) for section in _details(placed))],
        notes=[*_unused_notes(placed), *placed["notes"]],
        document=lambda: placed,
    )


def _unused_notes(placed: Document) -> Iterator[str]:
    for backend in placed["backends"]:
        if backend["status"] == "dropped":
            yield f"{backend['name']} was dropped: {backend['reason'].rstrip('.')}."
    for shapes in placed["ranges"]:
        for contender in shapes["contenders"]:
            if contender["status"] == "dropped":
                yield f"For {shapes['shapes']}, {contender['name']} was dropped: {contender['reason'].rstrip('.')}."
    if absent := [backend["name"] for backend in placed["backends"] if backend["status"] == "absent"]:
        yield f"Not available here, so not tried: {', '.join(absent)}."


def _details(placed: Document) -> Iterator[Section]:
    for shapes in placed["ranges"]:
        title = f"As one graph, for {shapes['shapes']}:"
        if shapes["probes"]:
            yield _probes(shapes, title)
        yield _contenders(shapes, "" if shapes["probes"] else title)
    if placed["layers"]:
        yield _layers(placed)
        yield _alternatives(placed)
        yield Text(lines=list(_operator_lines(placed)))
    yield _backends(placed)


def _race(placed: Document) -> Table:
    rows = []
    for name, seconds in placed["race_seconds"].items():
        speedup = f"{placed['eager_seconds'] / seconds:.2f}x"
        rows.append([name, format_seconds(seconds), speedup, "in use" if name == placed["winner"] else ""])
    return table(["End to end", ">Time", ">Speed-up", ""], rows)


def _probes(shapes: Document, title: str) -> Table:
    rows = []
    for probe in shapes["probes"]:
        seconds = probe["race_seconds"][probe["winner"]]
        speedup = f"{probe['race_seconds']['eager'] / seconds:.2f}x"
        rows.append([*map(str, probe["sizes"].values()), probe["winner"], format_seconds(seconds), speedup])
    return table([*(f">{name}" for name in shapes["axes"]), "Runs on", ">Time", ">Speed-up"], rows, title=title)


def _contenders(shapes: Document, title: str) -> Table:
    def error(contender: Document) -> str:
        return "" if contender["relative_error"] is None else f"{contender['relative_error']:.1e}"

    cells: Cells[Document] = {
        Column("Contender", unbroken=True): lambda each: each["name"],
        Column("Status", unbroken=True): lambda each: each["status"],
        Column("Relative error", numeric=True, unbroken=True): error,
        "": lambda each: each["reason"],
    }
    return table_of(shapes["contenders"], cells, title=title)


def _layers(placed: Document) -> Table:
    def transfer(layer: Document) -> str:
        return format_seconds(layer["transfer_seconds"]) if layer["transfer_seconds"] else ""

    cells: Cells[Document] = {
        "Layer": lambda layer: layer["name"],
        Column("Backend", unbroken=True): lambda layer: layer["backend"],
        Column("Compute", numeric=True, unbroken=True): lambda layer: format_seconds(layer["compute_seconds"]),
        Column("Transfer", numeric=True, unbroken=True): transfer,
        "Reason": lambda layer: layer["reason"],
    }
    return table_of(placed["layers"], cells)


def _alternatives(placed: Document) -> Table:
    layers = placed["layers"]
    times = [{layer["backend"]: layer["compute_seconds"], **layer["alternatives_seconds"]} for layer in layers]
    names = [backend["name"] for backend in placed["backends"] if any(backend["name"] in row for row in times)]
    return table(
        ["Compute on each", *(Column(name, numeric=True, unbroken=True) for name in names)],
        (
            [layer["name"], *(time_text(row.get(name)) for name in names)]
            for layer, row in zip(layers, times, strict=True)
        ),
    )


def _operator_lines(placed: Document) -> Iterator[str]:
    for layer in placed["layers"]:
        yield f"{layer['name']}: {', '.join(layer['operators'])}"
        yield from (f"  not on {name}: {why}" for name, why in layer["obstacles"].items())


def _backends(placed: Document) -> Table:
    cells: Cells[Document] = {
        Column("Backend", unbroken=True): lambda each: each["name"],
        Column("Status", unbroken=True): lambda each: each["status"],
        "Details": lambda each: "; ".join(filter(None, [each["description"], each["reason"].rstrip(".")])),
    }
    return table_of(placed["backends"], cells)
