"""`runcast prices`"""

from collections.abc import Mapping
from dataclasses import asdict

import typer

from runcast.cli import running
from runcast.cli.output_flags import Json
from runcast.hardware.own_prices import all_prices
from runcast.hardware.price_list import Price, updated_path
from runcast.views.terminal.console import note, plain, show, show_json, table

command = typer.Typer(rich_markup_mode=None)


@command.callback(invoke_without_command=True)
def _list(
    context: typer.Context, price: running.Price = None, prices: running.PriceFile = None, json: Json = False
) -> None:
    """Show what each GPU costs for an hour, or update the prices.

    \b
    Examples:
      runcast prices
      runcast prices --price h100-sxm=2.50
      runcast prices update
    """
    context.obj = (running.prices_of(prices, price), json)
    if context.invoked_subcommand is None:
        _print(all_prices(context.obj[0]), json)


@command.command("update")
def _update(context: typer.Context, json: Json = False) -> None:
    """Fetch today's on-demand prices through gpuhunt, and use them from now on.

    \b
    Example:
      runcast prices update
    """
    from runcast.hardware.price_update import update_prices

    update = update_prices()
    note(f"Saved the prices of {len(update.prices)} devices in {updated_path()}. The others keep their earlier ones.")
    if update.unreached:
        note(f"Not reached: {', '.join(update.unreached)}.")
    if update.unknown:
        note(f"Left out, as not in the catalogue: {', '.join(update.unknown)}.")
    _print(all_prices(context.obj[0]), json or context.obj[1])


def _print(prices: Mapping[str, Price], json: bool) -> None:
    ordered = sorted(prices.values(), key=lambda price: (-price.per_hour, price.device))
    if json:
        show_json([asdict(price) | {"basis": price.basis} for price in ordered])
        return
    rows = table("device", ">price", "provider", ">range", "node", "date")
    for price in ordered:
        rows.add_row(
            plain(price.device),
            f"{price.per_hour:.2f}",
            plain(price.provider or "your price"),
            f"{price.lowest_per_hour:.2f}-{price.highest_per_hour:.2f}" if price.providers > 1 else "",
            ",".join(map(str, price.node_sizes)) or "any",
            plain(price.date or ""),
        )
    show(rows)
    if sources := sorted({price.source for price in ordered if price.source}):
        show(
            "",
            "Listed prices are US dollars per GPU-hour, on demand: the median provider's.",
            f"From {' and '.join(sources)}.",
            "`runcast prices update` refreshes them. --price and --prices give your own.",
        )
