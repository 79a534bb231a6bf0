"""Everything that a prediction is asked, besides the workload and the device."""

from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from typing import Annotated, Any

from runcast.base.errors import RuncastError
from runcast.base.options import Amount, Size, amount, checked, declared, group, option
from runcast.hardware.catalogue import find_device
from runcast.hardware.cluster import Wiring
from runcast.hardware.device import Device
from runcast.hardware.own_prices import all_prices, read_prices
from runcast.hardware.price_list import Price
from runcast.runtimes.setup import Setup
from runcast.step.costs.cost_model import CostModel
from runcast.step.costs.datasheet.parameters import Parameters, training_traits
from runcast.step.costs.pricing import cost_model_for
from runcast.trace.workload_options import Options


def _times(name: str, value: Any) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise RuncastError(f'{name} must map devices to times, such as {{"rtx-3090": 0.212}}.')
    return {find_device(key).name: amount(f"the time measured on {key}", seconds) for key, seconds in value.items()}


def _keyword(default: Any = None) -> Any:
    """An option whose flags the command declares itself, since they do not map onto it one to one."""
    return field(default=default, metadata={"about": None})


@declared
class Question:
    setup: Setup = group(Setup)
    wiring: Wiring = group(Wiring)
    clock_mhz: Amount | None = option(None, "A locked or throttled clock, in MHz.")
    tokens: Size | None = option(None, "Also give hours and cost for a job of this size: 300M.")
    samples: Size | None = option(None, "The same for a job counted in samples: 1.2M.")
    # By device. None uses the profile's own measurements, if it has any.
    measured_seconds: Annotated[Mapping[str, float], checked(_times)] | None = _keyword()
    prices: Annotated[Mapping[str, float], checked(lambda _, value: read_prices(value))] | None = _keyword()
    parameters: Annotated[Parameters, checked(lambda _, value: value)] | None = None  # in place of the default ones

    def __post_init__(self) -> None:
        if self.tokens and self.samples:
            raise RuncastError("a job is sized by tokens or by samples. Give one of them.")

    def cost_model(self, device: Device, options: Options | None = None) -> CostModel:
        setup, traits = self.setup, tuple[str, ...]()
        at_scale = setup.layout.devices > 1 or setup.recipe.framework != "pytorch"
        if options and options.mode == "train" and (at_scale or options.lengths):
            traits = setup.recipe.traits + training_traits(device)
        return cost_model_for(device, self.wiring, self.clock_mhz, self.parameters, traits)

    @cached_property
    def known_prices(self) -> dict[str, Price]:
        """The user's own, and the listed ones of other devices."""
        return all_prices(self.prices)

    def price_of(self, device: str) -> float | None:
        return price.per_hour if (price := self.known_prices.get(device)) else None
