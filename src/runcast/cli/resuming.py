"""What to say when a campaign of measurements is interrupted."""

from collections.abc import Iterator
from contextlib import contextmanager

from runcast.views.terminal.console import note


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Interrupted. What was measured is kept: run the same command again to resume.")
        raise
