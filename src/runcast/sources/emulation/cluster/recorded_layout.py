"""How a script divides its work among the ranks, noted as its collectives run."""

from collections.abc import Sequence

import torch

from runcast.sources.emulation.user_code import running_modules
from runcast.trace.trace import RecordedLayout, Segment

_FSDP_PACKAGE = "torch.distributed.fsdp."


class Sharding:
    """How the replicas divide the training state. Only the library or the optimizer that runs a collective shows it."""

    def __init__(self) -> None:
        self._fsdp_ranks = 0  # the most among which FSDP gathers weights
        self._optimizer_shares_work = False

    def observe(self, kind: str, ranks: int, inputs: Sequence[torch.Tensor], phase: str) -> None:
        if kind == "all_gather" and any(module.startswith(_FSDP_PACKAGE) for module in running_modules()):
            self._fsdp_ranks = max(self._fsdp_ranks, ranks)
        elif phase == "optimizer" and kind in ("all_gather", "broadcast") and inputs[0].numel() > 1:
            # Each rank has updated its own part of the weights, and hands that to the others.
            self._optimizer_shares_work = True

    def layout(self, devices: int, segments: Sequence[Segment], num_micro_batches: int) -> RecordedLayout:
        dp = max(1, devices // _tensor_parallel_ranks(segments))
        shard, shard_group = "none", None
        if dp > 1 and self._fsdp_ranks:
            shard = "fsdp"
            if self._fsdp_ranks < dp and dp % self._fsdp_ranks == 0:
                shard_group = self._fsdp_ranks
        elif dp > 1 and self._optimizer_shares_work:
            shard = "zero1"
        return RecordedLayout(dp, devices // dp, num_micro_batches, shard, shard_group)


def _tensor_parallel_ranks(segments: Sequence[Segment]) -> int:
    """The number of ranks that sum their parts of a layer's output, and so work on the same samples."""
    calls = {op.call for segment in segments for op in segment.ops if op.module and op.phase == "forward"}
    sums = (call for call in calls if call.name == "collective" and "reduce" in call.args["kind"])
    return max((call.args["ranks"] for call in sums if len(call.inputs[0].shape) > 1), default=1)
