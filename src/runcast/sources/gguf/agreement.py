"""Whether the model that was built from a header is the one whose tensors the file holds."""

import re
from collections import Counter
from collections.abc import Iterable
from math import prod

from gguf import MODEL_TENSOR, Keys

from runcast.base.errors import RuncastError
from runcast.base.units import format_bytes
from runcast.sources.gguf.contents import Contents, layer_of
from runcast.trace.stored_weights import StoredTensor
from runcast.trace.trace import Parameter

MAX_DIFFERENCE = 0.005  # of the file's weights; a smaller one gets a note

_IN_LAYER = re.compile(r"\.(?:layers|h)\.(\d+)\.")


def idle_tensors(file: Contents) -> list[StoredTensor]:
    """Those that take no part in generating text."""
    spare = []
    first_sharing = file.layers - file.size(Keys.Attention.SHARED_KV_LAYERS, 0)
    for layer in range(file.layers):
        if layer >= first_sharing:  # it reads an earlier layer's cache, and some files keep its own projections
            spare += [file.find(MODEL_TENSOR.ATTN_K, layer), file.find(MODEL_TENSOR.ATTN_V, layer)]
        if file.find(MODEL_TENSOR.ATTN_K_B, layer):  # some files hold latent attention's matrix both whole and split
            spare.append(file.find(MODEL_TENSOR.ATTN_KV_B, layer))
    return [*file.draft_tensors, *file.encoder_tensors, *filter(None, spare)]


def notes_on_idle_parts(file: Contents) -> list[str]:
    parts = {
        "layers for multi-token prediction": file.draft_tensors,
        "encoders of images or sound": file.encoder_tensors,
    }
    return [
        f"The file holds {format_bytes(sum(tensor.size_bytes for tensor in tensors))} of {what}, which are not run."
        for what, tensors in parts.items()
        if tensors
    ]


def check_agreement(file: Contents, parameters: Iterable[Parameter]) -> list[str]:
    """Compares the weights in matrices, layer by layer. Gives a note on a small difference, and refuses a large one.

    A converter fuses, splits and transposes matrices, so only their sum within a layer can be compared.
    """
    idle = {tensor.name for tensor in idle_tensors(file)}
    stored: Counter[int | None] = Counter()
    for tensor in file.tensors.values():
        if tensor.name not in idle and _is_matrix(tensor.name, tensor.shape):
            stored[layer_of(tensor)] += tensor.elements
    built: Counter[int | None] = Counter()
    for parameter in parameters:
        if _is_matrix(parameter.name, parameter.shape):
            found = _IN_LAYER.search(parameter.name)
            built[int(found[1]) if found else None] += prod(parameter.shape)

    differences = (stored - built) + (built - stored)
    if not differences:
        return []
    ((worst, _),) = differences.most_common(1)
    place = "outside the layers" if worst is None else f"in blk.{worst}"
    example = f"{place}, the file has {stored[worst]:,} and the model {built[worst]:,}"
    if differences.total() > MAX_DIFFERENCE * stored.total():
        raise RuncastError(
            f'the weights of {file.name} are not those of the "{file.architecture}" model that its header describes: '
            f"{example}. Give the original model's Hugging Face id or config.json, with --quantize for the file's type."
        )
    return [f"The traced model and the file differ by {differences.total():,} weights: {example}."]


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Vectors cost next to nothing, and are often buffers on one side. A file stores a grouped norm in rows."""
    return sum(size > 1 for size in shape) > 1 and "norm" not in name
