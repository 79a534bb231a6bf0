"""What every view of a profile shows: the headline, the notes and the rows of its tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from runcast.base.units import format_bytes, format_count, format_seconds
from runcast.runtimes.lower import lower
from runcast.runtimes.target import Target
from runcast.trace.lifetimes import memory_of
from runcast.trace.summary import Figures, Summary, total, trace_of
from runcast.trace.trace import PHASES, Trace
from runcast.views.module_tree import TreeNode, module_tree

DEFAULT_DEPTH = 4
DEFAULT_TOP = 8
ROLE_NAMES = {
    "weight": "weights",
    "buffer": "buffers",
    "optimizer": "optimizer state",
    "gradient": "gradients",
    "input": "inputs",
    "kv_cache": "KV cache",
    "activation": "activations",
}

Rows = list[tuple[str, Figures]]
Columns = dict[str, Callable[[Figures], str]]


def format_rate(flops_per_second: float) -> str:
    number, _, prefix = format_count(flops_per_second).partition(" ")
    return f"{number} {prefix}FLOP/s"


def headline(summary: Summary) -> list[tuple[str, str, str]]:
    """(name, value, detail) for each total."""
    parameters = {"active": summary.active_params}
    if trace_of(summary).options.mode == "train":
        parameters["trainable"] = summary.trainable_params
    memory = memory_of(trace_of(summary))
    roles = {ROLE_NAMES[role]: size for role, size in memory.roles.items() if size > memory.peak_bytes / 200}
    again = summary.recomputed_macs
    lines = [
        (
            "Parameters",
            format_count(summary.params),
            ", ".join(f"{format_count(count)} {kind}" for kind, count in parameters.items() if count != summary.params),
        ),
        ("MACs", format_count(summary.macs), f"{format_count(again)} of them recomputed" if again else ""),
        ("FLOPs", format_count(summary.flops), ""),
        ("Bytes moved", format_bytes(summary.bytes_moved), ""),
        (
            "Peak memory",
            format_bytes(memory.peak_bytes),
            ", ".join(f"{name} {format_bytes(size)}" for name, size in roles.items()),
        ),
    ]
    measured = trace_of(summary).measured
    if measured and (seconds := summary.measured_seconds):
        runs = len(measured.samples_seconds)
        where = f"median of {runs} run{'s' * (runs > 1)} on {measured.device}"
        lines.append(("Measured time", format_seconds(seconds), f"{format_rate(summary.flops / seconds)}, {where}"))
    tokens = {"First token": summary.first_token_seconds, "Per token": summary.per_token_seconds}
    return lines + [(name, format_seconds(seconds), "") for name, seconds in tokens.items() if seconds is not None]


def stored_weights_bytes(trace: Trace) -> int:
    """Unlike the traced figures, this follows quantisation."""
    if not trace.options.quantize:
        return sum(each.size_bytes for each in trace.segments[0].storages if each.role in ("weight", "buffer"))
    if trace.options.mode == "train":  # where lowering refuses weights that cannot be trained
        trace = replace(trace, options=replace(trace.options, mode="forward"))
    return lower(trace, Target()).memory.weights_bytes


def notes_of(summary: Summary) -> list[str]:
    notes = summary.notes
    if trace_of(summary).options.quantize:
        stored = format_bytes(stored_weights_bytes(trace_of(summary)))
        notes.append(f"Quantised, the weights take {stored}. The other figures are those of the model before that.")
    if missing := ", ".join(summary.uncounted):
        notes.insert(0, f"Not counted, for lack of a formula: {missing}. See runcast.register_formula.")
    return notes


def _is_timed(summary: Summary) -> bool:
    return summary.modules[""].seconds is not None


def _weight(summary: Summary) -> Callable[[Figures], float]:
    """What rows are ranked by, and their share is of."""
    return (lambda figures: figures.seconds or 0.0) if _is_timed(summary) else (lambda figures: figures.flops)


def columns_of(summary: Summary, *, wide: bool, of_modules: bool) -> Columns:
    """Headers in the form of `console.table`. A narrow view of a measured profile gives up counts for times."""
    weight, timed, whole = _weight(summary), _is_timed(summary), summary.modules[""]

    def cell(field: str, show: Callable[[float], str]) -> Callable[[Figures], str]:
        return lambda figures: show(value) if (value := getattr(figures, field)) else "-"

    def share(figures: Figures) -> str:
        return f"{weight(figures) / weight(whole):.1%}".replace("100.0", "100") if weight(figures) else "-"

    def rate(figures: Figures) -> str:
        return format_count(figures.flops / figures.seconds) if figures.seconds and figures.flops else "-"

    counts = wide or not timed
    backward = timed and of_modules and whole.backward_seconds is not None
    offered = [
        (of_modules and (wide or not backward), ">Params", cell("params", format_count)),
        (wide and of_modules and whole.active_params != whole.params, ">Active", cell("active_params", format_count)),
        (not of_modules, ">Calls", cell("calls", "{:,}".format)),
        (True, ">MACs", cell("macs", format_count)),
        (wide and whole.recomputed_macs > 0, ">Recomputed", cell("recomputed_macs", format_count)),
        (counts, ">FLOPs", cell("flops", format_count)),
        (timed, ">Time", cell("seconds", format_seconds)),
        (True, ">Share", share),
        (backward, ">Backward", cell("backward_seconds", format_seconds)),
        (timed, ">FLOP/s", rate),
        (counts, ">Moved", cell("bytes_moved", format_bytes)),
        (True, ">Memory", cell("memory_bytes", format_bytes)),
    ]
    return {header: show for wanted, header, show in offered if wanted}


def phase_rows(summary: Summary) -> Rows:
    """Empty if there is only one phase, which would repeat the totals."""
    rows = [(phase, summary.phases[phase]) for phase in PHASES if phase in summary.phases]
    return rows if len(rows) > 1 else []


def module_rows(summary: Summary, depth: int, top: int) -> Rows:
    """The tree down to `depth`. Under each module, all but the `top` costliest children share one row."""
    weight = _weight(summary)

    def below(node: TreeNode, indent: str, levels: int) -> Iterator[tuple[str, Figures]]:
        kept, rest = _split([(child, child.figures) for child in node.children], weight, top) if levels else ([], [])
        for index, (child, figures) in enumerate(kept):
            last = index == len(kept) - 1 and not rest
            yield f"{indent}{'└' if last else '├'} {child.title}", figures
            yield from below(child, indent + ("  " if last else "│ "), levels - 1)
        if rest:
            yield f"{indent}└ {len(rest)} more", total(figures for _, figures in rest)

    root = module_tree(summary)
    return [(root.name, root.figures), *below(root, "", depth)]


def operator_rows(summary: Summary, top: int) -> Rows:
    weight = _weight(summary)
    ranked = sorted(summary.operators.items(), key=lambda row: (-weight(row[1]), -row[1].bytes_moved))
    kept, rest = _split(ranked, weight, top)
    return kept + ([(f"{len(rest)} more", total(figures for _, figures in rest))] if rest else [])


def _split(
    rows: Sequence[tuple[Any, Figures]], weight: Callable[[Figures], float], top: int
) -> tuple[list[tuple[Any, Figures]], list[tuple[Any, Figures]]]:
    """The `top` heaviest rows in their own order, and the rest."""
    heaviest = sorted(range(len(rows)), key=lambda index: (-weight(rows[index][1]), -rows[index][1].bytes_moved))
    return [rows[index] for index in sorted(heaviest[:top])], [rows[index] for index in heaviest[top:]]


def profile_document(summary: Summary, depth: int | None = None, top: int | None = None) -> dict[str, Any]:
    """The JSON view. It is whole unless `depth` limits the modules or `top` the operators."""
    document: dict[str, Any] = summary.to_dict() | {"weights_bytes": stored_weights_bytes(trace_of(summary))}
    if depth is not None:
        modules: Mapping[str, Any] = document["modules"]
        document["modules"] = {path: row for path, row in modules.items() if not path or path.count(".") < depth}
    if top is not None:
        document["operators"] = {name: document["operators"][name] for name, _ in operator_rows(summary, top)[:top]}
    return document
