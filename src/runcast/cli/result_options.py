"""Options that `bench`, `results` and `serve` share."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from runcast.cli.flags import Command, declare_flags

Store = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|URL",
        help="The store of results: an SQLite file or a postgresql:// URL. Default: RUNCAST_STORE, or your own.",
    ),
]
Label = Annotated[str | None, typer.Option(metavar="TEXT", help="Name these results, for filters and for compare.")]

Processes = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="How many fresh processes time each record. Default: 5, and up to 10 if they disagree."
    ),
]
SampleTime = Annotated[str, typer.Option("--time", metavar="TIME", help="How long each process takes samples.")]
Timeout = Annotated[str, typer.Option(metavar="TIME", help="A process that takes longer counts as failed.")]
TorchDevice = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="torch's device to run on, such as cpu, cuda:1 or mps. Default: the accelerator, if there is one.",
    ),
]

_FILTERS = {
    "model": "Only this model. Part of a name also works.",
    "device": "Only this device. Part of a name also works.",
    "source": "Only from runcast, ck, mlperf, cm, pytest-benchmark or google-benchmark.",
    "mode": "Only forward, train or generate.",
    "dtype": "Only this dtype.",
    "batch": "Only this batch size.",
    "status": "Only ok, failed, invalid or description.",
    "label": "Only those with this label.",
}


def with_filters(*, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command the filter flags. Its parameter `wanted` gets them as a `Filter`."""
    names = [name for name in _FILTERS if name not in without]

    def flag(name: str) -> Any:
        option = typer.Option(metavar="N" if name == "batch" else "NAME", help=_FILTERS[name])
        return Annotated[int | None, option] if name == "batch" else Annotated[str | None, option]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def filtered(**values: Any) -> None:
            from runcast.results.selection import Filter

            wanted = Filter(**{name: values.pop(name) for name in names})
            command(**values, wanted=wanted)

        declare_flags(filtered, "wanted", {name: flag(name) for name in names})
        return filtered

    return decorate
