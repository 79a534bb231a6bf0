"""`runcast prices`"""

from collections.abc import Mapping

import typer

from runcast.cli import running
from runcast.cli.output_flags import Json, Verbose
from runcast.hardware.own_prices import all_prices
from runcast.hardware.price_list import Price, updated_path
from runcast.views.terminal.console import note
from runcast.views.terminal.render import print_report

command = typer.Typer(rich_markup_mode=None)


@command.callback(invoke_without_command=True)
def _list(
    context: typer.Context,
    price: running.Price = None,
    prices: running.PriceFile = None,
    verbose: Verbose = False,
    json: Json = False,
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
        _print(all_prices(context.obj[0]), json, verbose)


@command.command("update")
def _update(context: typer.Context, verbose: Verbose = False, json: Json = False) -> None:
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
    _print(all_prices(context.obj[0]), json or context.obj[1], verbose)


def _print(prices: Mapping[str, Price], json: bool, verbose: bool) -> None:
    from runcast.views.reports.prices import prices_report

    print_report(prices_report(prices.values()), as_json=json, verbose=verbose)
