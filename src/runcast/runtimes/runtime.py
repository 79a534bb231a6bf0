"""A runtime: the software that runs a model. It decides which kernels are launched, and what is held in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from runcast.runtimes.local_facts import LocalEngine
from runcast.runtimes.serving_facts import Server
from runcast.runtimes.training_facts import Trainer, TrainingFacts

if TYPE_CHECKING:
    from runcast.runtimes.context import Context
    from runcast.runtimes.graph import Graph

# It edits the graph in place, or does nothing if the job does not call for it.
LoweringPass = Callable[["Graph", "Context"], None]


class OwnPass(NamedTuple):
    """A pass that only some runtimes have, and the one that it runs directly after."""

    run: LoweringPass
    after: Callable[..., object]


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """The defaults are eager PyTorch's. Each file in `known/` lists its own under `RUNTIMES`."""

    name: str = "eager"  # as users type it
    passes: tuple[OwnPass, ...] = ()
    compiled: bool = False  # its kernels are launched by compiled code, and not one by one from Python
    training: TrainingFacts = TrainingFacts()  # noqa: RUF009
    trainer: Trainer | None = None  # makes it a choice of `framework`, and not of `engine`
    server: Server | None = None  # makes it an engine that can be simulated under load
    local: LocalEngine | None = None  # makes it an engine for people's own machines, with kernels of its own

    @property
    def framework(self) -> str:
        """The training framework, without its release."""
        return self.name.rstrip("-0123456789") if self.trainer else "pytorch"

    @property
    def traits(self) -> tuple[str, ...]:
        """The keys of its factors among the cost model's parameters. No framework has any of its own."""
        return () if self.framework == "pytorch" else ("trainer=any",)
