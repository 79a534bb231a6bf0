"""Values that a user gives for each device, such as prices and measured times."""

from collections.abc import Callable, Iterator, Sequence

from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import find_device


def by_device(flag: str, values: Sequence[str], parse: Callable[[str], float], example: str) -> dict[str, float]:
    """Reads DEVICE=VALUE, given several times or joined by commas."""
    result: dict[str, float] = {}
    for pair in (pair for value in values for pair in _pairs(value)):
        name, _, text = pair.partition("=")
        if not name.strip() or not text.strip():
            raise RuncastError(f'cannot read {flag} "{pair}". Write it like {flag} {example}.')
        device = find_device(name).name
        if result.setdefault(device, parse(text)) != parse(text):
            raise RuncastError(f"{flag} gives two values for {device}. Keep one.")
    return result


def _pairs(text: str) -> Iterator[str]:
    """Splits text into its DEVICE=VALUE pairs. A comma that no DEVICE= follows is a decimal comma."""
    first, *rest = text.split(",")
    for part in rest:
        if "=" in part:
            yield first
        first = part if "=" in part else f"{first},{part}"
    yield first
