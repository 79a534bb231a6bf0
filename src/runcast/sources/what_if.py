"""A quantisation that changes only how a trace is priced."""

from dataclasses import replace

from runcast.base.errors import RuncastError
from runcast.trace.trace import Trace


def with_weights_as(trace: Trace, quantize: str | None) -> Trace:
    """The same trace, as if its linear layers' weights were stored so. None leaves them as they are."""
    if quantize in (None, trace.options.quantize):
        return trace
    if replace(trace.options, quantize=quantize).is_qlora and trace.options.storage_dtype != "fp32":
        raise RuncastError(
            f"QLoRA keeps what it does not quantise in fp32, and the profile of {trace.name} has it in "
            f"{trace.options.dtype}. Give the model instead of its profile."
        )
    options = replace(trace.options, quantize=None if quantize == "none" else quantize)
    return replace(trace, options=options, measured=None)
