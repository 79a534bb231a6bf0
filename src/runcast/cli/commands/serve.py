"""`runcast serve`."""

import signal
import socket
import sys
from contextlib import closing
from typing import Annotated

import typer

from runcast.base import extras
from runcast.base.errors import RuncastError
from runcast.cli.result_options import Store
from runcast.views.terminal.console import note


def command(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 opens it to other machines, and needs --store.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8000,
    store: Store = None,
) -> None:
    """Serve pages that predict, plan and simulate, and the store with its API.

    Your own store is served to this machine only. Whoever can reach a --store may read it; writing needs a token.

    \b
    Examples:
      runcast serve
      runcast serve --host 0.0.0.0 --store postgresql://runcast@localhost/pool
    """
    extras.require("serve", "`runcast serve`")
    import uvicorn

    from runcast.results.location import is_personal
    from runcast.results.remote import is_loopback
    from runcast.results.store.database import Database
    from runcast.web.answer_queue import AnswerQueue
    from runcast.web.app import create_app

    personal = is_personal(store)
    if personal and not is_loopback(host):
        raise RuncastError(
            f'--host "{host}" would show your own records to other machines. Give the pool a store of its own, '
            "such as --store pool.db, and push to it what you mean to share."
        )
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise RuncastError(
            f"cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error
    with listener, Database(store) as database, closing(AnswerQueue(personal=personal)) as answers:
        app = create_app(database, answers, personal=personal, own_devices=is_loopback(host))
        note(f"Serving {database.name} at http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}")
        # uvicorn raises the signal again once it has stopped, which by default would leave the scratch folder behind.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
