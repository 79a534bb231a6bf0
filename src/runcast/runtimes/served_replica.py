"""A served model, with all else that decides the kernels of its steps."""

from dataclasses import dataclass

from runcast.base.errors import RuncastError
from runcast.runtimes.layout import Layout
from runcast.runtimes.served_model import ServedModel
from runcast.runtimes.serving_facts import FASTEST_LIBRARIES, ExpertsLibraries
from runcast.runtimes.step_shape import Drafting


@dataclass(frozen=True)
class Serving:
    model: ServedModel
    layout: Layout  # of the replicas that step together
    cache_share: float = 1.0  # the size of the cache's type against the model's
    drafts: int = 0
    pads_decodes: bool = False  # in a step with prompts, each head of each request takes a whole block of queries
    experts_libraries: ExpertsLibraries = FASTEST_LIBRARIES
    copies_cache: bool = False  # in every step, since it has no pages
    attention_library: str = ""  # "triton" where the engine has no faster kernel for this model and GPU

    def __post_init__(self) -> None:
        model, layout = self.model, self.layout
        if self.redundant_experts and layout.ep > model.experts:
            raise RuncastError(f"ep={layout.ep} is more than the {model.experts} experts of {model.name}.")
        if self.redundant_experts and layout.dp_attention_size == 1:
            raise RuncastError(f"ep={layout.ep} does not divide the {model.experts} experts of {model.name}.")
        if layout.pp > len(model.blocks):
            raise RuncastError(f"pp={layout.pp} is more than the {len(model.blocks)} attention layers of {model.name}.")

    @property
    def redundant_experts(self) -> int:
        """Copies of some experts in each layer, so that every device has as many as the others."""
        return -self.model.experts % self.layout.ep

    @property
    def drafting(self) -> Drafting:
        return Drafting(self.drafts, len(self.model.blocks))
