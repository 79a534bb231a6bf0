"""The runtime that a user's choices make."""

from dataclasses import replace
from functools import lru_cache
from typing import Annotated

from runcast.base.errors import RuncastError
from runcast.base.options import Typed, declared, one_of, option
from runcast.runtimes.catalogue import ENGINES, FRAMEWORKS, SERVERS
from runcast.runtimes.recipe import Recipe
from runcast.runtimes.runtime import Runtime
from runcast.runtimes.serving_facts import Release

_Version = Annotated[str, Typed("X.Y")]


@declared
class EngineChoice:
    engine: Annotated[str, *one_of(*ENGINES)] = option(
        "eager",
        "The software that runs the model. eager is plain PyTorch, compiled is torch.compile, and serving means vllm.",
    )
    engine_version: _Version | None = option(
        None,
        "The serving engine's version, such as 0.11.0, or llama.cpp's build, such as b7941. Default: the newest "
        "that runcast knows.",
    )

    def __post_init__(self) -> None:
        runtime = ENGINES[self.engine]
        if runtime.local:
            runtime.local.era_of(self.engine_version, False)
            return
        if self.engine_version and not runtime.server:
            raise RuncastError(f'engine_version is for a serving engine, and the engine is "{self.engine}".')
        Release.named(self.engine_version)


@declared
class ServerChoice:
    """The same options, among the engines that take a load."""

    engine: Annotated[str, *one_of(*SERVERS, "eager", "compiled")] = option(
        "vllm",
        "The software that serves the model. eager and compiled are plain PyTorch, for a model that does not "
        "generate. A model without text gets eager.",
    )
    engine_version: _Version | None = option(
        None, "The engine's version, such as 0.11.0. Default: the newest that runcast knows."
    )


@lru_cache(maxsize=256)
def runtime_for(engine: str = "eager", recipe: Recipe | None = None, shard: str = "none") -> Runtime:
    """The engine, under the recipe's framework and with the recipe's choices in place of the framework's own."""
    recipe = recipe or Recipe()
    runtime, framework = ENGINES[engine], FRAMEWORKS[recipe.framework]
    if recipe.framework != "pytorch":
        passes = (*runtime.passes, *framework.passes)
        runtime = replace(framework, passes=passes, compiled=runtime.compiled or framework.compiled)
    training = runtime.training
    # The ZeRO stages are DeepSpeed's, which always keeps master weights.
    uses_zero = shard.startswith("zero")
    if uses_zero and recipe.framework == "pytorch":
        training = FRAMEWORKS["deepspeed"].training
    if uses_zero or (shard == "fsdp" and training.master_shards):
        training = replace(training, master_weights=True)
    if recipe.liger:
        training = replace(training, fused_kernels=True, loss_kernel="chunked")
    if recipe.attention_library:
        training = replace(training, flash_attention=True)
    chosen = {name: value for name, value in vars(recipe).items() if value is not None}
    del chosen["framework"], chosen["liger"]
    return replace(runtime, training=replace(training, **chosen))
