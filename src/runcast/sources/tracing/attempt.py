"""One way of tracing a workload: with its real tensors, or with stand-ins on the meta device."""

import copy
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from runcast.base.timing.clocks import Clock
from runcast.sources.tracing.logical.jagged import jagged_on_meta
from runcast.sources.tracing.recorder.describing import Describer
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.process_lock import ONE_AT_A_TIME
from runcast.sources.tracing.recorder.real import Allowance, Guard, Real
from runcast.sources.tracing.recorder.shapes import meta_like
from runcast.sources.tracing.switching import listening, stamp_input, uncompiled
from runcast.sources.tracing.weightless.meta_execution import Weightless, give_shadow_values, is_small
from runcast.sources.tracing.weightless.standins import lent, seeded
from runcast.sources.workloads.losses import lending_to_loss
from runcast.sources.workloads.tensors import DTYPES, like, map_tensors, tensors_in
from runcast.sources.workloads.workload import Inputs, Workload, in_mode

_SCALE_ELEMENTS = 64  # a parameter this small may steer control flow, so its values are kept


def lacks_values(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    return dense and type(tensor) in (torch.Tensor, nn.Parameter, FakeTensor)


def ordinary_tokens(module: nn.Module, kwargs: Mapping[str, Any]) -> list[int]:
    """Token ids that neither pad nor end a sequence."""
    configs = (getattr(module, "config", None), getattr(module, "generation_config", None))
    places = (kwargs, *(getattr(config, "__dict__", {}) for config in (*configs, kwargs.get("generation_config"))))
    values = [value for settings in places for name, value in settings.items() if name.endswith("token_id")]
    listed = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
    special = {each for each in listed if isinstance(each, int)}
    return [token for token in range(3, 259) if token not in special]


class _Loan(NamedTuple):
    original: torch.Tensor
    stand_in: torch.Tensor
    role: str
    name: str


@dataclass(slots=True)
class Attempt:
    workload: Workload
    weight_free: bool
    budget: Allowance | None = None
    clock: Clock | None = None
    notes: dict[str, None] = field(default_factory=dict)
    guessed_in: dict[str, None] = field(default_factory=dict)
    loss_parameters: dict[str, torch.Tensor] = field(default_factory=dict)  # stand-ins for those that only a loss uses
    # Shared by the runs of one long generation.
    _describer: Describer = field(default_factory=Describer)
    _shapes: dict[Any, Any] = field(default_factory=dict)

    @property
    def module(self) -> nn.Module:
        return uncompiled(self.workload.module)

    @contextmanager
    def running(self, inputs: Inputs) -> Iterator[tuple[Recorder, Inputs]]:
        """Inside, the module has stand-ins for its tensors and is being recorded. Yields stand-ins for the inputs."""
        module, options = self.module, self.workload.options
        with ExitStack() as stack:
            stack.enter_context(ONE_AT_A_TIME)
            stack.enter_context(torch.inference_mode(False))
            if self.weight_free and torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))  # where shadow values live
            guard = stack.enter_context(Guard().restoring())
            stack.enter_context(seeded(list({each.device for each in (*module.parameters(), *tensors_in(inputs))})))
            declared: list[_Loan] = []

            def replace(tensor: torch.Tensor, role: str, name: str) -> torch.Tensor:
                declared.append(_Loan(tensor, self._stand_in(tensor, role, guard), role, name))
                return declared[-1].stand_in

            stack.enter_context(lent(module, replace))
            stack.enter_context(in_mode(module, options.mode))
            names = {id(value): name for name, value in inputs[1].items()}
            inputs = map_tensors(lambda tensor: replace(tensor, "input", names.get(id(tensor), "")), _unshared(inputs))
            execute = Weightless(guard, self._shapes) if self.weight_free else Real(guard, self.budget)
            recorder = Recorder(module, execute, clock=self.clock, describer=self._describer)
            if isinstance(execute, Weightless):
                execute.guessed_in = self.guessed_in
            else:
                recorder.on_record = execute.spend
            for original, stand_in, role, name in declared:
                self._declare(recorder, original, stand_in, role, name)
            declared.clear()
            stack.enter_context(torch.set_grad_enabled(options.mode == "train"))
            stack.enter_context(listening(recorder))
            yield recorder, inputs

    def lending_to_loss(self, recorder: Recorder) -> AbstractContextManager[Any]:
        def stand_in(parameter: torch.Tensor) -> torch.Tensor:
            name = recorder.modules.names.get(id(parameter)) or f"loss_parameter_{len(self.loss_parameters)}"
            with recorder.unseen():
                made = self.loss_parameters[name] = self._stand_in(parameter, "weight", Guard())
                self._declare(recorder, parameter, made, "weight", name)
            return made

        return lending_to_loss(self.workload, stand_in)

    def precision(self) -> AbstractContextManager[Any]:
        options = self.workload.options
        if not options.autocast:
            return nullcontext()
        device = "cpu" if self.weight_free else next((each.device.type for each in self.module.parameters()), "cpu")
        return torch.autocast(device, DTYPES[options.compute_dtype])

    def _stand_in(self, tensor: torch.Tensor, role: str, guard: Guard) -> torch.Tensor:
        if tensor.layout is torch.jagged and self.weight_free:
            return jagged_on_meta(tensor)
        if not _is_plain(tensor):
            guard.keep_gradient(tensor)
            return tensor
        options = self.workload.options
        if self.weight_free:
            data = meta_like(tensor)
        # Batch norm updates its statistics without declaring it, and a timed optimizer really steps.
        elif role == "buffer" or tensor.is_inference() or (self.clock and options.mode == "train"):
            data = tensor.detach().clone()
        else:
            data = tensor.data
        stand_in = like(tensor, data)
        if not isinstance(tensor, FakeTensor):
            vars(stand_in).update(vars(tensor))
        return stand_in

    def _declare(
        self, recorder: Recorder, original: torch.Tensor, stand_in: torch.Tensor, role: str, name: str
    ) -> None:
        if stand_in.layout is torch.jagged:
            for part in stand_in.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
                if getattr(stand_in, part).numel():
                    self._declare(recorder, getattr(original, part), getattr(stand_in, part), role, name)
            return
        block = recorder.storages.declare(stand_in, role, name if role == "weight" else "")
        if role == "input":
            options = self.workload.options
            stamp_input(recorder, stand_in, options.batch, max(options.lengths, default=None))
        if not stand_in.is_meta or stand_in is original:
            return
        counts = not (original.is_floating_point() or original.is_complex())
        if not lacks_values(original):
            small = (
                original.numel() <= _SCALE_ELEMENTS if role == "weight" else is_small(original.shape, original.dtype)
            )
            if small or (role == "input" and counts):
                give_shadow_values(block, stand_in, original.detach().cpu(), copy=True)
        elif role == "input" and counts and is_small(original.shape, original.dtype):
            give_shadow_values(block, stand_in, self._assumed(original, name), copy=True)
            self.notes["Integer inputs on the meta device were taken as ordinary tokens with no padding."] = None

    def _assumed(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        if "position" in name and tensor.ndim:
            return torch.arange(tensor.shape[-1]).expand(tensor.shape)
        is_named_as_tokens = not name or name.endswith(("input_ids", "inputs"))
        if is_named_as_tokens and tensor.ndim == 2 and tensor.dtype != torch.bool and hasattr(self.module, "config"):
            value = ordinary_tokens(self.module, {})[0]
        else:
            value = 0 if "type" in name else 1
        return torch.full((), value, dtype=tensor.dtype).expand(tensor.shape)


def _unshared(inputs: Inputs) -> Inputs:
    """A cache that the caller passes in would grow, and a batch in a mapping of its own would keep its tensors."""

    def own(value: Any) -> Any:
        if hasattr(value, "get_seq_length"):
            return copy.deepcopy(value)
        return value.data if isinstance(value, UserDict) else value

    return tuple(map(own, inputs[0])), {name: own(value) for name, value in inputs[1].items()}
