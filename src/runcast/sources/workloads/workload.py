"""A model, its inputs and what to do with them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from runcast.base.errors import RuncastError
from runcast.trace.trace import Checkpoint
from runcast.trace.workload_options import Options

Loss = Callable[[Any], torch.Tensor]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Repeat(NamedTuple):
    """Children of the root that the module calls once, where the workload calls them `times` times."""

    modules: tuple[str, ...]
    times: int


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    options: Options
    """Resolved: the batch, lengths and dtype that the module and inputs really have, where they can be told."""
    loss: Loss
    borrowed: bool = True
    """Whether the module or its weights are the caller's, so that running it must leave no trace."""
    notes: tuple[str, ...] = ()
    """What was assumed on the way, for the reports."""
    make_inputs: Callable[[Options], Inputs] | None = None
    formats: Mapping[str, str] = field(default_factory=dict)
    """Of the parameters that the published checkpoint stores quantised, by name."""
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    originals: Mapping[torch.Tensor, str] = field(default_factory=dict)
    """The caller's own parameters, which a loss may hold on to, and their names in `module`."""
    repeat: Repeat | None = None

    def at_batch(self, batch: int) -> "Workload":
        """The same module with inputs for another batch. A list of prompt lengths repeats or is cut."""
        if self.make_inputs is None:
            raise RuncastError(f"cannot tell which axis of {self.name}'s inputs is the batch.")
        seq = self.options.seq
        if isinstance(seq, tuple):
            seq = tuple(seq[request % len(seq)] for request in range(batch))
        options = replace(self.options, batch=batch, seq=seq)
        args, kwargs = self.make_inputs(options)
        return replace(self, args=args, kwargs=kwargs, options=options)


@contextmanager
def in_mode(module: nn.Module, mode: str) -> Iterator[None]:
    """Train or eval mode for the block. A module already in that mode keeps its parts' own, such as a frozen norm."""
    before = [(part, part.training) for part in module.modules()]
    try:
        if module.training != (mode == "train"):
            module.train(mode == "train")
        yield
    finally:
        for part, training in before:
            part.training = training
