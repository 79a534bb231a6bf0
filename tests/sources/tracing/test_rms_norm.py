import pytest
import torch
from torch import nn

import runcast


def model():
    return nn.Sequential(nn.Linear(16, 32), nn.RMSNorm(32), nn.ReLU(inplace=True), nn.Linear(32, 4))


@pytest.mark.parametrize("weight_free", [False, True])
def test_rms_norm_is_one_operator_each_way_as_on_a_gpu(weight_free):
    result = runcast.profile(model(), (torch.randn(3, 5, 16),), mode="train", weight_free=weight_free)
    assert result.operators["rms_norm"].flops == 4 * 3 * 5 * 32
    assert result.operators["rms_norm_backward"].flops == 8 * 3 * 5 * 32
    assert not {"pow", "rsqrt"} & set(result.operators)


def test_it_follows_a_change_of_batch():
    def flops(profile):
        return {name: row.flops for name, row in profile.operators.items() if "rms" in name}

    small, large = (runcast.profile(model(), (torch.randn(batch, 5, 16),), mode="train") for batch in (3, 12))
    assert flops(runcast.profile(small, batch=12)) == flops(large)


def test_a_real_run_keeps_its_values_and_gradients():
    traced, plain, x = model(), model(), torch.randn(3, 16)
    plain.load_state_dict(traced.state_dict())
    with runcast.profiling(traced):
        traced(x).sum().backward()
    plain(x).sum().backward()
    for ours, theirs in zip(traced.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_a_wrong_width_fails_as_it_does_in_torch():
    with pytest.raises(runcast.RuncastError, match="normalized_shape"):
        runcast.profile(nn.RMSNorm(32), (torch.randn(3, 16),), weight_free=True)
