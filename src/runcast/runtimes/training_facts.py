"""How a framework trains, and which layouts it can run."""

from dataclasses import dataclass

from runcast.trace.trace import Trace


@dataclass(frozen=True, slots=True)
class TrainingFacts:
    """The defaults are plain PyTorch's. A user's `Recipe` overrides those that have its names."""

    master_weights: bool = False
    fp32_gradients: bool | None = None  # None: in the type of the weights
    fused_kernels: bool = False
    flash_attention: bool = False
    attention_library: str = "flash2"  # where it has flash attention
    loss_kernel: str = "plain"
    sequence_parallel: bool = False
    sync_each_batch: bool = True
    master_shards: bool = False  # it keeps master weights under FSDP, though not elsewhere
    always_fsdp: bool = False  # even where nothing is divided, so its 16-bit weights are only ever gathered copies
    wraps_head_alone: bool = False  # FSDP gathers the embedding and the output head apart, each while it is needed
    fused_norms: bool = False  # its models call torch's own RMSNorm
    eager_loss_chunks: bool = False  # each chunk runs the plain loss, and its own backward pass through the head
    dtensor_sequences: bool = False  # its sequence parallelism keeps each gathered input, and copies to gather it
    fused_optimizer: bool = False
    clips_gradients: bool = False
    merges_projections: bool = False  # it has layers of its own: query, key and value are one, as are gate and up
    fused_loss_bytes: float = 2  # that a fused loss holds for each logit
    recomputes_whole_blocks: bool = False  # or stops once it has all that the backward pass needs
    overlap_gradients: bool = True  # exchanges them behind the backward pass
    bucket_bytes: float = 25 * 2**20  # the least that it sends at once. This is DistributedDataParallel's
    overlaps_weight_gathers: bool = False  # under ZeRO 1, shares the new weights behind the next forward pass
    overlaps_sends: bool = False  # between the stages of an interleaved pipeline
    overlap_tp: bool = False
    overlap_experts: bool | None = False  # None: in a whole CUDA graph, or in an interleaved pipeline with no graphs
    gathers_fp8: bool = False  # weights with one scale for the tensor are sent between replicas in 8 bits
    casts_fp8_once: bool = False  # one kernel narrows a tensor for both products that read it, as Transformer Engine's
    overlaps_layers: bool = False  # reduces an input's gradient behind the weight's
    scatters_gradients: bool = True  # under ZeRO 1, or sums them all on every replica
    gradient_buckets: bool = True  # replicas that hold whole gradients keep a second copy to send
    uneven_stages: bool = True  # a pipeline's stages need not divide the layers
    balances_head: bool = False  # the last stage gets fewer layers, to make up for the output head
    fused_experts: bool = False  # kernels of its own sort the tokens, apply the activation and sum the results
    launches_each_expert: bool = False  # its grouped product is a loop on the host, which must know the sizes
    dispatcher: str = "alltoall"
    knows_draft_layers: bool = False  # it trains a config's layers for multi-token prediction
    multi_token_prediction: bool | None = None  # None: where it knows them, and the config has them
    cuda_graphs: str = "none"
    unpack_with_operators: bool = False
    adapter_casts: bool = True
    holds_frozen_inputs: bool = False  # FSDP 1's hooks keep each frozen block's input and its gradient
    recompute: str = "none"
    recompute_modules: tuple[str, ...] = ()
    offload: str = "none"
    offload_parameters: bool = False
    optimizer_in_backward: bool = False

    def trains_draft_block(self, trace: Trace) -> bool:
        """Whether a block for multi-token prediction is trained beside the traced ones."""
        if trace.options.mode != "train":
            return False
        if self.multi_token_prediction is None:
            return self.knows_draft_layers and trace.checkpoint.has_draft_layers and not trace.options.lora_rank
        return self.multi_token_prediction

    def offloads(self, what: str) -> bool:
        """Whether it keeps the "optimizer" or the "activations" in the host's memory."""
        return self.offload in (what, "both")


@dataclass(frozen=True, slots=True)
class Trainer:
    """The layouts that a plan may choose for a framework, and how its settings are printed."""

    title: str  # with the release that the settings are for
    template: str | None = None  # of its settings, in known/settings/
    axes: tuple[str, ...] = ()  # of parallelism, besides dp
    shards: tuple[str, ...] = ("none", "fsdp")  # "hybrid" is FSDP inside each node
    interleaves: bool = True
    sets_uneven_stages: bool = False  # its settings can give some stages fewer layers
    least_interleaved_pp: int = 2
    fills_pipeline: bool = False  # it wants a micro-batch for each stage
    shards_hold_cp_and_ep: bool = False  # both take their ranks from one group of FSDP
    splits_adapters: bool = True  # LoRA works with tp
    offload_needs_shards: bool = False  # only a sharded optimizer can move to the host
    recompute_with_offload: tuple[str, ...] = ("none", "full")  # where activations are offloaded
    can_sync_each_batch: bool = False  # though it does not by default
    remark_prefix: str = "# "
