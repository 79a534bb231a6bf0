"""How a script divides its work among the ranks, noted as its collectives run."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from runcast.sources.emulation.user_code import running_modules
from runcast.trace.trace import RecordedLayout, Segment

_FSDP_PACKAGE = "torch.distributed.fsdp."
_FSDP_WRAPPER = "torch.distributed.fsdp.fully_sharded_data_parallel"  # the model's own code runs inside it too


class RankGroup(NamedTuple):
    ranks: int
    stride: int


class ObservedSharding:
    """How the replicas divide the training state. Only the library or the optimizer that runs a collective shows it."""

    def __init__(self) -> None:
        self._fsdp_ranks = 0  # the most among which FSDP gathers weights
        # In these, each rank updates its own part of the weights, and hands that to the others.
        self._optimizer_groups: set[RankGroup] = set()

    def observe(self, kind: str, group: RankGroup, inputs: Sequence[torch.Tensor], phase: str) -> None:
        if kind == "all_gather" and _is_in_fsdp():
            self._fsdp_ranks = max(self._fsdp_ranks, group.ranks)
        elif phase == "optimizer" and kind in ("all_gather", "broadcast") and inputs[0].numel() > 1:
            self._optimizer_groups.add(group)

    def layout(self, devices: int, segments: Sequence[Segment], num_micro_batches: int) -> RecordedLayout:
        tensor_parallel = _tensor_parallel_groups(segments)
        dp = max(1, devices // max((group.ranks for group in tensor_parallel), default=1))
        shard, shard_group = "none", None
        if dp > 1 and self._fsdp_ranks:
            shard = "fsdp"
            if self._fsdp_ranks < dp and dp % self._fsdp_ranks == 0:
                shard_group = self._fsdp_ranks
        elif dp > 1 and self._optimizer_groups - tensor_parallel:
            shard = "zero1"
        return RecordedLayout(dp, devices // dp, num_micro_batches, shard, shard_group)


def _is_in_fsdp() -> bool:
    return any(module.startswith(_FSDP_PACKAGE) and module != _FSDP_WRAPPER for module in running_modules())


def _tensor_parallel_groups(segments: Sequence[Segment]) -> set[RankGroup]:
    """The groups whose ranks sum their parts of a layer's output, and so work on the same samples."""
    calls = {op.call for segment in segments for op in segment.ops if op.module and op.phase == "forward"}
    sums = (call for call in calls if call.name == "collective" and "reduce" in call.args["kind"])
    return {RankGroup(call.args["ranks"], call.args["stride"]) for call in sums if len(call.inputs[0].shape) > 1}
