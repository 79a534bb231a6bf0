"""How a workload is run: the engine, the parallel layout and the kind of device."""

from typing import Annotated

from runcast.base.errors import RuncastError
from runcast.base.options import declared, group, one_of, option
from runcast.runtimes.layout import Layout
from runcast.runtimes.recipe import Recipe
from runcast.trace.workload_options import Options

_FOR_TRAINING = ("accumulate", "shard", "virtual_stages")


@declared
class Setup:
    engine: Annotated[str, *one_of("eager", "compiled", "serving")] = option(
        "eager", "compiled is torch.compile, and serving is an engine such as vLLM."
    )
    layout: Layout = group(Layout)
    recipe: Recipe = group(Recipe)
    # Set from the device.
    node_devices: int = 8
    cpu: bool = False
    threads: int = 1  # of a CPU
    avx512: bool = False
    lacks: frozenset[str] = frozenset()  # of the 8-bit and 4-bit types, those that it has no arithmetic for

    def check(self, options: Options) -> None:
        if options.mode == "train":
            if self.engine == "serving":
                raise RuncastError('a serving engine does not train. Choose the engine "eager" or "compiled".')
            if options.quantize not in (None, "none", "fp8") and not options.lora_rank:
                raise RuncastError(f"{options.quantize} weights cannot be trained. Add lora_rank to train adapters.")
        elif chosen := self.recipe.words() or [
            name for name in _FOR_TRAINING if getattr(self.layout, name) != getattr(Layout, name)
        ]:
            raise RuncastError(f'{chosen[0]} needs mode "train", but the mode is "{options.mode}".')
