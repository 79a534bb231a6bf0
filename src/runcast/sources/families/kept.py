"""The families of published models that were traced here, kept beside the trace cache."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from runcast.sources.workloads.trace_cache import read_document, write_document
from runcast.trace.families.sizes import Size
from runcast.trace.families.span import SizeSpan, size_of
from runcast.trace.families.template import document_at
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options

# Finding a family takes up to six more traces. Past this many ops in one, it waits until a second size is asked for.
_QUICK_OPS = 8000
_GENERATION_RUNS = 2  # the steps that are run for each that a trace keeps


def kept_document(entry: Path, workload: Options) -> dict[str, Any] | None:
    family = read_document(entry)
    if family is None or "members" not in family or (size := size_of(workload, Size(*family["default"]))) is None:
        return None
    templates = (template for span, template in family["members"] if SizeSpan.of(span).covers(size))
    return next((document_at(template, size) for template in templates), None)


def keep_family(
    entry: Path,
    workload: Options,
    known: Trace,
    *,
    trace: Callable[[Options], Trace],
    default: Callable[[], Options],
    classes: Iterable[type],
) -> None:
    """Looks for the family of a workload that was just traced, once. `default` gives it with its own size."""
    from runcast.sources.families.finding import FamilyFinder, may_have_family

    if not may_have_family(known.options):
        return
    earlier = read_document(entry)
    if earlier is not None and "members" in earlier:
        return
    ops = sum(len(segment.ops) for segment in (*known.segments, *(known.probe or ())))
    if earlier is None and ops * (_GENERATION_RUNS if workload.mode == "generate" else 1) > _QUICK_OPS:
        write_document(entry, {}, classes)
    elif write_document(entry, {"default": Size(1), "members": []}, classes):  # else none could be kept
        members = FamilyFinder(trace, workload, known).near_known()
        write_document(entry, {"default": size_of(default()), "members": members}, classes)
