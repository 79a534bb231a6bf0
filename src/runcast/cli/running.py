"""Options on how a workload is run and paid for, which predict, run, simulate and plan share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer


def _device_names(incomplete: str) -> list[str]:
    from runcast.hardware.catalogue import all_devices

    done, comma, last = incomplete.rpartition(",")
    return [done + comma + device.name for device in all_devices() if device.name.startswith(last)]


def devices_option(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="DEVICE[,...]", help=about, autocompletion=_device_names)
    return option


Host = Annotated[
    str | None,
    typer.Option(
        metavar="DEVICE", help="llama.cpp: the CPU beside the GPU. Default: a usual one.", autocompletion=_device_names
    ),
]
Measured = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TRACE|DEVICE=TIME",
        help="Correct by a torch.profiler trace of this job, by the time of its step, or by llama-bench's JSON.",
    ),
]
PriceFile = Annotated[Path | None, typer.Option("--prices", metavar="FILE", help="A CSV of device and price_per_hour.")]
Price = Annotated[list[str] | None, typer.Option(metavar="DEVICE=PRICE", help="The price of one device for an hour.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a report with charts.")]


def prices_of(file: Path | None, flags: Sequence[str] | None) -> dict[str, float]:
    """The user's own prices, where --price overrides the file of --prices."""
    from runcast.hardware.by_device import by_device
    from runcast.hardware.own_prices import currencies_in, parse_price, read_prices

    prices = read_prices(file)
    for device, price in read_prices(by_device("--price", flags or (), parse_price, "h100-sxm=2.50")).items():
        prices[device] = price
        prices.node_sizes.pop(device, None)
    prices.hold_currency(*currencies_in(" ".join(flags or ())))
    return prices
