"""What sets one local engine apart from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from runcast.runtimes.local.setup import LocalSetup

NEWEST_ERA = "current"


class StartCommand(NamedTuple):
    text: str
    notes: tuple[str, ...] = ()


class CommandModel(NamedTuple):
    """How a command names the weights."""

    name: str
    quantize: str
    location: str | None = None  # of the user's own file or repository, if it has that quantisation
    is_on_hub: bool = False


@dataclass(frozen=True, kw_only=True)
class LocalEngine:
    # By the GPU's vendor, or "cpu": the backends that it has, with the usual one first.
    backends: Mapping[str, tuple[str, ...]] = field(hash=False)
    ubatch_size: int  # tokens of a prompt in one step, by default
    splits: bool  # layers or experts can stay on the host, or go to further GPUs
    era_of: Callable[[str | None, bool], str]  # the generation of a version's kernels, for a GPU or for a CPU
    command: Callable[[CommandModel, "LocalSetup", int], StartCommand]  # the last argument counts the model's layers
