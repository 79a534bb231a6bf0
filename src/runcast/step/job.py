"""A job: one workload, run by one runtime in one layout on one kind of device."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from runcast.base.errors import RuncastError
from runcast.base.options import Amount, Size, amount, checked, declared, option, options_of, take
from runcast.hardware.catalogue import all_devices, find_device
from runcast.hardware.cluster import Cluster, Wiring, cluster_of
from runcast.hardware.device import Device
from runcast.hardware.own_prices import all_prices, read_prices
from runcast.hardware.price_list import Price
from runcast.runtimes.catalogue import LOCAL_ENGINES
from runcast.runtimes.choosing import EngineChoice, runtime_for
from runcast.runtimes.engine import Engine, start_engine
from runcast.runtimes.layout import Layout
from runcast.runtimes.local.settings import LocalSettings
from runcast.runtimes.recipe import Recipe
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.server_settings import ServerSettings
from runcast.runtimes.serving_facts import Release
from runcast.runtimes.serving_fit import ServingFit, default_serving_fit
from runcast.step.costs.datasheet.parameters import Parameters
from runcast.trace.source import OneTrace, Source
from runcast.trace.stored_weights import WeightsFile
from runcast.trace.trace import Trace
from runcast.trace.workload_options import FP8_FORMATS, SHORT_GENERATION, Options

if TYPE_CHECKING:
    from runcast.sources.profiler.priced.carrying import Carrier
    from runcast.step.costs.local.parameters import LocalParameters

_FOR_TRAINING = ("accumulate", "shard", "virtual_stages")


def _times(name: str, value: Any) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise RuncastError(f'{name} must map devices to times, such as {{"rtx-3090": 0.212}}.')
    return {find_device(key).name: amount(f"the time measured on {key}", seconds) for key, seconds in value.items()}


def _mapping() -> Any:
    """An option whose flags the command declares itself, since they do not map onto it one to one."""
    return field(default=None, hash=False, metadata={"about": None})


@declared
class Terms:
    """What the user knows beside the work itself: its size, the devices' clock and prices, and measured times."""

    clock_mhz: Amount | None = option(None, "The GPU's clock in MHz, if it is locked or throttled.")
    tokens: Size | None = option(None, "Also give the time and cost of a whole job of this many tokens, such as 300M.")
    samples: Size | None = option(
        None, "Also give the time and cost of a whole job of this many samples, such as 1.2M."
    )
    # By device. None uses the profile's own measurements, if it has any.
    measured_seconds: Annotated[Mapping[str, float], checked(_times)] | None = _mapping()
    prices: Annotated[Mapping[str, float], checked(lambda _, value: read_prices(value))] | None = _mapping()

    def __post_init__(self) -> None:
        if self.tokens and self.samples:
            raise RuncastError("a job is sized by tokens or by samples. Give one of them.")

    @cached_property
    def known_prices(self) -> dict[str, Price]:
        """The user's own, and the listed ones of other devices."""
        return all_prices(self.prices)

    @cached_property
    def known_devices(self) -> list[Device]:
        """Read once for all the jobs that share these terms, since a calibration's file is large."""
        return all_devices()

    @cached_property
    def measured_devices(self) -> dict[str, Device]:
        """Those of `measured_seconds`, under the same names."""
        return {name: find_device(name) for name in self.measured_seconds or ()}


# Each option that users give belongs to one of these parts of a job.
PARTS = {
    "workload": Options,
    "choice": EngineChoice,
    "layout": Layout,
    "recipe": Recipe,
    "server": ServerSettings,
    "wiring": Wiring,
    "terms": Terms,
    "local": LocalSettings,
}
_PART_OF = {name: part for part, options in PARTS.items() for name in options_of(options)}


@dataclass(frozen=True)
class LocalWeights:
    """Which weights llama.cpp or MLX is given."""

    quantize: str | None = None  # None: the file's own, or the engine's usual one
    file: WeightsFile | None = None
    checkpoint: str | None = None  # the name under which MLX finds the model in that quantisation
    preset: str | None = None  # that the model is, since some presets need no trace


@dataclass(frozen=True, kw_only=True)
class Job:
    """Every interface parses its options into jobs once, with `runcast.jobs.parsing`, and hands those on."""

    source: Source
    device: Device
    host: Device | None = None  # a second device with a memory of its own, where the runtime uses one
    workload: Options = field(default_factory=Options)
    choice: EngineChoice = field(default_factory=EngineChoice)
    layout: Layout = field(default_factory=Layout)
    recipe: Recipe = field(default_factory=Recipe)
    server: ServerSettings = field(default_factory=ServerSettings)
    wiring: Wiring = field(default_factory=Wiring)
    terms: Terms = field(default_factory=Terms)
    local: LocalSettings = field(default_factory=LocalSettings)
    weights: LocalWeights | None = None  # where the engine is a local one
    measured_trace: "Carrier | None" = None  # a profiler's, of this job, by which its prediction is corrected
    # In place of the shipped numbers, as when a fit is scored.
    parameters: Parameters | None = field(default=None, hash=False)
    serving_fit: ServingFit | None = None
    local_parameters: "LocalParameters | None" = None

    def __getstate__(self) -> dict[str, Any]:
        """Without what it has worked out and cached."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def changed(self, **options: Any) -> "Job":
        """The same job with other options, under the names that users give them."""
        job = self
        if options.get("batch") and "seq" not in options:
            job = replace(job, workload=job.workload.at_batch(options.pop("batch")))
        by_part: dict[str, dict[str, Any]] = {}
        for name, value in options.items():
            by_part.setdefault(_PART_OF[name], {})[name] = value
        return replace(job, **{part: replace(getattr(job, part), **values) for part, values in by_part.items()})

    def as_recorded(self) -> "Job":
        """With the layout and the recipe that a script gave to its engine, such as DeepSpeed's."""
        return self.changed(**self.trace.job_options) if self.trace.job_options else self

    @property
    def has_recorded_layout(self) -> bool:
        """Whether its steps take as many samples as a script's did, so that the script's count of them holds."""
        return self.layout == take(Layout, dict(self.trace.job_options))

    def on(self, device: Device) -> "Job":
        return replace(self, device=device)

    def without_model(self) -> "Job":
        """For a cache or an answer, which outlives the user's call and must not keep their model's weights alive."""
        return replace(self, source=OneTrace(self.trace, self.traced_workload))

    @cached_property
    def traced_workload(self) -> Options:
        """A local engine needs only a few steps of the model, whatever the lengths.

        Sharded mixed precision keeps fp32 shards and runs a 16-bit model, which does less than autocast.
        """
        workload, layout = self.workload, self.layout
        if self.choice.engine in LOCAL_ENGINES:
            return self.source.workload({}) if self.source.is_fixed else replace(workload, **SHORT_GENERATION)
        is_sharded = layout.shard != "none" and layout.replicas > 1
        if not (is_sharded and workload.autocast and workload.mode == "train") or workload.lora_rank:
            return workload
        narrow = replace(workload, dtype=workload.compute_dtype)
        return workload if self.source.is_fixed and not self.source.at_hand(narrow) else narrow

    @cached_property
    def trace(self) -> Trace:
        return self.source.trace(self.traced_workload)

    @cached_property
    def runtime(self) -> Runtime:
        recipe = self.recipe if self.traced_workload == self.workload else replace(self.recipe, master_weights=True)
        return runtime_for(self.choice.engine, recipe, self.layout.shard)

    @cached_property
    def cluster(self) -> Cluster:
        return cluster_of(self.device, self.wiring)

    @cached_property
    def engine(self) -> Engine:
        """The serving engine, if the runtime is one, as it starts on this device."""
        assert self.runtime.server is not None
        release, fit = Release.named(self.choice.engine_version), self.serving_fit or default_serving_fit()
        return start_engine(
            self.runtime.name, self.runtime.server, release, self.device, self.layout.tp, self.server, fit
        )

    @property
    def rental(self) -> Price | None:
        """The price of one of its devices."""
        return self.terms.known_prices.get(self.device.name)

    @cached_property
    def as_run(self) -> "Job":
        """With the layout and the framework of a recorded script.

        They choose the fitted numbers and size the job. They are not lowered, since the trace has their work already.
        """
        loop = self.trace.loop
        if loop is None:
            return self
        layout = Layout(**asdict(loop.layout)) if self.layout == Layout() else self.layout
        recipe = replace(self.recipe, framework=loop.framework) if self.recipe.framework == "pytorch" else self.recipe
        return replace(self, layout=layout, recipe=recipe)

    def check(self) -> None:
        """Raises RuncastError if its options do not suit its trace, whatever the device."""
        trace, options = self.trace, self.trace.options
        if options.mode == "train":
            if runtime_for(self.choice.engine).server:
                raise RuncastError('a serving engine does not train. Choose the engine "eager" or "compiled".')
            if options.quantize not in (None, "none", *FP8_FORMATS) and not options.lora_rank:
                raise RuncastError(f"{options.quantize} weights cannot be trained. Add lora_rank to train adapters.")
        else:
            chosen = self.recipe.words()
            chosen += [name for name in _FOR_TRAINING if getattr(self.layout, name) != getattr(Layout, name)]
            if chosen:
                raise RuncastError(f'{chosen[0]} needs mode "train", but the mode is "{options.mode}".')
        if self.choice.engine_version and options.mode != "generate":
            raise RuncastError(f'engine_version needs mode "generate", but the mode is "{options.mode}".')
        if trace.loop and trace.loop.devices > 1 and self.layout != Layout():
            raise RuncastError(
                f"{trace.name} was recorded on {trace.loop.devices} devices, and its work is divided already. "
                "Leave the layout out, or run the script again with other --gpus."
            )
