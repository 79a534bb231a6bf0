import json
import shlex
from functools import cache
from itertools import pairwise

import pytest

import runcast

SMALL = {"dtype": "bfloat16", "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 32000}
SMALL |= {"max_position_embeddings": 16384}


@pytest.fixture(scope="session")
def dense(llama):
    return llama(mode="generate", batch=2, seq=8, new_tokens=3)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """small(model_type, **figures) is the profile of a short generation by a four-layer model."""

    @cache
    def profile(text):
        path = tmp_path_factory.mktemp("model") / "config.json"
        path.write_text(text)
        return runcast.profile(path, mode="generate", batch=2, seq=8, new_tokens=3, task="causal-lm")

    return lambda model_type, **figures: profile(json.dumps({**SMALL, "model_type": model_type, **figures}))


@pytest.fixture(scope="session")
def flags_of():
    """flags_of(command) has each flag's value by its name without dashes, and True for a switch."""

    def flags(command):
        pairs = pairwise([*shlex.split(command), "--"])
        return {flag[2:]: value.startswith("--") or value for flag, value in pairs if flag.startswith("--")}

    return flags
