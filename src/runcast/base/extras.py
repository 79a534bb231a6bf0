"""Optional dependencies."""

import os
from importlib.util import find_spec

from runcast.base.errors import RuncastError

MODULES = {
    "vision": ("timm",),
    "onnx": ("onnxruntime", "onnxscript"),
    "openvino": ("openvino", "onnxscript"),
    "opencl": ("pyopencl",),
    "blocks": ("iced_x86", "elftools", "google.protobuf", "google_crc32c", "safetensors"),
    "serve": ("fastapi", "limits", "uvicorn", "psycopg"),
    "prices": ("gpuhunt",),
    "diffusion": ("diffusers",),
    "cluster": ("distributed",),
}


def is_installed(extra: str) -> bool:
    """Whether the extra's packages are present. None of them is imported."""
    try:
        return all(find_spec(module) is not None for module in MODULES[extra])
    except ModuleNotFoundError:  # the parent of a dotted name is absent
        return False


def require(extra: str, purpose: str) -> None:
    """Call before importing an extra's packages."""
    if not is_installed(extra):
        raise RuncastError(
            f'{purpose} needs the "{extra}" extra. Install runcast again as you did, with [{extra}] after its name. '
            f'In a clone, that is: pip install ".[{extra}]"'
        )
    if extra == "onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
