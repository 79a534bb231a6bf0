"""`runcast results push`, `pull`, `retract` and `token`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from runcast.base.errors import RuncastError
from runcast.cli.output_flags import Json
from runcast.cli.result_options import Store, with_filters
from runcast.views.terminal.console import note, show, show_json

if TYPE_CHECKING:
    from runcast.results.remote import Pool
    from runcast.results.selection import Filter

Server = Annotated[str, typer.Argument(metavar="URL", help="The address of a `runcast serve`.")]
Token = Annotated[
    str | None, typer.Option("--token", envvar="RUNCAST_TOKEN", metavar="TOKEN", help="From the server's owner.")
]
Holder = Annotated[str, typer.Argument(metavar="NAME", help="Who holds the token. Only the server's owner sees it.")]

token_command = typer.Typer(no_args_is_help=True, help="Manage who may write to the store that you serve.")


def _writable(url: str, token: str | None) -> "Pool":
    from runcast.results.remote import Pool

    if token is None:
        raise RuncastError("writing needs a token from the server's owner. Set RUNCAST_TOKEN, or pass --token.")
    return Pool(url, token)


@with_filters()
def push(
    wanted: "Filter",
    url: Server,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Only these records.")] = None,
    calibrated: Annotated[
        str | None,
        typer.Option(metavar="DEVICE", help="Push this device of yours, such as local, in place of records."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="What others will call that device.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print exactly what would be sent, and stop.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before sending.")] = False,
    allow_personal: Annotated[
        bool, typer.Option("--allow-personal", help="Send even what seems to hold a path, or your user or host name.")
    ] = False,
    token: Token = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Send your records, or a calibrated device, to a server. Shows what will leave this machine, and asks first.

    \b
    Examples:
      runcast results push https://pool.example.org --source runcast
      runcast results push https://pool.example.org --calibrated local --name lab
    """
    from runcast.results import sharing
    from runcast.views.terminal.push_view import show_outgoing

    outgoing = sharing.outgoing(store, wanted, ids or [], calibrated, name)
    if dry_run:
        show_json(outgoing.document())
        return
    if not allow_personal:
        outgoing.check_impersonal()
    pool = _writable(url, token)
    show_outgoing(outgoing, pool.url)
    if not yes:
        if not sys.stdin.isatty():
            raise RuncastError("nothing was sent. To send this without being asked, pass --yes.")
        typer.confirm("Send it?", abort=True, err=True)
    if outgoing.device is not None:
        receipt = {"id": pool.push_device(outgoing.device), "name": outgoing.device["name"]}
        summary = f"Shared the device {receipt['name']}, with the id {receipt['id']}."
    else:
        receipt = dict(pool.push(outgoing.records))
        summary = f"The server added {receipt['added']:,} results, and already had {receipt['known']:,}."
        if receipt["retracted"]:
            summary += f" It refused {receipt['retracted']:,} that their uploader has retracted."
    show_json(receipt) if as_json else show(summary)


@with_filters(without=("label",))
def pull(
    wanted: "Filter",
    url: Server,
    devices: Annotated[bool, typer.Option(help="Also add the devices shared there.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace your devices of the same names.")] = False,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Fetch a server's records and shared devices, and drop the copies of records that were retracted there.

    \b
    Examples:
      runcast results pull https://pool.example.org --model resnet-50
      runcast predict gpt2 --on lab-epyc
    """
    from runcast.results import sharing
    from runcast.results.remote import Pool

    pulled = sharing.pull(Pool(url), store, wanted, devices=devices, overwrite=overwrite)
    if as_json:
        show_json(vars(pulled))
    else:
        show(f"Added {pulled.added:,} results; {pulled.known:,} were already stored.")
        if pulled.removed:
            show(f"Removed {pulled.removed:,} that were retracted.")
        show(*(f"Added the device {device}." for device in pulled.devices))
    for fault in pulled.faults:
        note(f"error: {fault}")
    if pulled.faults:
        raise typer.Exit(2)


def retract(
    url: Server,
    id: Annotated[str, typer.Argument(metavar="ID", help="The id of a record or device that you pushed.")],
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Take back what you pushed. Your own copy stays.

    \b
    Example:
      runcast results retract https://pool.example.org 3fa29c7be105
    """
    whole = _writable(url, token).retract(id.strip().lower())
    show_json({"id": whole}) if as_json else show(f"Retracted {whole}.")


@token_command.command("create")
def create_token(name: Holder, store: Store = None, as_json: Json = False) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again.

    \b
    Example:
      runcast results token create ci
    """
    from runcast.results.store import tokens
    from runcast.results.store.database import Database

    with Database(store) as database:
        token = tokens.create_token(database, name)
    show_json({"name": name, "token": token}) if as_json else print(token)


@token_command.command("revoke")
def revoke_token(name: Holder, store: Store = None, as_json: Json = False) -> None:
    """Stop a token from working. What it uploaded stays.

    \b
    Example:
      runcast results token revoke ci
    """
    from runcast.results.store import tokens
    from runcast.results.store.database import Database

    with Database(store) as database:
        tokens.revoke_token(database, name)
    show_json({"name": name, "revoked": True}) if as_json else note(f"Revoked the token of {name}.")


@token_command.command("list")
def list_tokens(store: Store = None, as_json: Json = False) -> None:
    """List who holds a token.

    \b
    Example:
      runcast results token list
    """
    from runcast.results.store import tokens
    from runcast.results.store.database import Database

    with Database(store) as database:
        holders = tokens.list_tokens(database)
    if as_json:
        show_json([{"name": name, "revoked": revoked} for name, revoked in holders])
    else:
        show(*[f"{name} (revoked)" if revoked else name for name, revoked in holders] or ["No tokens."])
