"""Which parameters of a mixture of experts a single token leaves idle."""

import re
from collections import defaultdict
from fractions import Fraction
from math import prod

from runcast.trace.counting import work_of
from runcast.trace.trace import Trace
from runcast.trace.work import GroupedProduct

_ROUTERS = ("topk", "argmax", "max", "sort")


def idle_parameters(trace: Trace) -> dict[str, int]:
    """How many of each parameter's values a token leaves idle, by the parameter's name.

    Experts are modules that run a grouped product, or that have "experts" in their name.
    The share in use is the MACs that they ran over the MACs of sending every routed token through all their weights.
    """
    ops = [op for segment in trace.segments[:1] for op in segment.ops if op.phase in ("forward", "encode", "prefill")]
    work = {call: work_of(call) for call in {op.call for op in ops}}
    grouped = {op.module for op in ops if any(isinstance(part, GroupedProduct) for part in work[op.call].parts)}
    group_of: dict[str, str] = {}
    for path, class_name in trace.modules.items():
        parent, _, name = path.rpartition(".")
        if path and parent in group_of:
            group_of[path] = group_of[parent]
        elif path in grouped or re.search("experts", f"{name} {class_name}", re.IGNORECASE):
            group_of[path] = path

    macs: dict[str, int] = defaultdict(int)
    tokens: dict[str, int] = {}
    routed = 0
    for op in ops:
        if op.call.name in _ROUTERS and op.module not in group_of:
            scores = op.call.inputs[0]
            if len(scores.shape) > 1 and not scores.dtype.startswith(("int", "bool")):
                routed = prod(scores.shape[:-1])
        elif op.module in group_of and work[op.call].macs and not op.call.mutated:  # not an adapter that is merged
            macs[group_of[op.module]] += work[op.call].macs
            tokens.setdefault(group_of[op.module], routed or sum(trace.options.lengths))

    members = defaultdict(list)
    for parameter in trace.parameters:
        if (owner := parameter.name.rpartition(".")[0]) in group_of:
            members[group_of[owner]].append(parameter)
    idle = {}
    for group, parameters in members.items():
        weights = sum(prod(each.shape) for each in parameters if len(each.shape) > 1 and "bias" not in each.name)
        if weights and tokens.get(group):
            share = min(Fraction(macs[group], tokens[group] * weights), Fraction(1))
            idle.update({each.name: round(prod(each.shape) * (1 - share)) for each in parameters})
    return idle
