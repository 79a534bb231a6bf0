"""Progress on long work: on stderr, and only once the command line has asked for it."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

shown: ContextVar[bool] = ContextVar("progress_shown", default=False)

_LOG_INTERVAL_SECONDS = 10


@contextmanager
def progress(label: str, total: int | None = None, *, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields `advance(count)`. A terminal gets a bar; a log gets a line now and then. Both estimate the time left."""
    if not shown.get():
        yield lambda count: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        counters = (MofNCompleteColumn(), TimeRemainingColumn()) if total is not None else ()
        columns = (TextColumn("{task.description}", markup=False), BarColumn(), *counters)
        # Redrawing seldom keeps the bar's thread out of the measurements that it reports on.
        with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda count: bar.advance(task, count)
    else:
        yield _log_lines(label, total, done)


def _log_lines(label: str, total: int | None, done: int) -> Callable[[int], None]:
    last_line = time.monotonic()
    first: tuple[float, int] | None = None  # the rate counts from here, since the first result waits for start-up

    def advance(count: int) -> None:
        nonlocal done, first, last_line
        done += count
        now = time.monotonic()
        if first is None:
            first = (now, done)
        start, done_then = first
        if now - last_line < _LOG_INTERVAL_SECONDS:
            return
        last_line = now
        line = f"{label}: {done}" if total is None else f"{label}: {done}/{total}"
        if total is not None and done_then < done < total:
            line += f", about {timedelta(seconds=round((now - start) / (done - done_then) * (total - done)))} left"
        print(line, file=sys.stderr, flush=True)

    return advance
