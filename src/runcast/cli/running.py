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
        metavar="DEVICE",
        help="For llama.cpp: the CPU of the machine that holds the GPU. Default: a typical one.",
        autocompletion=_device_names,
    ),
]
Measured = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TRACE|DEVICE=TIME",
        help="Correct the prediction with a real run of this job: a torch.profiler trace, the time of a step "
        "such as l4=212ms, or llama-bench's JSON.",
    ),
]
PriceFile = Annotated[
    Path | None,
    typer.Option(
        "--prices", metavar="FILE", help="Your own prices, as a CSV file with the columns device and price_per_hour."
    ),
]
Price = Annotated[
    list[str] | None,
    typer.Option(
        metavar="DEVICE=PRICE",
        help="Your own price for one device and hour, such as h100-sxm=2.50. It is in US dollars "
        "unless it names a currency, as 2.30EUR does.",
    ),
]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the report to this HTML file, with charts.")
]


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
