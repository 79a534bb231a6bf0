"""From the races at a range's probes to what serves each size, and to the range's part of the report."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from runcast.base.timing.samples import Samples
from runcast.placement.backends.protocol import EAGER
from runcast.placement.planning.decisions import ContenderSummary, ProbeSummary
from runcast.placement.ranges.contenders import Contender
from runcast.placement.ranges.racing import LAYERS, Standings, beats_eager, fastest
from runcast.placement.ranges.shape_range import ShapeRange, Sizes

Races = Mapping[Sizes, Mapping[str, Samples]]  # at each probe, the samples of all that ran there


@dataclass
class Winners:
    """What won at each probe."""

    whole_graph: dict[Sizes, Contender | None] = field(default_factory=dict)  # None where none beat eager
    savable: dict[Sizes, Contender] = field(default_factory=dict)  # the fastest of those that a file can hold
    left_to_layers: set[Sizes] = field(default_factory=set)  # where the plan made layer by layer is faster still

    def name_at(self, sizes: Sizes) -> str:
        if sizes in self.left_to_layers:
            return LAYERS
        contender = self.whole_graph[sizes]
        return contender.name if contender else EAGER


def choose_winners(races: Races, standings: Standings, *, is_pinned: bool) -> Winners:
    """Picks the fastest contender at each probe. One that is not pinned must also beat eager."""
    winners = Winners()
    savable_names = [name for name, each in standings.contenders.items() if each.onnx is not None]
    for sizes, samples in races.items():
        best = fastest(samples, list(standings.contenders))
        winner = best if best and (is_pinned or beats_eager(samples, best)) else EAGER
        winners.whole_graph[sizes] = standings.contenders.get(winner)
        if name := fastest(samples, savable_names):
            winners.savable[sizes] = standings.contenders[name]
        if LAYERS in samples and beats_eager(samples, LAYERS) and fastest(samples, [winner, LAYERS]) == LAYERS:
            winners.left_to_layers.add(sizes)
    return winners


def summarize_probes(
    shapes: ShapeRange, races: Races, standings: Standings, winners: Winners, example_sizes: Sizes | None
) -> tuple[ProbeSummary, ...]:
    return tuple(
        ProbeSummary(
            sizes=shapes.named(sizes),
            is_example=sizes == example_sizes,
            winner=winners.name_at(sizes),
            race_seconds={
                name: taken.median_seconds for name, taken in samples.items() if name not in standings.dropped
            },
        )
        for sizes, samples in races.items()
    )


def summarize_contenders(names: Iterable[str], standings: Standings, winners: Winners) -> tuple[ContenderSummary, ...]:
    used = {each.name for each in winners.whole_graph.values() if each}

    def status(name: str) -> str:
        if name in standings.dropped:
            return "dropped"
        return "used" if name in used else "unused"

    return tuple(
        ContenderSummary(
            name=name,
            status=status(name),
            relative_error=standings.errors.get(name),
            reason=standings.dropped.get(name, ""),
        )
        for name in names
    )
