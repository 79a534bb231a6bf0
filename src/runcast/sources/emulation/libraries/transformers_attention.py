"""transformers' flash attention, which runs its own code down to the stand-in for flash-attn."""

import sys
from typing import Any

from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.libraries.hub_kernels import flash_attention_module, flash_version
from runcast.sources.emulation.libraries.stand_in_modules import is_asked_by
from runcast.sources.emulation.patching import around, on_import
from runcast.sources.emulation.user_code import UserCode

_INTERFACE = "flash_attn_interface"


def stand_in_for_flash_implementations(gpu: EmulatedGpu, code: UserCode) -> None:
    @on_import("transformers.utils.import_utils")
    def offer(module: Any) -> None:
        @around(module, "is_flash_attn_2_available")
        def is_available(original: Any, *args: Any, **kwargs: Any) -> bool:
            return is_asked_by(code) or original(*args, **kwargs)

    @on_import("transformers.modeling_utils")
    def choose(module: Any) -> None:
        @around(module.PreTrainedModel, "_check_and_adjust_attn_implementation")
        def adjust(original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
            if not (version := flash_version(str(attn_implementation))):
                return original(model, attn_implementation, *args, **kwargs)
            if model._supports_flash_attn and model._can_set_attn_implementation():
                return f"flash_attention_{version}"
            # It has flash attention of its own making, which imports the real package.
            gpu.note(f"{attn_implementation} is priced as torch's fused attention, which also works through padding.")
            return original(model, "sdpa", *args, **kwargs)

    @on_import("transformers.modeling_flash_attention_utils")
    def load(module: Any) -> None:
        @around(module, "_lazy_imports")
        def functions(original: Any, implementation: Any, *args: Any, **kwargs: Any) -> Any:
            """For version 3, transformers imports only the attention itself, and pads with functions of its own."""
            before = sys.modules.pop(_INTERFACE, None)
            sys.modules[_INTERFACE] = flash_attention_module(gpu, flash_version(str(implementation)) or 2)
            try:
                return original("flash_attention_3", *args, **kwargs)
            finally:
                del sys.modules[_INTERFACE]
                if before is not None:
                    sys.modules[_INTERFACE] = before
