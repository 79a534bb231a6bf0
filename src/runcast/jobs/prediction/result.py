"""The answer for one device."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from runcast.hardware.price_list import Price
from runcast.runtimes.layout import Layout
from runcast.runtimes.peak import Memory
from runcast.runtimes.recipe import Recipe


@dataclass(frozen=True)
class OperatorDifference:
    """The kernels of one shape in a step, as they were predicted and as a trace has them."""

    operator: str
    device: str  # the trace's
    predicted_seconds: float
    measured_seconds: float
    launches: float | None = None


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What one step of a workload costs on a device. If it cannot run there, `error` says why and the rest is None.

    A step is a forward pass, an optimizer step with the passes that it accumulates, or a whole `generate()` call.
    Memory is that of one device; rates and costs are those of all of them.
    """

    device: str
    engine: str
    batch: int | None = None  # of each replica
    layout: Layout = field(default_factory=Layout)  # its fields, such as `tp`, read as the prediction's own
    recipe: Recipe = field(default_factory=Recipe)
    error: str | None = None

    seconds: float | None = None
    low_seconds: float | None = None  # the 80% interval
    high_seconds: float | None = None
    prefill_seconds: float | None = None  # up to the first token, with the encoder
    decode_step_seconds: float | None = None  # the mean over the later tokens
    samples_per_second: float | None = None
    tokens_per_second: float | None = None  # generated tokens when generating, else input tokens without padding
    bound: str | None = None  # the largest of `bound_seconds`
    bound_seconds: Mapping[str, float] = field(default_factory=dict)  # compute, memory, link and host; sums to seconds
    # In training: forward, backward, optimizer, the communication that nothing hides, and a pipeline's bubble.
    phase_seconds: Mapping[str, float] = field(default_factory=dict)
    mfu: float | None = None  # the model's own FLOPs, without recomputation, as a share of the devices' peak
    # Device time of the costliest modules, without their children. Repeated blocks are summed under a "*".
    module_seconds: Mapping[str, float] = field(default_factory=dict)

    peak_memory_bytes: int | None = None
    memory: Memory | None = None  # the parts of the peak
    reserved_memory_bytes: int | None = None  # in training on a GPU: what PyTorch's allocator takes to serve it
    headroom_bytes: int | None = None  # what `fits` leaves free for the runtime
    device_memory_bytes: int | None = None
    fits: bool | None = None

    price_per_hour: float | None = None  # of one device; costs are in its currency
    price_basis: str | None = None  # the user's own, or a provider and a date
    rental: Price | None = field(default=None, repr=False)  # all that is known of that price; it is not in the JSON
    cost_per_million_tokens: float | None = None
    cost_per_million_samples: float | None = None
    job_hours: float | None = None
    job_cost: float | None = None

    differences: tuple[OperatorDifference, ...] = ()  # the largest, from the trace that corrected it; then the sums
    basis: str | None = None  # what the time rests on
    notes: tuple[str, ...] = ()  # what was assumed, and what no measurement backs

    @property
    def currency(self) -> str | None:
        """Of its price and costs, such as "USD"."""
        return self.rental.currency if self.rental else None

    @property
    def tp(self) -> int:
        return self.layout.tp

    @property
    def cp(self) -> int:
        return self.layout.cp

    @property
    def dp(self) -> int:
        return self.layout.dp

    @property
    def pp(self) -> int:
        return self.layout.pp

    @property
    def ep(self) -> int:
        return self.layout.ep

    @property
    def virtual_stages(self) -> int:
        return self.layout.virtual_stages

    @property
    def shard(self) -> str:
        return self.layout.shard

    @property
    def shard_group(self) -> int | None:
        return self.layout.shard_group

    @property
    def accumulate(self) -> int:
        return self.layout.accumulate

    def to_dict(self) -> dict[str, Any]:
        """JSON data, under the same names."""
        data = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        layout: Any = data.pop("layout")
        del data["rental"]
        head = {name: data[name] for name in ("device", "engine", "batch")}
        return head | layout | data | {"currency": self.currency}


def price_fields(rental: Price) -> dict[str, Any]:
    """Those of a `Prediction`."""
    return {"price_per_hour": rental.per_hour, "price_basis": rental.basis, "rental": rental}
