"""Running whole plans on the scratch model: building them, checking them and racing them."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from runcast.base.errors import RuncastError, describe
from runcast.base.timing.clocks import Clock
from runcast.base.timing.samples import Samples
from runcast.base.timing.sampling import Budget, race
from runcast.placement.capture.call_capture import Arguments, Capture
from runcast.placement.capture.checking import WrongOutputError, check_outputs, seeded
from runcast.placement.capture.snapshot import State, private_copy, reachable_tensors
from runcast.placement.planning.problem import PlacementProblem, StagePlan
from runcast.placement.runtime.pipeline import BackendError, CompiledStage, Pipeline
from runcast.placement.runtime.regions import Events, Route, by_path, install

# After a call, torch's worker threads spin for some milliseconds, on cores that the next contender needs.
_REST_SECONDS = 0.015


@dataclass(frozen=True, slots=True)
class RestingClock:
    """Waits after each timing, if there is more than one thread."""

    clock: Clock
    threads: int

    def mark(self) -> Any:
        return self.clock.mark()

    def seconds(self, start: Any, end: Any) -> float:
        if self.threads > 1:
            time.sleep(_REST_SECONDS)
        return self.clock.seconds(start, end)


class PlanRunner:
    """Plans are raced as the user will call them, with all guards and Python round them."""

    def __init__(self, problem: PlacementProblem) -> None:
        self._problem, self._events = problem, Events()
        self._regions = install(
            problem.model, dict.fromkeys(capture.path for capture in problem.captures), self._events
        )
        self._pipelines: dict[tuple[Capture, tuple[CompiledStage, ...]], tuple[Pipeline, float]] = {}
        self._calls = [_supplier(problem, call) for call in problem.calls]
        self._expected = self._outputs([]) if problem.is_repeatable else None
        self.routes: dict[str, list[Route]] = {}
        self.errors: dict[str, float] = {}
        self.dropped: dict[str, str] = {}

    def enter(self, name: str, plan: StagePlan) -> bool:
        """Says whether the plan compiled and gave eager's outputs. If not, `dropped` has the reason."""
        routes, errors = [], [0.0]
        try:
            for capture, stages in zip(self._problem.captures, plan, strict=True):
                pipeline, error = self._build(capture, stages) if stages else (None, 0.0)
                routes.append(Route(capture, pipeline))
                errors.append(error)
            if self._expected is not None and any(plan):
                errors.append(check_outputs(self._outputs(routes), self._expected, self._problem.tolerance))
        except (BackendError, WrongOutputError) as error:
            self.dropped[name] = str(error)
            return False
        self.routes[name], self.errors[name] = routes, max(errors)
        return not self._drop_if_failed(name)

    def timed_call(self, name: str) -> Callable[[], None]:
        return partial(self._run, name, by_path(self.routes[name]))

    def race(self, names: Iterable[str], budget: Budget) -> dict[str, Samples]:
        clock = RestingClock(self._problem.clock, self._problem.threads)
        samples = race({name: self.timed_call(name) for name in names}, budget=budget, clock=clock)
        return {name: taken for name, taken in samples.items() if name not in self.dropped}

    def _build(self, capture: Capture, stages: tuple[CompiledStage, ...]) -> tuple[Pipeline, float]:
        if (capture, stages) not in self._pipelines:
            pipeline = Pipeline(capture.graph, stages, self._problem.roster, self._problem.threads)
            # All run before any is compared, which catches a backend that reuses its output buffers.
            results = [seeded(partial(pipeline, example.inputs)) for example in capture.examples]
            errors = [
                check_outputs(result, example.outputs, self._problem.tolerance)
                for result, example in zip(results, capture.examples, strict=True)
            ]
            self._pipelines[capture, stages] = pipeline, max(errors)
        return self._pipelines[capture, stages]

    def _call_model(self, tables: Mapping[str, dict[tuple[object, ...], Route]]) -> list[object]:
        for path, region in self._regions.items():
            region.routes = tables.get(path, {})
        return [_call(self._problem, supply()) for supply in self._calls]

    def _outputs(self, routes: list[Route]) -> list[Tensor]:
        return [tensor.clone() for tensor in reachable_tensors(seeded(partial(self._call_model, by_path(routes))))]

    def _run(self, name: str, tables: Mapping[str, dict[tuple[object, ...], Route]]) -> None:
        if tables:
            self._problem.check()
        self._call_model(tables)
        self._drop_if_failed(name)

    def _drop_if_failed(self, name: str) -> bool:
        if not self._events.failures:
            return False
        self.dropped.setdefault(name, self._events.failures[0])
        self._events.failures.clear()
        return True


def _call(problem: PlacementProblem, call: Arguments) -> object:
    try:
        return problem.model(*call[0], **call[1])
    except Exception as error:
        raise RuncastError(
            f"planning calls the model many times, and a later call failed: {describe(error)}"
        ) from error


def _supplier(problem: PlacementProblem, call: Arguments) -> Callable[[], Arguments]:
    """Gives the call's arguments: new ones each time, if the model writes to them."""
    own = private_copy(call)
    before = State(own)
    seeded(partial(_call, problem, own))
    return (lambda: own) if State(own) == before else partial(private_copy, call)
