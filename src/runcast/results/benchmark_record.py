"""One benchmark result. All of it may be shared, and its id is a hash of all of it."""

import hashlib
import json
import statistics
from collections.abc import Mapping
from dataclasses import MISSING, field, fields
from datetime import UTC, datetime
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from runcast.base.errors import RuncastError
from runcast.base.files.documents import validated

MAX_NAME_CHARACTERS = 500
MAX_SAMPLES = 2_000_000
SHORT_ID = 12

# Computed from the content, and printed beside it.
DERIVED = (
    *("mode", "batch", "dtype"),
    *("median_seconds", "min_seconds", "mean_seconds", "p90_seconds", "samples_per_second"),
)


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and tools rewrite 2.0 as 2: that must not change an id."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _timestamp(text: str) -> str:
    moment = datetime.fromisoformat(text)
    if not 1970 <= moment.year < 9999:
        raise ValueError("the year is out of range")
    return (moment.astimezone(UTC) if moment.tzinfo else moment).isoformat()


Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS, pattern=r"^[^\x00-\x1f\x7f]*$")]
Text = Annotated[str, Field(max_length=4000)]
Figure = Annotated[float, Field(strict=True, ge=0, le=1e18)]
Data = Annotated[dict[str, Any], AfterValidator(_whole)]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid", allow_inf_nan=False))
class Record:
    """Fields at their default stay out of the hash, so a field added later changes no id."""

    source: Name
    model: Name
    device: Name
    # "description" is for an entry that describes hardware and times nothing.
    status: Literal["ok", "failed", "invalid", "description"]
    error: Text = ""
    timed: Text = ""
    source_id: Text = ""
    measured_at: Annotated[str, AfterValidator(_timestamp)] | None = None
    options: Data = field(default_factory=dict)
    choices: Data = field(default_factory=dict)
    host: Data = field(default_factory=dict)
    versions: dict[str, Text] = field(default_factory=dict)
    samples_seconds: Annotated[tuple[Figure, ...], Field(max_length=MAX_SAMPLES)] = ()
    # How many of the samples, in order, each process took. Empty if they are all from one.
    samples_per_process: tuple[Annotated[int, Field(strict=True, ge=1)], ...] = ()
    # Figures that the source gave, as opposed to those computed here from the samples.
    reported: dict[str, Figure] = field(default_factory=dict)
    layers: tuple[Data, ...] = ()
    details: Data = field(default_factory=dict)
    notes: tuple[Text, ...] = ()

    def __post_init__(self) -> None:
        if self.samples_per_process and sum(self.samples_per_process) != len(self.samples_seconds):
            raise ValueError("samples_per_process does not add up to the number of samples")
        if self.batch is not None and (type(self.batch) is not int or not 1 <= self.batch < 2**31):
            raise ValueError("options.batch is not a whole number of at least 1")
        for name, word in (("mode", self.mode), ("dtype", self.dtype), ("hardware_id", self.host.get("hardware_id"))):
            if word is not None and not (isinstance(word, str) and len(word) <= 64 and word.isprintable()):
                raise ValueError(f"{name} is not a short name")
        _ = self.id  # hashing refuses what JSON cannot hold

    @cached_property
    def id(self) -> str:
        return content_id(content(self))

    @property
    def mode(self) -> str | None:
        return self.options.get("mode")

    @property
    def batch(self) -> int | None:
        return self.options.get("batch")

    @property
    def dtype(self) -> str | None:
        return self.options.get("dtype")

    @cached_property
    def median_seconds(self) -> float | None:
        return self._statistic("median_seconds", statistics.median)

    @property
    def min_seconds(self) -> float | None:
        return self._statistic("min_seconds", min)

    @property
    def mean_seconds(self) -> float | None:
        return self._statistic("mean_seconds", statistics.fmean)

    @property
    def p90_seconds(self) -> float | None:
        return self._statistic("p90_seconds", lambda samples: sorted(samples)[int(0.9 * len(samples))])

    @property
    def samples_per_second(self) -> float | None:
        """Inputs served per second: the source's figure, else the batch over the median time."""
        if "samples_per_second" in self.reported:
            return self.reported["samples_per_second"]
        return self.batch / self.median_seconds if self.batch and (self.median_seconds or 0) > 1e-15 else None  # type: ignore[operator]

    @property
    def is_percentile(self) -> bool:
        """Whether its one time is a percentile that MLPerf published: the 90th for SingleStream, else the 99th."""
        return self.samples_seconds == (self.reported.get("published_seconds"),)

    def _statistic(self, name: str, compute: Any) -> float | None:
        if self.is_percentile and name != "median_seconds":
            is_it = (name, self.choices.get("scenario")) == ("p90_seconds", "SingleStream")
            return self.samples_seconds[0] if is_it else None
        return self.reported.get(name, compute(self.samples_seconds) if self.samples_seconds else None)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints: the id, the figures and the content."""
        names = ("id", *_DEFAULTS, *DERIVED)
        return {name: list(value) if isinstance(value := getattr(self, name), tuple) else value for name in names}


_DEFAULTS = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(Record)}


def content(record: Record) -> dict[str, Any]:
    return {name: value for name, default in _DEFAULTS.items() if (value := getattr(record, name)) != default}


def content_id(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def parse_record(values: Any) -> Record:
    """Reads a record from its content, or from what `--json` prints. An id that comes with it must be the right one."""
    if not isinstance(values, Mapping):
        raise RuncastError("a result must be a JSON object.")
    record = validated(Record, {k: v for k, v in values.items() if k not in ("id", "labels", *DERIVED)})
    if values.get("id", record.id) != record.id:
        raise RuncastError("its content does not match its id, so it was edited. Remove the id to accept the edit.")
    return record


def process_samples(record: Record) -> list[tuple[float, ...]]:
    """The samples, split by the process that took them."""
    if not record.samples_per_process:
        return [record.samples_seconds] if record.samples_seconds else []
    ends = accumulate(record.samples_per_process, initial=0)
    return [record.samples_seconds[start:end] for start, end in pairwise(ends)]


def process_minima(record: Record) -> list[float]:
    """Each process's fastest sample. A result with statistics but no samples counts as one process."""
    stated = [seconds for seconds in (record.min_seconds, record.median_seconds) if seconds is not None]
    return [min(samples) for samples in process_samples(record)] or stated[:1]


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested objects as dotted names. A list of plain values stays whole."""
    if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {prefix: value}
    nested = (flatten(item, f"{prefix}.{key}" if prefix else str(key)) for key, item in value.items())
    return {name: leaf for part in nested for name, leaf in part.items()}
