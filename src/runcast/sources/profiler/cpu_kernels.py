"""The kernels of a trace without a GPU: the operators that do the work, each counted once."""

import re
from collections.abc import Sequence
from operator import attrgetter

from runcast.sources.profiler.arguments import collective_of_range
from runcast.sources.profiler.linking import COLLECTIVE_RANGES
from runcast.sources.profiler.recorded import ProfiledKernel, ProfiledOperator
from runcast.sources.profiler.step_ranges import is_load

_PRODUCT = re.compile(
    r"aten::(mm|addmm|bmm|baddbmm|addbmm|mv|addmv|_int_mm|_scaled_mm|convolution|convolution_backward"
    r"|_scaled_dot_product_(?!attention_math)\w+)$"
)
_NO_WORK = ("autograd::", "torch::autograd::", "c10d::", "_c10d_functional::", "profiler::")
_COMPILED_REGION = ("## Call CompiledFxGraph", "CompiledFunction")


def cpu_kernels(operators: Sequence[ProfiledOperator]) -> list[ProfiledKernel]:
    """Takes each outermost operator, but goes inside one that wraps a product, as `linear` and `matmul` do."""
    wrappers: set[ProfiledOperator] = set()
    for operator in operators:
        if operator.parent is not None and _PRODUCT.match(operator.name):
            wrappers.update(operator.parent.lineage())
    kernels = []
    covered: set[ProfiledOperator] = set()  # by a kernel, or by the data loader
    for operator in operators:
        if operator.name.startswith(COLLECTIVE_RANGES):
            kernel = _kernel(operator)
            kernel.kind = "collective"
            kernel.collective = collective_of_range(operator.name, operator.inputs)
            kernels.append(kernel)
            covered.add(operator)
        elif operator.parent in covered or is_load(operator):
            covered.add(operator)
        elif _PRODUCT.match(operator.name) or (_does_work(operator) and operator not in wrappers):
            kernels.append(_kernel(operator))
            covered.add(operator)
    return sorted(kernels + _compiled_code(operators, kernels), key=attrgetter("start"))


def _does_work(operator: ProfiledOperator) -> bool:
    return "::" in operator.name and not operator.is_annotation and not operator.name.startswith(_NO_WORK)


def _kernel(operator: ProfiledOperator) -> ProfiledKernel:
    return ProfiledKernel(
        operator.name, operator.start, operator.end, "compute", stream=operator.thread, operator=operator
    )


def _compiled_code(operators: Sequence[ProfiledOperator], kernels: Sequence[ProfiledKernel]) -> list[ProfiledKernel]:
    """Inductor's C++ leaves no events. It runs in the gaps between the operators of a compiled region."""
    regions = [operator for operator in operators if operator.name.startswith(_COMPILED_REGION)]
    outer = {each for region in regions if region.parent for each in region.parent.lineage()}
    inside: dict[ProfiledOperator, list[ProfiledKernel]] = {region: [] for region in regions if region not in outer}
    if not inside:
        return []
    for kernel in kernels:
        for operator in kernel.operator.lineage() if kernel.operator else ():
            if operator in inside:
                inside[operator].append(kernel)
    gaps = []
    for region, known in inside.items():
        starts = [region.start, *(kernel.end for kernel in known)]
        ends = [*(kernel.start for kernel in known), region.end]
        gaps += [
            ProfiledKernel("compiled code", start, end, "compute", stream=region.thread, operator=region)
            for start, end in zip(starts, ends, strict=True)
            if end > start
        ]
    return gaps
