"""What a campaign is given and what it gives back. Payloads and values are JSON data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Task = tuple[str, Any]  # a key that is the same on every run, and a payload
Failure = Literal["error", "out of memory", "crashed", "timed out"]


@dataclass(frozen=True, slots=True)
class Outcome:
    key: str
    value: Any = None
    failure: Failure | None = None
    detail: str = ""
    host: Mapping[str, Any] | None = None  # `Host.to_dict()` of the machine that ran the task, unless it was lost
    worker: str = ""  # a random tag that tells apart the processes of one host
