"""The types of a source that is an MLX checkpoint. Telling them needs no torch."""

from runcast.sources.model import ModelSource
from runcast.sources.workloads.mlx_configs import mlx_mix, mlx_scheme
from runcast.sources.workloads.naming import Published
from runcast.trace.source import Source


def mlx_quantize_of(source: Source) -> str | None:
    """Such as "mlx-4bit", "mlx-4bit-g32" or "mlx-mxfp4". None for any other model, and for an unquantised one."""
    if not isinstance(source, ModelSource) or not isinstance(source.model, Published):
        return None
    scheme = mlx_scheme(source.model.figures)
    return mlx_mix(scheme) if scheme else None
