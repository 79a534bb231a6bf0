import pytest
import torch
from torch import nn

import runcast


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture(params=[False, True], ids=["real", "weight-free"])
def profile(request):
    """runcast.profile, once with real tensors and once without. It also takes a plain function."""

    def run(model, *args, kwargs=None, **options):
        module = model if isinstance(model, nn.Module) else Function(model)
        return runcast.profile(module, args, kwargs, **{"weight_free": request.param} | options)

    return run


@pytest.fixture
def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=100, bos_token_id=1, eos_token_id=1)
    return GPT2LMHeadModel(config).eval()
