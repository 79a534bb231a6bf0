"""The terminal view of a placement. It takes the report as a dict, since placement stands above this package."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from runcast.base.units import format_seconds
from runcast.views.terminal.console import as_text, plain, table

Report = Mapping[str, Any]


def placement_view(report: Report, *, verbose: bool = False) -> Iterator[RenderableType]:
    threads = f"{report['threads']} thread{'s' * (report['threads'] > 1)}"
    origin = "Reloaded a saved plan" if report["reused"] else "Planned"
    yield plain(
        f"{report['model']}: {format_seconds(report['seconds'])} on {report['winner']}, "
        f"{report['speedup']:.2f}x eager, relative error {report['relative_error']:.1e}\n"
        f"{report['cpu']}, {threads}. {origin} in {format_seconds(report['planning_seconds'])}.\n"
    )
    yield from (_race(report), "")
    for shapes in report["ranges"]:
        yield plain(f"As one graph, for {shapes['shapes']}:")
        yield from (_probes(shapes), "") if shapes["probes"] else ()
        yield from (_contenders(shapes), "")
    if report["layers"]:
        yield from (_layers(report), "", _alternatives(report), "")
    if verbose:
        yield from _details(report)
    yield from (_backends(report), "")
    yield from map(plain, report["notes"])


def placement_text(report: Report) -> str:
    return as_text(placement_view(report))


def _race(report: Report) -> Table:
    result = table("End to end", ">Time", ">Speed-up", "")
    for name, seconds in report["race_seconds"].items():
        speedup = f"{report['eager_seconds'] / seconds:.2f}x"
        result.add_row(plain(name), format_seconds(seconds), speedup, "in use" if name == report["winner"] else "")
    return result


def _probes(shapes: Report) -> Table:
    result = table(*(f">{plain(name)}" for name in shapes["axes"]), "Runs on", ">Time", ">Speed-up")
    for probe in shapes["probes"]:
        seconds = probe["race_seconds"][probe["winner"]]
        speedup = f"{probe['race_seconds']['eager'] / seconds:.2f}x"
        result.add_row(*map(str, probe["sizes"].values()), plain(probe["winner"]), format_seconds(seconds), speedup)
    return result


def _contenders(shapes: Report) -> Table:
    result = table("Contender", "Status", ">Relative error", "")
    for column in result.columns[:3]:
        column.no_wrap = True
    for each in shapes["contenders"]:
        error = "" if each["relative_error"] is None else f"{each['relative_error']:.1e}"
        result.add_row(plain(each["name"]), each["status"], error, plain(each["reason"]))
    return result


def _layers(report: Report) -> Table:
    result = table("Layer", "Backend", ">Compute", ">Transfer", "Reason")
    for column in result.columns[1:4]:
        column.no_wrap = True
    for layer in report["layers"]:
        result.add_row(
            plain(layer["name"]),
            plain(layer["backend"]),
            format_seconds(layer["compute_seconds"]),
            format_seconds(layer["transfer_seconds"]) if layer["transfer_seconds"] else "",
            plain(layer["reason"]),
        )
    return result


def _alternatives(report: Report) -> Table:
    times = [
        {layer["backend"]: layer["compute_seconds"], **layer["alternatives_seconds"]} for layer in report["layers"]
    ]
    names = [backend["name"] for backend in report["backends"] if any(backend["name"] in row for row in times)]
    result = table("Compute on each", *(f">{plain(name)}" for name in names))
    for column in result.columns[1:]:
        column.no_wrap = True
    for layer, row in zip(report["layers"], times, strict=True):
        result.add_row(plain(layer["name"]), *(format_seconds(row[name]) if name in row else "-" for name in names))
    return result


def _details(report: Report) -> Iterator[str]:
    for layer in report["layers"]:
        yield plain(f"{layer['name']}: {', '.join(layer['operators'])}")
        yield from (plain(f"  not on {name}: {why}") for name, why in layer["obstacles"].items())
    yield ""


def _backends(report: Report) -> Table:
    result = table("Backend", "Status", "Details")
    for column in result.columns[:2]:
        column.no_wrap = True
    for backend in report["backends"]:
        details = "; ".join(filter(None, [backend["description"], backend["reason"].rstrip(".")]))
        result.add_row(plain(backend["name"]), backend["status"], plain(details))
    return result
