"""How a job is divided among devices."""

from collections.abc import Iterable
from dataclasses import fields
from math import prod
from typing import Annotated

from runcast.base.errors import RuncastError
from runcast.base.options import Whole, declared, one_of, option
from runcast.runtimes.kernels import Collective, Exchange

# From the axis whose ranks are neighbours to the one whose ranks lie farthest apart, as Megatron numbers them.
AXES = ("tp", "cp", "dp", "pp")
# How much of the training state is divided: the optimizer's, then also gradients, then also weights.
SHARDS = {"none": 0, "zero1": 1, "zero2": 2, "zero3": 3, "fsdp": 3}
# No pass reads these before the layers are divided into stages, so layouts that differ only in them share that work.
LATE = ("dp", "pp", "virtual_stages", "shard", "shard_group", "accumulate")
MAX_DEVICES = 65536


@declared
class Layout:
    """Each of `dp` replicas runs the trace's whole batch, `accumulate` times for each optimizer step."""

    tp: Whole = option(1, "Tensor parallelism: split each layer over this many devices.")
    cp: Whole = option(1, "Context parallelism: split each sequence over this many devices.")
    dp: Whole = option(
        1, "Data parallelism: run this many copies of the model. Each takes a whole batch, or a share of the requests."
    )
    pp: Whole = option(1, "Pipeline parallelism: split the layers into this many stages, each on devices of its own.")
    ep: Whole = option(
        1,
        "Expert parallelism: spread the experts of a mixture-of-experts model over this many of a stage's devices. "
        "It adds no devices.",
    )
    virtual_stages: Whole = option(
        1, "Interleave the pipeline: give each stage this many separate runs of layers, so that it waits less."
    )
    shard: Annotated[str, *one_of(*SHARDS)] = option(
        "none", "Save memory by splitting the optimizer state, gradients or weights among the data-parallel copies."
    )
    shard_group: Whole | None = option(
        None, "Hybrid sharding: shard within groups of this many copies, so that each group holds the whole state."
    )
    accumulate: Whole = option(1, "Gradient accumulation: how many micro-batches make one optimizer step.")

    def __post_init__(self) -> None:
        if self.devices > MAX_DEVICES:
            raise RuncastError(f"the layout has {self.devices:,} devices, over the limit of {MAX_DEVICES:,} devices.")
        # On one device, ZeRO 2 and 3 still say what offloading moves.
        if self.shard in ("zero1", "fsdp") and self.replicas == 1:
            raise RuncastError(f'shard "{self.shard}" divides training state among replicas. Set dp to 2 or more.')
        if self.shard_group and self.shard == "none":
            raise RuncastError('shard_group needs a kind of sharding, such as shard "fsdp".')
        if self.virtual_stages > 1 and self.pp == 1:
            raise RuncastError("virtual_stages interleaves a pipeline. Set pp to 2 or more.")
        must_divide("shard_group", self.shard_group or 1, self.replicas, "replicas")
        must_divide("ep", self.ep, self.devices // self.pp, "devices of a stage")

    @property
    def devices(self) -> int:
        return prod(getattr(self, axis) for axis in AXES)

    @property
    def replicas(self) -> int:
        """The devices that hold the same weights."""
        return self.dp * self.cp

    @property
    def dp_attention_size(self) -> int:
        """In serving: how many replicas share their experts, and so step together."""
        return max(1, self.ep // self.tp)

    def stride(self, axis: str) -> int:
        """How many ranks lie between two neighbours on the axis. Experts are spread over neighbouring ranks."""
        return 1 if axis == "ep" else prod(getattr(self, inner) for inner in AXES[: AXES.index(axis)])

    def collective(self, kind: Exchange, size_bytes: float, axis: str) -> Collective:
        return Collective(kind, round(size_bytes), getattr(self, axis), stride=self.stride(axis))

    def words(self) -> list[str]:
        """What differs from one device, such as ["tp 2", "dp 4", "fsdp"]."""
        changed = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}
        return [each if isinstance(each, str) else f"{name.replace('_', ' ')} {each}" for name, each in changed.items()]


def must_divide(name: str, value: int, whole: int, what: str) -> None:
    if whole % value:
        valid = (each for each in range(1, min(whole, MAX_DEVICES) + 1) if whole % each == 0)
        raise RuncastError(f"{name}={value} does not divide the {whole:,} {what}. {nearest(value, valid)}")


def nearest(value: int, valid: Iterable[int]) -> str:
    """A sentence that offers the closest valid values on both sides."""
    found = list(valid)
    near = [each for each in found if each < value][-2:] + [each for each in found if each > value][:2]
    return f"The nearest that can are {', '.join(map(str, near))}."
