"""The finding about collectives that no computing hides."""

from collections.abc import Iterator

from runcast.base.units import format_seconds
from runcast.jobs.explaining.finding import LEAST_SAVING, Finding, costliest
from runcast.sources.profiler.priced.exchanges import carried_exchanges
from runcast.sources.profiler.priced.replay import replayed_step_seconds
from runcast.sources.profiler.recorded import ProfilerTrace
from runcast.step.costs.cost_model import CostModel

_OVERLAP = "Overlap them with computing, or exchange less: in 16 bits, or once for several micro-batches."
_FIND_THE_RANK = "To see whether one rank holds up the others, explain a folder with each rank's trace."


def exposed_communication(trace: ProfilerTrace, model: CostModel | None) -> Iterator[Finding]:
    collectives = [kernel for kernel in trace.step_kernels() if kernel.kind == "collective"]
    exposed = trace.breakdown.communication
    if not collectives or exposed <= LEAST_SAVING * trace.step_seconds:
        return
    title = f"Nothing computes during {format_seconds(exposed)} of the collectives."
    advice = _OVERLAP if trace.ranks else f"{_OVERLAP} {_FIND_THE_RANK}"
    if model and trace.platform != "cpu":
        waiting = carried_exchanges(trace, model, model, None).waiting_seconds
        if waiting > trace.collective_seconds / 2:
            transfers = format_seconds(trace.collective_seconds - waiting)
            title += f" Their transfers should take {transfers}, so they wait for other ranks or cross a slow link."
    names = ((kernel.collective.name if kernel.collective else "", kernel.seconds) for kernel in collectives)
    places = costliest((name, seconds) for name, seconds in names if name)
    saved = exposed
    if trace.platform != "cpu":  # the host may need that time anyway
        saved = min(exposed, trace.step_seconds - replayed_step_seconds(trace, dict.fromkeys(collectives, 0.0)))
    yield Finding(kind="communication", title=title, advice=advice, saved_seconds=saved, places=places)
