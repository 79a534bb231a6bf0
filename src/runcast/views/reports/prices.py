"""The report of `runcast prices`."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from runcast.base.units import format_amount, format_money
from runcast.hardware.price_list import Price
from runcast.views.notes import dates_text
from runcast.views.report import Cells, Column, Report, table_of


def prices_report(prices: Iterable[Price]) -> Report:
    ordered = sorted(prices, key=lambda price: (-price.per_hour, price.device))
    cells: Cells[Price] = {
        "device": lambda price: price.device,
        ">price": lambda price: _money(price, price.per_hour),
        "provider": lambda price: price.provider or "your price",
        ">range": _range,
        "node": lambda price: ",".join(map(str, price.node_sizes)) or "any",
        Column("date", is_detail=True): lambda price: price.date or "",
    }
    return Report(
        verdict=_verdict(ordered),
        sections=[table_of(ordered, cells)],
        next_steps=["`runcast prices update` fetches today's prices. --price and --prices give your own."],
        notes=_source_notes([price for price in ordered if price.provider]),
        document=lambda: [asdict(price) | {"basis": price.basis} for price in ordered],
    )


def _verdict(dearest_first: Sequence[Price]) -> str:
    dearest, cheapest = dearest_first[0], dearest_first[-1]
    least = f"{_money(cheapest, cheapest.per_hour)} an hour"
    if len(dearest_first) == 1:
        return f"{cheapest.device} costs {least}."
    most = f"{_money(dearest, dearest.per_hour)} ({dearest.device})"
    return f"{len(dearest_first)} devices have a price, from {least} ({cheapest.device}) to {most}."


def _source_notes(listed: Sequence[Price]) -> list[str]:
    if not listed:
        return []
    sources = " and ".join(sorted({price.source or "" for price in listed}))
    return [
        f"Listed prices are the median provider's, in US dollars per GPU-hour on demand, "
        f"as of {dates_text(listed)}. From {sources}."
    ]


def _money(price: Price, amount: float) -> str:
    return format_money(amount, price.currency)


def _range(price: Price) -> str:
    if price.providers <= 1:
        return ""
    return f"{format_money(price.lowest_per_hour, price.currency)}-{format_amount(price.highest_per_hour)}"
