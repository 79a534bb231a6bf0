"""One placement from start to end: copy, capture, plan or reload, and install."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import nn

from runcast.base.errors import RuncastError
from runcast.base.progress import progress
from runcast.base.timing.clocks import WALL
from runcast.measure.device_clocks import wall_clock_for
from runcast.placement.backends.discovery import open_backends
from runcast.placement.backends.protocol import EAGER, Backend
from runcast.placement.capture.call_capture import Arguments
from runcast.placement.capture.effects import Surroundings
from runcast.placement.capture.operator_facts import is_heavy
from runcast.placement.capture.snapshot import copy_model, reachable_tensors
from runcast.placement.capture.splitting import Split, split
from runcast.placement.capture.watching import ModelWatch
from runcast.placement.planning.controls import check_rules_match, pinned_nodes, read_rules
from runcast.placement.planning.decisions import PlacementReport
from runcast.placement.planning.explaining import absent_backends, explain
from runcast.placement.planning.plan_runner import PlanRunner
from runcast.placement.planning.planner import find_plan, race_again
from runcast.placement.planning.problem import PlacementProblem
from runcast.placement.planning.saved_plans import SavedPlan, check_fits, plan_path, read_plan, save_plan
from runcast.placement.ranges.range_planner import RangeOutcome, RangeRequest, plan_ranges
from runcast.placement.ranges.range_report import with_ranges
from runcast.placement.ranges.region import RangeRegion
from runcast.placement.runtime.regions import Events, Route, by_path, install

_MAX_NAMES_IN_NOTE = 4
_SAVED = "saved"


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    backends: str | Sequence[str | Backend] | None = None
    pin: Mapping[str, str] | None = None
    bypass: str | Sequence[str] = ()
    opencl: bool = True
    tolerance: float = 1e-4
    replan: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise RuncastError(f"tolerance is a relative error such as 1e-4, not {self.tolerance!r}.")


class PlacedCopy(NamedTuple):
    snapshot: nn.Module
    report: PlacementReport
    parts: Split
    ranges: RangeOutcome


class Preparation(NamedTuple):
    problem: PlacementProblem
    notes: list[str]
    parts: Split


def place_copy(
    model: nn.Module,
    calls: Sequence[Arguments],
    settings: Settings,
    events: Events,
    *,
    is_fragment: bool = False,
    is_checked: bool = True,
    request: RangeRequest | None = None,
) -> PlacedCopy:
    """Places a copy of the model, and leaves the model as it is.

    A fragment is a piece of a larger program: it may lack what a pin names, and its outputs may be written to.

    `is_checked` says that the model is checked for changes before each call, which then counts in every race.
    """
    start = WALL.mark()
    with plain_torch():
        problem, notes, parts = prepare(model, calls, settings, is_fragment, is_checked)
        routes, report = _reload_or_plan(problem, settings, notes)
        # Planning has run the scratch copy, so any state in it has moved on.
        snapshot, tables = copy_model(model, share_with=problem.model), by_path(routes)
        for path, region in install(snapshot, tables, events).items():
            region.routes = tables[path]
        ranges = plan_ranges(model, snapshot, problem, request, parts.refusals.get("")) if request else RangeOutcome()
        if ranges.plans:
            vars(snapshot)["forward"] = RangeRegion(snapshot, ranges.plans, events)
    report = with_ranges(report, ranges, request.precision if request else None, is_single=len(calls) == 1)
    report = replace(
        report,
        backends=(*report.backends, *absent_backends(problem.roster)),
        notes=(*report.notes, *notes),
        planning_seconds=WALL.seconds(start, WALL.mark()),
    )
    return PlacedCopy(snapshot, report, parts, ranges)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Sets aside the caller's modes, and leaves the random generator as it was found."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.random.fork_rng(devices),
    ):
        yield


def prepare(
    model: nn.Module, calls: Sequence[Arguments], settings: Settings, is_fragment: bool, is_checked: bool
) -> Preparation:
    roster = open_backends(settings.backends, opencl=settings.opencl)
    rules = read_rules(settings.pin, settings.bypass, roster)
    with progress("Capturing the model"):
        scratch = copy_model(model)
        parts = split(scratch, model, calls, nested=is_fragment)
    nodes = [node for capture in parts.captures for node in capture.graph.nodes]
    if not is_fragment:
        check_rules_match(rules, nodes, (path for path, _ in scratch.named_modules()))
    pins = pinned_nodes(rules, nodes)
    # On its own, a light layer such as a ReLU would gain less than standing in for it costs.
    captures = [
        capture
        for capture in parts.captures
        if any(is_heavy(node) or node in pins or not capture.path for node in capture.graph.nodes)
    ]
    devices = {tensor.device for tensor in reachable_tensors([calls, *scratch.parameters()])} - {torch.device("cpu")}
    watch = ModelWatch(model, scratch, parts.stateful, Surroundings.joined(parts.surroundings))
    problem = PlacementProblem(
        model=scratch,
        calls=calls,
        captures=captures,
        is_repeatable=parts.is_repeatable,
        roster=roster,
        pins=pins,
        threads=torch.get_num_threads(),
        tolerance=settings.tolerance,
        clock=wall_clock_for(next(iter(devices), "cpu")),
        check=watch.has_changed if is_checked else lambda: False,
    )
    notes = list(_split_notes(parts.refusals))
    if not is_fragment and any(module.training for module in model.modules()):
        notes.append("The model was in training mode. Its placed copy is in eval mode.")
    return Preparation(problem, notes, replace(parts, captures=[]))


def _split_notes(refusals: Mapping[str, str]) -> Iterable[str]:
    for reason, group in groupby(sorted(refusals, key=refusals.__getitem__), refusals.__getitem__):
        paths = [path or "the model" for path in group]
        more = f" and {len(paths) - _MAX_NAMES_IN_NOTE} more" if len(paths) > _MAX_NAMES_IN_NOTE else ""
        yield f"The own code of {', '.join(paths[:_MAX_NAMES_IN_NOTE])}{more} stays in Python: {reason}."


def _reload_or_plan(
    problem: PlacementProblem, settings: Settings, notes: list[str]
) -> tuple[list[Route], PlacementReport]:
    path, runner = plan_path(problem), PlanRunner(problem)
    if problem.captures and path.exists() and not settings.replan:
        try:
            saved = read_plan(path)
            check_fits(saved.stages, problem, path)
        except RuncastError as error:
            notes.append(f"The saved plan was made anew: {error}")
        else:
            if reloaded := _reload(saved, problem, runner):
                return reloaded
            notes.append(f"The saved plan was made anew: {runner.dropped.pop(_SAVED)}.")
    outcome = find_plan(problem, runner)
    report = explain(problem, runner, outcome)
    try:
        save_plan(path, SavedPlan(outcome.plan, report))
    except RuncastError as error:
        notes.append(f"The plan was not saved: {error}")
    return runner.routes[outcome.winner], report


def _reload(
    saved: SavedPlan, problem: PlacementProblem, runner: PlanRunner
) -> tuple[list[Route], PlacementReport] | None:
    """Loads a saved plan, or gives None if it is dropped.

    The headline is timed anew, since the check for changes depends on the model.
    """
    if not runner.enter(_SAVED, saved.stages):
        return None
    report = replace(saved.report, relative_error=runner.errors[_SAVED], reused=True)
    if not any(saved.stages):
        return runner.routes[_SAVED], report
    wins, samples = race_again(problem, runner, _SAVED)
    if not wins:
        runner.dropped.setdefault(_SAVED, "it is no longer faster than eager")
        return None
    seconds, eager_seconds = samples[_SAVED].median_seconds, samples[EAGER].median_seconds
    return runner.routes[_SAVED], replace(
        report,
        seconds=seconds,
        eager_seconds=eager_seconds,
        speedup=eager_seconds / seconds,
        race_seconds={report.winner: seconds, EAGER: eager_seconds},
    )
