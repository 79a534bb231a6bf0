"""DistributedDataParallel without its C++ reducer: the same buckets, reduced at the same moments."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from runcast.sources.emulation.cluster.recorded_collectives import Collectives
from runcast.sources.emulation.cuda.device_queries import EmulatedGpu
from runcast.sources.emulation.cuda.places import GPU
from runcast.sources.emulation.patching import Inert, assign, nothing

_BUCKET_MIB = 25


class _Reducer(Inert):
    def __init__(self, gpu: EmulatedGpu, collectives: Collectives, group: Any, bucket_bytes: float) -> None:
        self._gpu, self._collectives, self._group, self._bucket_bytes = gpu, collectives, group, bucket_bytes
        self._bucket: list[torch.Tensor] = []
        self._filled_bytes = 0
        self._queued = False
        self.reduces = False
        self.dtype: torch.dtype | None = None  # that a hook compresses to

    def prepare_for_backward(self, outputs: Any) -> None:
        self.reduces = True

    def take(self, parameter: torch.Tensor) -> None:
        if not self.reduces or parameter.grad is None:
            return
        if not self._queued:
            self._queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        self._bucket.append(parameter.grad)
        self._filled_bytes += parameter.grad.nbytes
        if self._filled_bytes >= self._bucket_bytes:
            self._reduce()

    def _reduce(self) -> None:
        sent = [each.to(self.dtype or each.dtype) for each in self._bucket]
        self._collectives.record("all_reduce", self._group, sent, [], blocking=False)
        self._bucket, self._filled_bytes = [], 0

    def _finish(self) -> None:
        self._reduce()
        self._queued = False


def stand_in_for_replicas(gpu: EmulatedGpu, collectives: Collectives) -> None:
    _stand_in_for_ddp(gpu, collectives)
    _stand_in_for_sync_batch_norm(collectives)
    _stand_in_for_data_parallel(gpu)


def _stand_in_for_ddp(gpu: EmulatedGpu, collectives: Collectives) -> None:
    def initialize(self: Any, module: nn.Module, device_ids: Any = None, *args: Any, **options: Any) -> None:
        nn.Module.__init__(self)
        mesh = options.get("device_mesh")
        group = (
            mesh.get_group(0) if mesh else options.get("process_group") or dist.distributed_c10d._get_default_group()
        )
        trained = [each for each in module.parameters() if each.requires_grad]
        reducer = _Reducer(gpu, collectives, group, (options.get("bucket_cap_mb") or _BUCKET_MIB) * 2**20)
        assign(self, module=module, device_ids=device_ids, process_group=group, reducer=reducer, logger=Inert())
        assign(self, device=gpu.device, output_device=gpu.device, device_type=GPU, broadcast_buffers=True)
        assign(self, require_backward_grad_sync=True, require_forward_param_sync=True, static_graph=False)
        assign(self, find_unused_parameters=bool(options.get("find_unused_parameters")))
        for parameter in trained:
            parameter.register_post_accumulate_grad_hook(reducer.take)
        if not options.get("gradient_as_bucket_view"):
            size_bytes = sum(getattr(each, "_local_tensor", each).nbytes for each in trained)
            self._buckets = torch.empty(size_bytes // 4, dtype=torch.float32, device=gpu.device)
            gpu.recorder.storages.claim(self._buckets, "gradient")

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self.reducer.reduces = self.require_backward_grad_sync
        if self.device_ids:
            args, kwargs = tree_map_only(torch.Tensor, lambda each: each.cuda(), (args, kwargs))
        return self.module(*args, **kwargs)

    def register_comm_hook(self: Any, state: Any, hook: Any) -> None:
        name = getattr(hook, "__name__", type(hook).__name__)
        if name in ("fp16_compress_hook", "bf16_compress_hook"):
            self.reducer.dtype = torch.bfloat16
        elif name != "allreduce_hook":
            gpu.note(f"The communication hook {name} is not run. Gradients are priced as a plain all-reduce.")

    ddp = DistributedDataParallel
    assign(ddp, __init__=initialize, forward=forward, register_comm_hook=register_comm_hook, train=nn.Module.train)
    assign(ddp, join=Inert, _set_static_graph=nothing, _set_ddp_runtime_logging_sample_rate=nothing)
    assign(ddp, __getstate__=nn.Module.__getstate__, __setstate__=nn.Module.__setstate__)


def _stand_in_for_sync_batch_norm(collectives: Collectives) -> None:
    def normalize(self: Any, input: torch.Tensor) -> torch.Tensor:
        """The ranks pool each channel's statistics, and later those of its gradient."""
        output = nn.modules.batchnorm._BatchNorm.forward(self, input)
        if self.training and dist.is_initialized():
            group: Any = self.process_group or dist.group.WORLD
            own = input.new_empty(2 * self.num_features)
            collectives.record("all_gather", group, [own], [own.new_empty(group.size() * len(own))], blocking=True)
            if output.requires_grad:
                output.register_hook(lambda _: collectives.record("all_reduce", group, [own], [], blocking=True))
        return output

    assign(nn.SyncBatchNorm, forward=normalize)


def _stand_in_for_data_parallel(gpu: EmulatedGpu) -> None:
    def on_one_gpu(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self.device_ids) > 1:
            gpu.refuse("nn.DataParallel over several GPUs. Give --gpus 1, or use DistributedDataParallel")
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.cuda(), (args, kwargs))
        return self.module(*args, **kwargs)

    assign(nn.DataParallel, forward=on_one_gpu)
