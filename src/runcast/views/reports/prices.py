"""The report of `runcast prices`."""

from collections.abc import Iterable
from dataclasses import asdict

from runcast.hardware.price_list import Price
from runcast.views.report import Cells, Report, Section, Text, table_of


def prices_report(prices: Iterable[Price]) -> Report:
    ordered = sorted(prices, key=lambda price: (-price.per_hour, price.device))
    cells: Cells[Price] = {
        "device": lambda price: price.device,
        ">price": lambda price: f"{price.per_hour:.2f}",
        "provider": lambda price: price.provider or "your price",
        ">range": _range,
        "node": lambda price: ",".join(map(str, price.node_sizes)) or "any",
        "date": lambda price: price.date or "",
    }
    sections: list[Section] = [table_of(ordered, cells)]
    if sources := sorted({price.source for price in ordered if price.source}):
        lines = [
            "Listed prices are US dollars per GPU-hour, on demand: the median provider's.",
            f"From {' and '.join(sources)}.",
            "`runcast prices update` refreshes them. --price and --prices give your own.",
        ]
        sections.append(Text(lines=lines))
    return Report(sections=sections, document=lambda: [asdict(price) | {"basis": price.basis} for price in ordered])


def _range(price: Price) -> str:
    return f"{price.lowest_per_hour:.2f}-{price.highest_per_hour:.2f}" if price.providers > 1 else ""
