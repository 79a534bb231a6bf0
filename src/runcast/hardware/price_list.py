"""The dated list of on-demand prices: the one that ships, and the one that `runcast prices update` saved."""

import csv
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from runcast.base.errors import RuncastError
from runcast.base.files.documents import check_format, read_json, validated
from runcast.base.files.home import home
from runcast.base.files.writing import write_text
from runcast.base.units import DOLLARS

FORMAT, VERSION = "runcast-prices", 1

_CLUSTER_NODES = (2, 4, 8)


@dataclass(frozen=True, slots=True, kw_only=True)
class Price:
    """What one device costs for an hour. A price of the user's own has no provider and no date."""

    device: str
    per_hour: float
    node_sizes: tuple[int, ...] = ()  # devices in the machines on offer, ascending; empty: any number
    provider: str | None = None
    date: str | None = None
    providers: int = 0  # how many providers it is the median of
    lowest_per_hour: float | None = None
    highest_per_hour: float | None = None
    source: str | None = None
    currency: str = DOLLARS

    @property
    def basis(self) -> str:
        if self.provider is None:
            return "your price"
        among = f", the median of {self.providers} providers" if self.providers > 1 else ""
        return f"US dollars on demand at {self.provider}{among}, on {self.date}"

    def rented(self, devices: int) -> int:
        """How many devices are paid for to have `devices`: the smallest machine that holds them, or whole machines.

        Clusters are made of machines of 8, 4 or 2, also where a provider has one of 10.
        """
        if not self.node_sizes:
            return devices
        if devices <= self.node_sizes[-1]:
            return next(size for size in self.node_sizes if size >= devices)
        node = max((size for size in self.node_sizes if size in _CLUSTER_NODES), default=self.node_sizes[-1])
        return math.ceil(devices / node) * node


class Offer(NamedTuple):
    """One machine at one provider."""

    device: str
    provider: str
    devices: int
    per_device_hour: float


def typical_prices(offers: Iterable[Offer], date: str, source: str) -> list[Price]:
    """Prices each device at the median over the providers of its smallest machine, each at its cheapest.

    The median is a price that one provider asks. The lowest of all is often sold out, and would decide every plan.
    """
    by_device: dict[str, list[Offer]] = defaultdict(list)
    for offer in sorted(offers, key=lambda offer: offer.per_device_hour):
        by_device[offer.device].append(offer)
    prices = []
    for device, found in by_device.items():
        sizes = sorted({offer.devices for offer in found})
        cheapest: dict[str, float] = {}
        for offer in found:
            if offer.devices == sizes[0]:
                cheapest.setdefault(offer.provider, round(offer.per_device_hour, 3))
        provider = list(cheapest)[(len(cheapest) - 1) // 2]
        prices.append(
            Price(
                device=device,
                per_hour=cheapest[provider],
                node_sizes=tuple(sizes),
                provider=provider,
                date=date,
                providers=len(cheapest),
                lowest_per_hour=min(cheapest.values()),
                highest_per_hour=max(cheapest.values()),
                source=source,
            )
        )
    return prices


def listed_prices() -> dict[str, Price]:
    """Gives each device's shipped price or its updated one, whichever is newer."""
    by_date = sorted([*_shipped(), *_updated()], key=lambda price: price.date or "")
    return {price.device: price for price in by_date}


def updated_path() -> Path:
    return home() / "prices.json"


def save_prices(prices: Iterable[Price]) -> None:
    """A device that `prices` lacks keeps its earlier price, with that one's date."""
    try:
        earlier = _updated()
    except RuncastError:  # an update is how a damaged list is replaced
        earlier = []
    merged = {price.device: asdict(price) for price in [*earlier, *prices]}
    write_text(updated_path(), json.dumps({"format": FORMAT, "version": VERSION, "prices": [*merged.values()]}) + "\n")


@cache
def _shipped() -> tuple[Price, ...]:
    with Path(__file__).with_name("price_list.csv").open(encoding="utf-8", newline="") as file:
        return tuple(
            Price(
                device=row["device"],
                per_hour=float(row["per_hour"]),
                node_sizes=tuple(map(int, row["node_sizes"].split())),
                provider=row["provider"],
                date=row["date"],
                providers=int(row["providers"]),
                lowest_per_hour=float(row["lowest"]),
                highest_per_hour=float(row["highest"]),
                source=row["source"],
            )
            for row in csv.DictReader(file)
        )


def _updated() -> list[Price]:
    if not (path := updated_path()).exists():
        return []
    document = read_json(path)
    check_format(document, path, name=FORMAT, version=VERSION)
    damaged = f"{path} is a damaged price list. Delete it, or run `runcast prices update`"
    prices = validated(list[Price], document.get("prices"), damaged)
    if not all(0 < price.per_hour < math.inf and min(price.node_sizes, default=1) > 0 for price in prices):
        raise RuncastError(f"{damaged}.")
    return prices
