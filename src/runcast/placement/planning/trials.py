"""Trying every backend on every segment: does it compile, is it right, and how long does it take?"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from torch import Tensor

from runcast.base.errors import describe
from runcast.base.progress import progress
from runcast.base.timing.sampling import Budget, race
from runcast.placement.backends.protocol import EAGER, Program
from runcast.placement.capture.call_capture import Capture, Example
from runcast.placement.capture.checking import Result, WrongOutputError, check_outputs, seeded
from runcast.placement.capture.flat_graph import FlatGraph, FlatNode, Value
from runcast.placement.capture.snapshot import same_tensor
from runcast.placement.planning.assignment import Cost
from runcast.placement.planning.problem import PlacementProblem
from runcast.placement.planning.segments import cut
from runcast.placement.runtime.pipeline import compile_segment

_BUDGET = Budget(seconds=0.002, min_samples=5, max_samples=25, warmup_seconds=0, min_sample_seconds=0)


@dataclass
class GraphSegment:
    start: int
    graph: FlatGraph
    example: Example
    costs: dict[str, Cost] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)  # a backend that cannot have it, and why
    pin: str | None = None


@dataclass
class Survey:
    segments: dict[Capture, list[GraphSegment]]
    faults: dict[str, str]  # a backend that raised or was wrong somewhere, and the first such fault


def survey(problem: PlacementProblem) -> Survey:
    nodes = [node for capture in problem.captures for node in capture.graph.nodes]
    trials = _Trials(problem)
    with progress("Translating operators", len(problem.roster.present)) as advance:
        lacking = {name: trials.ask(name, nodes, advance) for name in problem.roster.present}
    segments = _cut_and_try(problem, trials, lacking)
    if trials.blame(nodes, lacking):
        segments = _cut_and_try(problem, trials, lacking)
    every = [segment for chain in segments.values() for segment in chain]
    costs = _time(problem, trials, every)
    for segment in every:
        for name in [name for name in problem.roster.present if name not in segment.obstacles]:
            if obstacle := trials.obstacle(name, segment):
                segment.obstacles[name] = obstacle
            else:
                segment.costs[name] = costs[segment.graph.fingerprint, name]
        segment.pin = problem.pins.get(segment.graph.nodes[0])
    return Survey(segments, trials.faults)


class _Trials:
    """Segments with the same operators and shapes, such as a transformer's layers, are tried once."""

    def __init__(self, problem: PlacementProblem) -> None:
        self._problem = problem
        self._failed: list[tuple[str, GraphSegment]] = []
        self.outcomes: dict[tuple[str, str], Program | str] = {}
        self.faults: dict[str, str] = {}

    def ask(self, name: str, nodes: Sequence[FlatNode], advance: Callable[[int], None]) -> dict[FlatNode, str]:
        try:
            lacked = dict(self._problem.roster.present[name].lacks(nodes))
            is_blanket = len(lacked) == len(nodes) > 1 and len(set(lacked.values())) == 1
            return lacked if is_blanket else {node: f"{node.name}: {why}" for node, why in lacked.items()}
        except Exception as error:
            return dict.fromkeys(nodes, self.faults.setdefault(name, f"raised {describe(error)}"))
        finally:
            advance(1)

    def obstacle(self, name: str, segment: GraphSegment) -> str | None:
        key = (segment.graph.fingerprint, name)
        if key not in self.outcomes:
            self.outcomes[key] = self._attempt(name, segment.graph, segment.example)
            if isinstance(self.outcomes[key], str):
                self.faults.setdefault(name, str(self.outcomes[key]))
                self._failed.append((name, segment))
        outcome = self.outcomes[key]
        return outcome if isinstance(outcome, str) else None

    def watch(self, key: tuple[str, str], call: Callable[[], Result]) -> Result | None:
        """A backend that passed its check may still fail on a later call."""
        try:
            return call()
        except Exception as error:
            if key[1] == EAGER:
                raise
            self.outcomes[key] = f"raised {describe(error)}"
            self.faults.setdefault(key[1], f"raised {describe(error)}")
            return None

    def _attempt(self, name: str, graph: FlatGraph, example: Example) -> Program | str:
        try:
            program = compile_segment(self._problem.roster.present[name], graph, self._problem.threads)
            inputs = [tensor.clone() for tensor in example.inputs]
            check_outputs(list(seeded(lambda: program(*inputs))), example.outputs, self._problem.tolerance)
            if not all(map(same_tensor, inputs, example.inputs)):
                return "wrote to its inputs"
        except WrongOutputError as error:
            return str(error)
        except Exception as error:
            if name == EAGER:
                raise
            return f"raised {describe(error)}"
        return program

    def blame(self, nodes: Sequence[FlatNode], lacking: Mapping[str, dict[FlatNode, str]]) -> bool:
        """Finds the operators behind each failure, so that a backend loses only those. Says if any were found."""
        verdicts: dict[tuple[str, str], str | None] = {}
        for name, segment in self._failed:
            for part in _segments(segment.graph, range(len(segment.graph.nodes) + 1), segment.example.inputs):
                if (key := (name, part.graph.nodes[0].signature)) not in verdicts:
                    outcome = self._attempt(name, part.graph, part.example)
                    verdicts[key] = outcome if isinstance(outcome, str) else None
        for name, lacked in lacking.items():
            lacked.update({n: f"{n.name}: {why}" for n in nodes if (why := verdicts.get((name, n.signature)))})
        return any(verdicts.values())


def _segments(graph: FlatGraph, bounds: Sequence[int], inputs: Sequence[Tensor]) -> Iterator[GraphSegment]:
    """Cuts a graph into segments, each with the tensors that eager really passes into and out of it."""
    known: dict[Value, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
    for start, stop in pairwise(bounds):
        part = graph.segment(start, stop)
        given = [known[value] for value in part.inputs]
        made = seeded(partial(part.to_fx(), *given))
        known.update(zip(part.outputs, made, strict=True))
        yield GraphSegment(start, part, Example(given, made))


def _cut_and_try(
    problem: PlacementProblem, trials: _Trials, lacking: Mapping[str, dict[FlatNode, str]]
) -> dict[Capture, list[GraphSegment]]:
    chains = {
        capture: list(_segments(capture.graph, cut(capture.graph, lacking, problem.pins), capture.examples[0].inputs))
        for capture in problem.captures
    }
    with progress("Checking segments", sum(map(len, chains.values()))) as advance:
        for segment in (segment for chain in chains.values() for segment in chain):
            for name, lacked in lacking.items():
                gaps = (lacked[node] for node in segment.graph.nodes if node in lacked)
                if obstacle := next(gaps, None) or trials.obstacle(name, segment):
                    segment.obstacles[name] = obstacle
            advance(1)
    return chains


def _time(problem: PlacementProblem, trials: _Trials, segments: Sequence[GraphSegment]) -> dict[tuple[str, str], Cost]:
    """One race through the whole model, so that no segment finds its weights in a cache that it would not."""
    distinct = {segment.graph.fingerprint: segment for segment in segments}
    calls: dict[tuple[str, str, int], Callable[[], object]] = {}
    for name in problem.roster.present:
        for fingerprint, segment in distinct.items():
            key = (fingerprint, name)
            if name not in segment.obstacles and isinstance(program := trials.outcomes[key], Program):
                phases = trials.watch(key, partial(_phases, program, segment.example.inputs)) or ()
                calls.update({(*key, index): partial(trials.watch, key, phase) for index, phase in enumerate(phases)})
    with progress("Timing segments"):
        samples = race(calls, budget=_BUDGET, clock=problem.clock)
    keys = {(fingerprint, name) for fingerprint, name, _ in samples}
    return {key: Cost(*(samples[*key, phase].median_seconds for phase in range(3))) for key in keys}


def _phases(program: Program, inputs: Sequence[Tensor]) -> list[Callable[[], object]]:
    """Gives the calls that compute, upload and download, which is the order of `Cost`'s fields."""
    uploaded = program.upload(inputs)
    results = program.run(*uploaded)
    return [partial(program.run, *uploaded), partial(program.upload, inputs), partial(program.download, results)]
