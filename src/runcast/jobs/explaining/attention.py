"""Finds attention that is written out as two products round a softmax, and prices one kernel in its place."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from runcast.jobs.explaining.finding import Finding, costliest, place_of
from runcast.jobs.explaining.savings import NewSeconds, kernel_finding
from runcast.runtimes.kernels import Attention
from runcast.sources.profiler.priced.expected import seconds_of
from runcast.sources.profiler.recorded import ProfiledInput, ProfiledKernel, ProfiledOperator, ProfilerTrace
from runcast.step.costs.cost_model import CostModel

_SOFTMAXES = ("aten::_softmax", "aten::softmax")
_PRODUCTS = ("aten::bmm", "aten::baddbmm")
_MASKING = {"add", "masked_fill", "where", "max", "maximum"}
# What scaled_dot_product_attention can do itself. A soft cap's tanh, for one, is not among them.
_BETWEEN = _MASKING | {
    *("mul", "div", "copy", "clone", "fill", "zero", "native_dropout", "_fused_dropout", "bernoulli"),
    *("eq", "tril", "triu", "bitwise_not", "logical_not", "isneginf", "all", "cat"),
}
_MOST_BETWEEN = 16
_WIDEST_HEAD = 256
_MATH = "aten::_scaled_dot_product_attention_math"


@dataclass(frozen=True)
class UnfusedAttention:
    softmax: ProfiledOperator
    fused: Attention
    forward: list[ProfiledKernel]
    backward: list[ProfiledKernel]


def find_unfused_attention(trace: ProfilerTrace) -> list[UnfusedAttention]:
    launched: dict[ProfiledOperator, list[ProfiledKernel]] = defaultdict(list)
    for kernel in trace.step_kernels():
        if kernel.operator and kernel.kind in ("compute", "copy") and not kernel.from_graph:
            launched[kernel.operator].append(kernel)
    if not any(operator.name in _SOFTMAXES for operator in launched):
        return []
    gradients: dict[ProfiledOperator, list[ProfiledKernel]] = defaultdict(list)
    for operator, kernels in launched.items():
        if operator.forward:
            gradients[operator.forward] += kernels
    order = sorted(launched, key=lambda operator: (operator.thread, operator.start))
    found = []
    for at, softmax in enumerate(order):
        if softmax.name not in _SOFTMAXES:
            continue
        before = _up_to_product(reversed(order[max(0, at - _MOST_BETWEEN) : at]))
        after = _up_to_product(order[at + 1 : at + 1 + _MOST_BETWEEN])
        fused = _fused(softmax, before, after, trace) if before and after else None
        if fused:
            chain = [*before, softmax, *after]
            called = {each for operator in chain for each in operator.lineage() if each.name.startswith("aten::")}
            forward = [kernel for operator in chain for kernel in launched[operator]]
            backward = [kernel for operator in called for kernel in gradients.get(operator, ())]
            found.append(UnfusedAttention(softmax, fused, forward, backward))
    return found


def _short_name(operator: ProfiledOperator) -> str:
    return operator.name.removeprefix("aten::").removesuffix("_")


def _up_to_product(operators: Iterable[ProfiledOperator]) -> list[ProfiledOperator]:
    """Empty if something else comes first."""
    passed = []
    for operator in operators:
        passed.append(operator)
        if operator.name in _PRODUCTS:
            return passed
        if _short_name(operator) not in _BETWEEN:
            break
    return []


def _operands(product: ProfiledOperator) -> Sequence[ProfiledInput]:
    first = 1 if product.name == "aten::baddbmm" else 0
    operands = (product.inputs or ())[first : first + 2]
    return operands if [len(each.shape) for each in operands] == [3, 3] else ()


def _fused(
    softmax: ProfiledOperator, before: list[ProfiledOperator], after: list[ProfiledOperator], trace: ProfilerTrace
) -> Attention | None:
    """None unless the shapes are those of attention, which a fused kernel can run."""
    first, second = _operands(before[-1]), _operands(after[-1])
    if not first or not second or not softmax.inputs:
        return None
    (heads, queries, head_dim), keys = first[0].shape, first[1].shape[2]
    scores = softmax.inputs[0].shape
    axis = softmax.inputs[1].value if len(softmax.inputs) > 1 else None
    is_attention = (
        prod(scores) == heads * queries * keys > 0
        and scores[-1:] == (keys,)
        and axis in (None, -1, len(scores) - 1)
        and second[0].shape == (heads, queries, keys)
        and second[1].shape == (heads, keys, head_dim)
    )
    # The fallback of scaled_dot_product_attention widens its inputs.
    fallback = _fallback(softmax)
    dtype = fallback.inputs[0].dtype if fallback and fallback.inputs else second[1].dtype
    if not is_attention or head_dim % 8 or not 0 < head_dim <= _WIDEST_HEAD or dtype not in ("fp16", "bf16", "fp32"):
        return None
    if dtype == "fp32" and trace.platform != "cuda":
        return None
    masked = any(_short_name(each) in _MASKING for each in before)
    return Attention(((1, queries, keys),), heads, heads, head_dim, dtype, masked=masked)


def _fallback(softmax: ProfiledOperator) -> ProfiledOperator | None:
    return next((each for each in softmax.lineage() if each.name == _MATH), None)


def unfused_attention(trace: ProfilerTrace, found: Sequence[UnfusedAttention], model: CostModel) -> Iterator[Finding]:
    found = [each for each in found if model.device.supports(each.fused.dtype)]
    passes = [(each.fused, each.forward) for each in found]
    passes += [(replace(each.fused, backward=True), each.backward) for each in found if each.backward]
    distinct = list(dict.fromkeys(fused for fused, _ in passes))
    expected = dict(zip(distinct, seconds_of([(each,) for each in distinct], model).tolist(), strict=True))
    changed: NewSeconds = {}
    for fused, kernels in passes:
        measured = sum(kernel.seconds for kernel in kernels)
        if measured:  # a pass that would get slower counts against the saving
            changed |= {kernel: kernel.seconds * expected[fused] / measured for kernel in kernels}
    if not changed:
        return
    if all(_fallback(each.softmax) for each in found):
        title = "scaled_dot_product_attention falls back to separate products and a softmax."
        advice = "Run it once under torch.nn.attention.sdpa_kernel with only the fused backends, to be told why."
    else:
        title = "Attention runs as separate products and a softmax, which write every score to memory."
        advice = (
            'Unless you need the scores, call F.scaled_dot_product_attention (attn_implementation="sdpa" in '
            "transformers)."
        )
    yield kernel_finding(
        trace,
        changed,
        kind="unfused_attention",
        title=title,
        advice=advice,
        places=costliest((place_of(each.softmax), sum(kernel.seconds for kernel in each.forward)) for each in found),
    )
