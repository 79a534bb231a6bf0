"""Options on how a workload is run and paid for, which predict, run, simulate and plan share."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from runcast.base.errors import RuncastError


def _device_names(incomplete: str) -> list[str]:
    from runcast.hardware.catalogue import all_devices

    done, comma, last = incomplete.rpartition(",")
    return [done + comma + device.name for device in all_devices() if device.name.startswith(last)]


def devices_option(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="DEVICE[,...]", help=about, autocompletion=_device_names)
    return option


PriceFile = Annotated[Path | None, typer.Option("--prices", metavar="FILE", help="A CSV of device and price_per_hour.")]
Price = Annotated[list[str] | None, typer.Option(metavar="DEVICE=PRICE", help="The price of one device for an hour.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a report with charts.")]


def by_device(flag: str, values: Sequence[str], parse: Callable[[str], float], example: str) -> dict[str, float]:
    """Reads DEVICE=VALUE, given several times or joined by commas."""
    from runcast.hardware.catalogue import find_device

    result: dict[str, float] = {}
    for pair in (pair for value in values for pair in _pairs(value)):
        name, _, text = pair.partition("=")
        if not name.strip() or not text.strip():
            raise RuncastError(f'cannot read {flag} "{pair}". Write it like {flag} {example}.')
        device = find_device(name).name
        if result.setdefault(device, parse(text)) != parse(text):
            raise RuncastError(f"{flag} gives two values for {device}. Keep one.")
    return result


def _pairs(text: str) -> Iterator[str]:
    """Splits text into its DEVICE=VALUE pairs. A comma that no DEVICE= follows is a decimal comma."""
    first, *rest = text.split(",")
    for part in rest:
        if "=" in part:
            yield first
        first = part if "=" in part else f"{first},{part}"
    yield first


def prices_of(file: Path | None, flags: Sequence[str] | None) -> dict[str, float]:
    """The user's own prices, where --price overrides the file of --prices."""
    from runcast.hardware.own_prices import currencies_in, parse_price, read_prices

    prices = read_prices(file)
    for device, price in read_prices(by_device("--price", flags or (), parse_price, "h100-sxm=2.50")).items():
        prices[device] = price
        prices.node_sizes.pop(device, None)
    prices.hold_currency(*currencies_in(" ".join(flags or ())))
    return prices
