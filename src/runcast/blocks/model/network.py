"""A whole network: a vocabulary, an encoder, and a head per CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np

from runcast.blocks.model import head, sequence
from runcast.blocks.model.arrays import Array, Arrays, Shapes, Weights
from runcast.blocks.model.block_features import BlockFeatures
from runcast.blocks.model.forms import Form
from runcast.blocks.model.graph_network import GraphEncoder
from runcast.blocks.model.listing import Ints

WIDE_GRAPH = "wide graph"  # that of files of version 1, and of models fine-tuned from them
ENCODERS: dict[str, Any] = {
    "graph": GraphEncoder(width=64, hidden=80, message=8, rounds=2),
    WIDE_GRAPH: GraphEncoder(width=96, hidden=160, message=16, rounds=3),
    "sequence": sequence,
}


@dataclass(frozen=True)
class Network:
    architecture: str
    vocabulary: tuple[str, ...]  # token number 0 stands for all that are not in it
    cpus: tuple[str, ...]

    def shapes(self) -> Shapes:
        encoder: Shapes = ENCODERS[self.architecture].shapes()
        width = encoder["context"][1]
        result = {"tokens": (len(self.vocabulary) + 1, width), **encoder}
        for number in range(len(self.cpus)):
            result |= head.shapes(f"head{number}", width)
        return result

    def tokens(self, forms: Sequence[Form]) -> Ints:
        numbers = {token: number for number, token in enumerate(self.vocabulary, 1)}
        found = map(numbers.get, chain.from_iterable(form.tokens for form in forms), repeat(0))
        return np.fromiter(found, dtype=np.int64).reshape(len(forms), -1)

    def log_cycles(
        self, xp: Arrays, weights: Weights, tokens: Ints, batch: BlockFeatures, cpus: Sequence[str]
    ) -> Array:
        """Predicts the logarithm of cycles, as [blocks, cpus].

        `tokens` has a row for each form of the listing that the batch is from.
        """
        present, form = np.unique(batch.form, return_inverse=True)
        nodes, whole = ENCODERS[self.architecture].encode(xp, weights, tokens[present], batch._replace(form=form))
        return xp.join(
            [head.log_cycles(xp, weights, f"head{self.cpus.index(cpu)}", nodes, whole, batch) for cpu in cpus], 1
        )
