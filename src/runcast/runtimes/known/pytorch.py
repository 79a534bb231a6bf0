"""A training loop in plain PyTorch. A plan for a model with tokens is made for torchtitan instead."""

from runcast.runtimes.runtime import Runtime
from runcast.runtimes.training_facts import Trainer

PYTORCH = Runtime(
    name="pytorch",
    trainer=Trainer(
        title="a PyTorch loop",
        template="pytorch",
        axes=("tp", "cp", "pp", "ep"),
        shards=("none", "fsdp", "hybrid"),
        sets_uneven_stages=True,
    ),
)

RUNTIMES = (PYTORCH,)
