"""Which records a listing wants, and a record as a store holds it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runcast.base.errors import RuncastError
from runcast.results.benchmark_record import MAX_NAME_CHARACTERS, Record

STATUSES = ("ok", "failed", "invalid", "description")


def name_key(name: str) -> str:
    """ "ResNet-50" and "resnet50" are one name."""
    return re.sub(r"[\s_\-\x00-\x1f\ud800-\udfff]+", "", name.casefold())[:MAX_NAME_CHARACTERS]


def check_label(label: str | None) -> None:
    if label is not None and not (label.strip() and len(label) <= 200 and label.isprintable()):
        raise RuncastError("a label must be one line of 1 to 200 characters.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    """A model or device that is stored under that very name selects it alone; otherwise any name that contains it."""

    model: str | None = None
    device: str | None = None
    source: str | None = None
    mode: str | None = None
    dtype: str | None = None
    batch: int | None = None
    status: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        check_label(self.label)
        if self.status is not None and self.status.casefold() not in STATUSES:
            raise RuncastError(f'unknown status "{self.status}". Choose from {", ".join(STATUSES)}.')
        if self.batch is not None and not 1 <= self.batch < 2**31:
            raise RuncastError(f"batch must be a whole number of at least 1, not {self.batch}.")


@dataclass(frozen=True, slots=True)
class Entry:
    """A record with what the store knows about it. Only `record` ever leaves the machine."""

    record: Record
    position: int = 0  # rises with each record added
    labels: tuple[str, ...] = ()
    # What replay needs from this machine, such as the path of the model's file.
    local: Mapping[str, Any] = field(default_factory=dict)
    pulled_from: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {**self.record.to_dict(), "labels": list(self.labels)}
