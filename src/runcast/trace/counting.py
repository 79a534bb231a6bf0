"""From a call to its work."""

from importlib import import_module
from pkgutil import iter_modules

from runcast.trace import formulas
from runcast.trace.formulas.registry import FORMULAS
from runcast.trace.formulas.triton import sampled_kernel
from runcast.trace.trace import Call, is_bookkeeping
from runcast.trace.work import Count, Work

for _family in iter_modules(formulas.__path__):
    import_module(f"{formulas.__name__}.{_family.name}")


def work_of(call: Call) -> Work:
    """An operator with no formula has the family "unknown": its bytes are counted and its arithmetic is not."""
    family, count = _count(call)
    macs = call.declared[0] if call.declared else sum(part.macs for part in count.parts)
    other_flops = 0 if is_bookkeeping(call) else count.flops
    read_bytes, written_bytes = count.read_bytes, count.written_bytes
    return Work(
        family=family,
        macs=macs,
        flops=call.declared[1] if call.declared else 2 * macs + other_flops,
        read_bytes=sum(tensor.stored_bytes for tensor in call.inputs) if read_bytes is None else read_bytes,
        written_bytes=sum(tensor.stored_bytes for tensor in call.outputs) if written_bytes is None else written_bytes,
        parts=count.parts,
    )


def has_formula(name: str) -> bool:
    return name in FORMULAS


def _count(call: Call) -> tuple[str, Count]:
    if call.declared:
        return "custom", Count()
    if call.name in FORMULAS:
        family, function = FORMULAS[call.name]
        return family, function(**{**call.args, "out": call.outputs})
    if "read_shares" in call.args:
        return "custom", sampled_kernel(**call.args, out=call.outputs)
    if call.tag == "pointwise" or call.name.startswith("_foreach_"):
        return "elementwise", Count(sum(tensor.elements for tensor in call.outputs))
    if call.tag == "reduction":
        return "reduce", Count(max(tensor.elements for tensor in call.inputs))
    return "unknown", Count()
