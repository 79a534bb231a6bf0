from itertools import permutations

import pytest
import torch
from torch import nn

import runcast


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.mix = nn.Embedding(10, 13), nn.Linear(13, 4)

    def forward(self, inputs):
        return self.mix(self.users(inputs["user"]) + inputs.get("dense", 0))


INPUTS = {"user": torch.ones(6, dtype=torch.long), "dense": torch.ones(6, 13), "mask": torch.ones(9, 9)}


@pytest.mark.parametrize("names", [*permutations(INPUTS), ("user",)])
def test_the_batch_does_not_depend_on_the_order_of_the_inputs(names):
    inputs = ({name: INPUTS[name] for name in names},)
    assert runcast.profile(Ranker(), inputs, batch=24).macs == 24 * 13 * 4
    assert runcast.profile(runcast.profile(Ranker(), inputs), batch=24).macs == 24 * 13 * 4


@pytest.mark.parametrize(
    ("shape", "rows"), [("batch, 8", 1), ("5, batch, 8", 5), ("2 * batch, 8", 2), ("batch * 3, 1, 1, 8", 3)]
)
def test_a_factory_that_takes_the_batch_is_believed(shape, rows, tmp_path):
    path = tmp_path / "model.py"
    path.write_text(
        f"import torch\ndef make(batch=256):\n    return torch.nn.Linear(8, 4), (torch.ones({shape}),), {{}}"
    )
    for batch in (None, 12):
        profile = runcast.profile(f"{path}:make", batch=batch)
        assert profile.macs == rows * (batch or 256) * 8 * 4
        assert profile.to_dict()["options"]["batch"] == (batch or 256)
