"""Collectives: each is recorded, and gives the result that it would if every rank held what this one does."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch._ops import OpOverload

from runcast.sources.emulation.cluster.recorded_layout import ObservedSharding, RankGroup
from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.cuda.places import GPU, is_stand_in, place_of, put
from runcast.sources.emulation.user_code import frames, module_of, variables_of
from runcast.sources.tracing.weightless.meta_execution import give_shadow_values, is_small
from runcast.sources.workloads.tensors import tensors_in

# By a part of the operator's name without its underscores. The first that matches counts.
_KINDS = {
    **{"reducescatter": "reduce_scatter", "allreduce": "all_reduce", "allgather": "all_gather"},
    **{"alltoall": "all_to_all", "broadcast": "broadcast", "reduce": "reduce", "gather": "gather"},
    **{"scatter": "scatter", "send": "send", "recv": "receive", "p2p": "send"},
}
_SPREADS = ("all_gather", "gather")


class Collectives:
    def __init__(self, gpu: EmulatedGpu, sharding: ObservedSharding) -> None:
        self._sharding = sharding
        self._gpu, self._recorder = gpu, gpu.recorder
        self._ranks: dict[str, list[int]] = {}
        handlers = self._recorder.handlers
        handlers["c10d"] = self._in_place
        handlers["_c10d_functional"] = handlers["_dtensor::shard_dim_alltoall"] = self._functional

    def record(
        self, kind: str, group: Any, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], *, blocking: bool
    ) -> None:
        if group.size() == 1 or kind == "receive" or not inputs or place_of(inputs[0]) != GPU or self._recorder.muted:
            return
        if group.group_name not in self._ranks:
            self._ranks[group.group_name] = sorted(dist.get_process_group_ranks(group))
        ranks, stream = self._ranks[group.group_name], self._gpu.streams.current
        among = RankGroup(ranks=len(ranks), stride=ranks[1] - ranks[0])
        args = {"kind": kind, "input": list(inputs), "ranks": among.ranks, "stride": among.stride}
        args["blocking"] = blocking and not stream.stream_id
        if stream.stream_id and stream.reached:
            args["lead"] = self._recorder.position() - stream.reached
        if kind == "send":
            self._gpu.note("Each rank is taken to send and compute what rank 0 does, and never to wait for a peer.")
        self._sharding.observe(kind, among, inputs, self._recorder.phase)
        self._recorder.record_logical("collective", args, outputs)

    def _in_place(self, operator: OpOverload, args: dict[str, Any]) -> Any:
        names = [name for name, value in args.items() if isinstance(value, torch.Tensor | list) and tensors_in(value)]
        if names and (kind := _kind_of(operator)):
            group = dist.ProcessGroup.unbox(args["process_group"])
            inputs, outputs = tensors_in(args[names[-1]]), tensors_in(args[names[0]])
            sums = "reduce_op" in args and _is_a_sum(args["reduce_op"])
            self._fill(kind, group.size(), inputs, outputs, sums)
            self.record(kind, group, inputs, outputs, blocking=not args.get("async_op", False))
        work, returned = FakeWork().boxed(), len(operator._schema.returns)
        if returned == 2:
            return next(iter(args.values())), work
        return work if returned else None

    def _functional(self, operator: OpOverload, args: dict[str, Any]) -> Any:
        source = args.get("tensors", next(iter(args.values())))
        if not (kind := _kind_of(operator)):  # a wait
            return source
        resolve: Any = dist.distributed_c10d._resolve_process_group
        group = resolve(name) if isinstance(name := args["group_name"], str) else name
        inputs, size = tensors_in(source), group.size()
        if "out" in args or operator._schema.is_mutable or kind in ("send", "receive"):
            outputs = tensors_in(args.get("out", source))
        else:
            outputs = [put(each.new_empty(_shape(kind, each, size, args)), place_of(each)) for each in inputs]
        self._fill(kind, size, inputs, outputs, args.get("reduce_op") == "sum")
        self.record(kind, group, inputs, outputs, blocking=False)
        return outputs if isinstance(source, list) else outputs[0]

    def _fill(self, kind: str, size: int, inputs: list[torch.Tensor], outputs: list[torch.Tensor], sums: bool) -> None:
        for at, output in enumerate(outputs):
            source = inputs[at * len(inputs) // len(outputs) if kind in _SPREADS else at % len(inputs)]
            values = self._recorder.values_of(source)
            if values is not None and values.numel():
                flat = values.flatten()
                flat = flat.repeat(-(-output.numel() // flat.numel()))[: output.numel()].to(output.dtype)
                values = (flat * size if sums and flat.dtype != torch.bool else flat).view(output.shape)
            if not is_stand_in(output):
                output.detach().copy_(output if values is None or not values.numel() else values)
                continue
            block = self._recorder.storages.find(output, made=True)
            if values is None or not values.numel() or not is_small(output.shape, output.dtype):
                block.shadow_values = None
            elif block.shadow_values is not None:
                self._recorder.plausible(output).copy_(values)
            elif output.nbytes == block.size_bytes:
                give_shadow_values(block, output, values, copy=True)


def _is_a_sum(reduction: Any) -> bool:
    if hasattr(reduction, "op"):
        return bool(reduction.op() == dist.ReduceOp.SUM.value)
    # In torch 2.9 the operator's argument cannot be read, so the function that was called is asked.
    callers = (frame for frame in frames() if module_of(frame) == dist.distributed_c10d.__name__)
    asked = variables_of(caller).get("op") if (caller := next(callers, None)) else None
    return asked is None or bool(asked == dist.ReduceOp.SUM)


def _kind_of(operator: OpOverload) -> str | None:
    name = operator._opname.replace("_", "")
    return next((kind for part, kind in _KINDS.items() if part in name), None)


def _shape(kind: str, tensor: torch.Tensor, size: int, args: dict[str, Any]) -> list[int]:
    shape = list(tensor.shape)
    if kind == "all_gather":
        return [size * (shape or [1])[0], *shape[1:]]
    if kind == "reduce_scatter":
        shape[0] //= size
    elif "gather_dim" in args:
        shape[args["gather_dim"]] *= size
        shape[args["shard_dim"]] //= size
    elif args.get("output_split_sizes"):
        shape[0] = sum(args["output_split_sizes"])
    return shape
