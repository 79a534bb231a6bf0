"""The answer of `runcast.plan`, whatever was searched."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Generic

from typing_extensions import TypeVar

from runcast.hardware.price_list import Price
from runcast.jobs.planning.candidate import describe_choice, layout_text
from runcast.jobs.planning.limits import Limits
from runcast.jobs.prediction.result import Prediction
from runcast.jobs.serving.simulation import Simulation
from runcast.runtimes.server_start import ServeCommands


@dataclass(frozen=True, kw_only=True)
class Choice(Prediction):
    """A prediction, with what else would fit in memory in the same layout."""

    device_hours_per_million: float  # tokens, or samples for a workload without tokens
    largest_batch: int | None = None  # at the workload's context
    largest_context: int | None = None  # prompt and new tokens of a single request, up to the model's limit
    settings: str | None = None  # at a global batch: what to paste into the framework

    @property
    def layout_text(self) -> str:
        """The layout in words such as "tp 2, fsdp 4". It is empty for one device."""
        return layout_text(self)

    @property
    def description(self) -> str:
        """The choice in words such as "4 x h100-sxm (tp 4) at batch 32"."""
        return describe_choice(self)


@dataclass(frozen=True, kw_only=True)
class HourlyFleet:
    """The fewest replicas that serve one hour of a file within the limits. An hour without requests has none."""

    start: str
    seconds: float  # of the hour that the file covers
    requests: int
    peak_requests_per_second: float = 0.0  # in its busiest minutes
    dp: int = 0
    prefill_replicas: int | None = None
    devices: int = 0
    cost: float | None = None  # of the machines that hold them


@dataclass(frozen=True, kw_only=True)
class ServingChoice(Simulation):
    """A simulation of the load, with what the servers cost and how to start them."""

    cost_per_hour: float | None = None  # of the machines that hold its devices
    # For vLLM and SGLang. A server is one replica, or the replicas that share their experts.
    command: str | None = None  # that starts each server; with separate pools, each that decodes
    worker_commands: tuple[str, ...] = ()  # one for each further node of a server
    prefill_command: str | None = None
    prefill_worker_commands: tuple[str, ...] = ()
    router_command: str | None = None  # if there is more than one place for a request to go
    # Of the best choice for a file of two hours or more: each hour's own fleet, and what the whole file costs.
    hourly_fleets: tuple[HourlyFleet, ...] = ()
    cost_with_hourly_fleets: float | None = None
    cost_with_peak_fleet: float | None = None

    @property
    def description(self) -> str:
        """The choice in words such as "8 x h100-sxm (tp 2, dp 4)"."""
        devices = f"{self.devices:,} x {self.device}"
        deployed = f"{devices} ({self.layout_text})" if self.layout_text else devices
        return f"{deployed} with {self.features_text}" if self.features_text else deployed

    @property
    def features_text(self) -> str:
        """What it has beside its layout, in words such as "3 draft tokens and an fp8 cache"."""
        features = []
        if drafts := self.num_speculative_tokens:
            features.append("1 draft token" if drafts == 1 else f"{drafts} draft tokens")
        if self.kv_cache_dtype.startswith("fp8"):
            features.append("an fp8 cache")
        return " and ".join(features)

    def started_by(self, commands: ServeCommands) -> "ServingChoice":
        return replace(
            self,
            command=next(iter(commands.decode), None),
            worker_commands=commands.decode[1:],
            prefill_command=next(iter(commands.prefill), None),
            prefill_worker_commands=commands.prefill[1:],
            router_command=commands.router,
        )

    def to_dict(self) -> dict[str, Any]:
        commands = {name: list(getattr(self, name)) for name in ("worker_commands", "prefill_worker_commands")}
        return super().to_dict() | commands | {"hourly_fleets": [asdict(fleet) for fleet in self.hourly_fleets]}


@dataclass(frozen=True, slots=True)
class TradeoffPoint:
    """A configuration that was tried, in the units that the titles of its `Tradeoff` name."""

    device: str
    description: str
    time: float
    cost: float
    meets_limits: bool


@dataclass(frozen=True, slots=True)
class Tradeoff:
    """Cost against time, for every configuration that was tried and fits in memory."""

    time_title: str  # such as "Days"
    cost_title: str  # such as "Cost of the job"
    points: tuple[TradeoffPoint, ...]
    frontier: tuple[TradeoffPoint, ...]  # those of `Plan.pareto`
    time_limit: float | None  # the user's limit on that time


Chosen = TypeVar("Chosen", bound=Choice | ServingChoice, default=Choice)


@dataclass(frozen=True, kw_only=True)
class Plan(Generic[Chosen]):
    """Cheapest means by the user's prices or the listed ones, or by device-hours if no device has a price."""

    best: Chosen | None  # the cheapest that meets every limit
    choices: tuple[Chosen, ...] = ()  # the same for each device that has one, cheapest first
    pareto: tuple[Chosen, ...] = ()  # those that nothing beats in both speed and cost, fastest first
    excluded: Mapping[str, str] = field(default_factory=dict)  # why each other device has none
    problem: str | None = None  # without a best: which limit failed and what came closest
    closest: Chosen | None = None
    notes: tuple[str, ...] = ()

    # What was asked and tried, for the report. None of it is in the JSON.
    model: str = field(repr=False)
    workload: str = field(repr=False)  # such as "train, seq 4096, bf16, adamw"; empty for a rate
    limits: Limits = field(repr=False)
    prices: tuple[Price, ...] = field(repr=False)  # of those devices that have one, in the order of the plan
    tradeoff: Tradeoff = field(repr=False)

    @property
    def best_or_closest(self) -> Chosen:
        chosen = self.best or self.closest
        assert chosen is not None
        return chosen

    def to_dict(self) -> dict[str, Any]:
        """JSON data, under the same names."""
        return {
            "best": self.best.to_dict() if self.best else None,
            "choices": [each.to_dict() for each in self.choices],
            "pareto": [each.to_dict() for each in self.pareto],
            "excluded": dict(self.excluded),
            "problem": self.problem,
            "closest": self.closest.to_dict() if self.closest else None,
            "notes": list(self.notes),
        }


class ServingPlan(Plan[ServingChoice]):
    """The plan for a rate of requests. Its choices are simulations."""
