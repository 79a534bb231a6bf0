"""What the tracer is told beside the workload's options."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class ModelInputs(NamedTuple):
    args: Any = None
    kwargs: Mapping[str, Any] | None = None
    loss: Callable[[Any], Any] | str | None = None
    weight_free: bool | None = None
