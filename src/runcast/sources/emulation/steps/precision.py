"""The types that a script computes in, as the options of its trace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from runcast.trace.counting import work_of
from runcast.trace.trace import Parameter, Segment
from runcast.trace.workload_options import Options


def without_cudnn_tf32(segments: Sequence[Segment]) -> list[Segment]:
    """`allow_tf32` is what torch's own convolution operators call that switch."""
    calls = {
        op.call for segment in segments for op in segment.ops if op.call.name in ("convolution", "convolution_backward")
    }
    exact = {call: replace(call, args={**call.args, "allow_tf32": False}) for call in calls}
    return [
        replace(each, ops=tuple(op._replace(call=exact.get(op.call, op.call)) for op in each.ops)) for each in segments
    ]


def options_as_run(options: Options, segments: Sequence[Segment], parameters: Sequence[Parameter]) -> Options:
    macs: Counter[str] = Counter()
    for call, count in Counter(op.call for segment in segments for op in segment.ops).items():
        work = work_of(call)  # cuDNN's use of TF32 does not depend on the script's switch for products
        if work.macs and (work.family != "convolution" or call.inputs[0].dtype != "fp32"):
            macs[call.inputs[0].dtype] += count * work.macs
    main = max(macs, key=macs.__getitem__, default="fp32")
    if options.storage_dtype == "fp32":
        matmul = torch.backends.cuda.matmul
        tf32 = matmul.fp32_precision == "tf32" and macs["fp32"] >= 0.02 * macs.total()
        if tf32:
            options = replace(options, dtype="tf32")
        elif main in ("fp16", "bf16"):
            options = replace(options, dtype=f"amp-{main}")
    if formats := Counter(each.quantized for each in parameters if each.quantized):
        rank = min((min(each.shape) for each in parameters if each.trainable and len(each.shape) == 2), default=1)
        options = replace(
            options, quantize=formats.most_common(1)[0][0], lora_rank=rank if options.mode == "train" else None
        )
    return replace(options, checkpointing=any(op.recomputed for segment in segments for op in segment.ops))
