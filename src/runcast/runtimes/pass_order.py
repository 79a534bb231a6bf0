"""The order of the lowering passes. A runtime's own passes each name the one that they follow."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from runcast.runtimes.parallel.accumulation import accumulate
from runcast.runtimes.parallel.context_parallel import pass_keys, split_tokens
from runcast.runtimes.parallel.data_parallel import replicate
from runcast.runtimes.parallel.expert_parallel import spread_experts
from runcast.runtimes.parallel.pipeline_parallel import split_layers
from runcast.runtimes.parallel.sequence_parallel import overlap_layers, split_sequences
from runcast.runtimes.parallel.tensor_parallel import split_tensors
from runcast.runtimes.passes.as_recorded import compile_regions, fold_packing, overlap_collectives, price_collectives
from runcast.runtimes.passes.attention_backend import name_attention_library
from runcast.runtimes.passes.flash_training import train_with_flash_attention
from runcast.runtimes.passes.fusion import fuse_by_hand
from runcast.runtimes.passes.loss_kernels import fuse_loss
from runcast.runtimes.passes.merged_training import merge_trained_projections
from runcast.runtimes.passes.multi_token_prediction import train_draft_block
from runcast.runtimes.passes.narrow_training import (
    cast_to_fp8_once,
    cast_weights_to_fp8,
    drop_adapter_casts,
    unpack_with_operators,
)
from runcast.runtimes.passes.offloading import offload_activations
from runcast.runtimes.passes.quantize import store_weights
from runcast.runtimes.passes.recomputation import recompute
from runcast.runtimes.passes.scratch import add_scratch
from runcast.runtimes.passes.sparse_attention import train_sparsely
from runcast.runtimes.passes.trained_experts import fuse_experts, group_expert_products, overlap_expert_exchanges
from runcast.runtimes.passes.training_host import add_host_work
from runcast.runtimes.passes.training_state import keep_training_state
from runcast.runtimes.runtime import LoweringPass, OwnPass

_COMMON: tuple[Callable[..., Any], ...] = (
    # Other operators for the same result.
    price_collectives,
    fold_packing,
    train_with_flash_attention,
    name_attention_library,
    # More operators.
    recompute,
    # The tokens are divided among devices before anything is sized by them.
    split_tokens,
    train_sparsely,
    store_weights,
    # Each layer is divided among devices, and the other kinds of parallelism build on that.
    split_tensors,
    pass_keys,
    spread_experts,
    group_expert_products,
    fuse_experts,
    split_sequences,
    # Several kernels become one.
    fuse_loss,
    merge_trained_projections,
    compile_regions,
    fuse_by_hand,
    # The kernels round a product that differ by framework.
    drop_adapter_casts,
    cast_to_fp8_once,
    cast_weights_to_fp8,
    unpack_with_operators,
    train_draft_block,
    # What is held for a moment, and what is kept for the backward pass.
    add_scratch,
    overlap_layers,
    overlap_expert_exchanges,
    offload_activations,
    # The layers are divided into the stages of a pipeline. The passes below run on each stage.
    split_layers,
    keep_training_state,
    replicate,
    # These need the finished step.
    add_host_work,
    accumulate,
    overlap_collectives,
)


class PassOrder(NamedTuple):
    whole_model: tuple[LoweringPass, ...]  # before `split_layers`
    each_stage: tuple[LoweringPass, ...]


@lru_cache(maxsize=32)
def pass_order(own: tuple[OwnPass, ...]) -> PassOrder:
    order = list(_COMMON)
    for run, after in own:
        order.insert(order.index(after) + 1, run)
    split = order.index(split_layers)
    return PassOrder(tuple(order[:split]), tuple(order[split + 1 :]))
