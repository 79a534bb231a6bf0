"""Which whole model a called module belongs to, and that model's parameters before any sharding."""

from collections.abc import Iterator
from weakref import ref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from runcast.sources.emulation.cuda.places import is_stand_in
from runcast.sources.tracing.live import LiveRecording
from runcast.sources.tracing.recorder.storages import dtype_name
from runcast.trace.trace import Parameter

# By class, the attribute that holds what they wrap.
_WRAPPERS = {
    **dict.fromkeys(("DistributedDataParallel", "DataParallel", "DeepSpeedEngine"), "module"),
    **{"OptimizedModule": "_orig_mod", "FullyShardedDataParallel": "_fsdp_wrapped_module"},
}
FORMAT_MARK = "runcast_formats"  # on a module: the format of each of its own parameters that is quantised


def _wrapped(module: nn.Module) -> nn.Module | None:
    names = (_WRAPPERS.get(kind.__name__) for kind in type(module).__mro__)
    return module._modules.get(next(filter(None, names), ""))


def is_small_and_on_host(module: nn.Module) -> bool:
    return not any(map(is_stand_in, module.parameters()))


class Families:
    """Scripts call a part of a model as often as the whole: `vae.encode(x)`, or Lightning's `self.net(x)`."""

    def __init__(self) -> None:
        self._parents = WeakIdKeyDictionary()  # by identity: a module may redefine `==` and its hash
        register_module_module_registration_hook(self._register)

    def _register(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and self._parent(child) is None:
            self._parents[child] = ref(parent)

    def _parent(self, module: nn.Module) -> nn.Module | None:
        return known() if (known := self._parents.get(module)) else None

    def outermost(self, module: nn.Module) -> nn.Module:
        """What only ever runs on the CPU, as a library's self-test does, belongs to a model without parameters."""
        model = self._outermost(module)
        return nn.Identity() if is_small_and_on_host(model) else model

    def _outermost(self, module: nn.Module) -> nn.Module:
        while (inner := _wrapped(module)) is not None:
            module = inner
        seen = {id(module)}
        while (parent := self._parent(module)) is not None and _wrapped(parent) is None and id(parent) not in seen:
            if not any(each is module for each in parent.modules()):
                break
            seen.add(id(module := parent))
        return module


def formats_of(model: nn.Module, root: str) -> dict[str, str]:
    marks = ((path, vars(module).get(FORMAT_MARK, {})) for path, module in model.named_modules(prefix=root))
    return {f"{path}.{name}": kind for path, own in marks for name, kind in own.items()}


def whole_parameters(live: LiveRecording) -> Iterator[Parameter]:
    """A DTensor tells its whole shape by itself. FSDP 1 flattens its parameters, and remembers their shapes."""
    formats, flattened = dict[str, str](), set[int]()
    for root, model in live.recorder.modules.models.items():
        formats |= formats_of(model, root)
        for path, module in model.named_modules(prefix=root):
            flat = module._parameters.get("_flat_param", vars(module).get("_flat_param"))
            if flat is not None and id(flat) not in flattened:
                flattened.update(map(id, (flat, *(flat._params or ()))))
                for name, shape in zip(flat._fqns, flat._shapes, strict=True):
                    yield Parameter(f"{path}.{name}", tuple(shape), dtype_name(flat.dtype), flat.requires_grad)
    for name, each in live.parameters().items():
        is_a_self_test = "." not in name and not is_stand_in(each)  # of no model, and on the CPU
        if id(each) not in flattened and not is_a_self_test:
            shape = getattr(vars(each).get("quant_state"), "shape", None) or each.shape  # bitsandbytes packs its own
            yield Parameter(name, tuple(shape), dtype_name(each.dtype), each.requires_grad, formats.get(name, ""))
