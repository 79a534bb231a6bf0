"""Libraries whose work runcast cannot follow. A script that starts one ends with a message that names it."""

from typing import Any, NoReturn

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.patching import around, on_import

# Module, the class in it if any, the function, and what a script that calls it needs.
_REFUSED = (
    ("vllm.entrypoints.llm", "LLM", "__init__", "vLLM. `runcast simulate` prices that"),
    ("torch.optim.lbfgs", "LBFGS", "step", "L-BFGS, where the real losses decide how many passes a step takes"),
    ("horovod.torch", "", "init", "Horovod"),
    ("ray", "", "init", "Ray's workers"),
    ("torch.utils.cpp_extension", "", "load", "a C++ or CUDA extension that is built as it runs"),
    ("torch.utils.cpp_extension", "", "load_inline", "a C++ or CUDA extension that is built as it runs"),
    ("transformer_engine.pytorch.module.base", "TransformerEngineBaseModule", "__init__", "Transformer Engine"),
)


def refuse_engines(gpu: EmulatedGpu) -> None:
    def refuser(owner: str, function: str, need: str) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            gpu.refuse(need)

        return lambda module: around(getattr(module, owner) if owner else module, function)(refuse)

    for name, *rest in _REFUSED:
        on_import(name)(refuser(*rest))
