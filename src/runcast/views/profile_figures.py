"""What is shown of a profile: the headline, the notes, the rows of its tables and its JSON."""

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
from runcast.views.report import Figure
from runcast.views.wording import counted, listed, step_name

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


def format_rate(flops_per_second: float) -> str:
    number, _, prefix = format_count(flops_per_second).partition(" ")
    return f"{number} {prefix}FLOP/s"


def headline(summary: Summary) -> list[Figure]:
    """The totals, and the times of a measured profile."""
    memory = memory_of(trace_of(summary))
    roles = {ROLE_NAMES[role]: size for role, size in memory.roles.items() if size > memory.peak_bytes / 200}
    at_the_peak = ", ".join(f"{name} {format_bytes(size)}" for name, size in roles.items())
    recomputed = f"{format_count(summary.recomputed_macs)} of them recomputed" if summary.recomputed_macs else ""
    return [
        Figure("Parameters", format_count(summary.params), _parameters_in_use(summary)),
        Figure("MACs", format_count(summary.macs), recomputed),
        Figure("FLOPs", format_count(summary.flops)),
        Figure("Bytes moved", format_bytes(summary.bytes_moved)),
        Figure("Peak memory", format_bytes(memory.peak_bytes), at_the_peak),
        *_measured_figures(summary),
    ]


def verdict(summary: Summary) -> str:
    trace = trace_of(summary)
    in_use = f" ({words})" if (words := _parameters_in_use(summary)) else ""
    at_least = "at least " if summary.uncounted else ""
    clauses = [
        f"takes {at_least}{format_count(summary.macs)} MACs ({format_count(summary.flops)} FLOPs)",
        f"needs {format_bytes(memory_of(trace).peak_bytes)} at its peak",
    ]
    if trace.measured and summary.measured_seconds:
        clauses.append(f"ran in {format_seconds(summary.measured_seconds)} on {trace.measured.device}")
    work = f"{step_name(trace.options.mode)} {' and '.join(clauses) if len(clauses) == 2 else listed(clauses)}"
    return f"{summary.name} has {format_count(summary.params)} parameters{in_use}; {work}."


def _parameters_in_use(summary: Summary) -> str:
    counts = {"active": summary.active_params}
    if trace_of(summary).options.mode == "train":
        counts["trainable"] = summary.trainable_params
    return ", ".join(f"{format_count(count)} {kind}" for kind, count in counts.items() if count != summary.params)


def _measured_figures(summary: Summary) -> Iterator[Figure]:
    measured = trace_of(summary).measured
    if measured and (seconds := summary.measured_seconds):
        where = f"median of {counted(len(measured.samples_seconds), 'run')} on {measured.device}"
        yield Figure("Measured time", format_seconds(seconds), f"{format_rate(summary.flops / seconds)}, {where}")
    if summary.first_token_seconds is not None:
        yield Figure("First token", format_seconds(summary.first_token_seconds))
    if summary.per_token_seconds is not None:
        yield Figure("Per token", format_seconds(summary.per_token_seconds))


def stored_weights_bytes(trace: Trace) -> int:
    """The size of the weights. Unlike the traced figures, it follows quantisation."""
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


def is_timed(summary: Summary) -> bool:
    return summary.modules[""].seconds is not None


def weight_of(summary: Summary) -> Callable[[Figures], float]:
    """What rows are ranked by, and their share is of."""
    return (lambda figures: figures.seconds or 0.0) if is_timed(summary) else (lambda figures: figures.flops)


def phase_rows(summary: Summary) -> Rows:
    """A row for each phase, or none if there is only one, which would repeat the totals."""
    rows = [(phase, summary.phases[phase]) for phase in PHASES if phase in summary.phases]
    return rows if len(rows) > 1 else []


def module_rows(summary: Summary, depth: int, top: int) -> Rows:
    """The tree down to `depth`. Under each module, all but the `top` costliest children share one row."""
    weight = weight_of(summary)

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
    weight = weight_of(summary)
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
