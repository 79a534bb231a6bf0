from types import SimpleNamespace

import pytest
from torch import nn

from runcast.sources.workloads.windows import attention_windows
from runcast.trace.trace import Window


@pytest.mark.parametrize(("config", "windows"), [({}, {}), ({"sliding_window": 64}, {"": Window(64, False)})])
def test_a_block_that_several_layers_share_has_the_window_of_its_config(config, windows):
    shared = nn.Module()
    shared.config, shared.layer_idx, shared.is_causal = SimpleNamespace(**config), -1, True
    assert attention_windows(shared) == windows
