"""The weights that quantised layers hide inside packed objects."""

from typing import Any

import torch

from runcast.sources.workloads.tensors import tensors_in


def packed_weights(packed: Any) -> list[torch.Tensor]:
    """The weight first, then the bias if there is one. A recurrent cell gives its matrices, then its biases."""
    library, kind = packed._type().qualified_name().split(".")[-2:]
    if kind == "CellParamsBase":
        _, biases, _, _, matrices = packed.__getstate__()[0]
        return [*(packed_weights(matrix)[0] for matrix in matrices), *biases]
    if kind == "EmbeddingPackedParamsBase":
        return [torch.ops.quantized.embedding_bag_unpack(packed)]
    if kind == "LinearPackedParamsBase":
        unpack = torch.ops.sparse.qlinear_unpack if library == "sparse" else torch.ops.quantized.linear_unpack
        return tensors_in(unpack(packed))
    return tensors_in(packed.unpack()) if kind.startswith("Conv") else []
