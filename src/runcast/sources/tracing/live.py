"""Recording the user's own loop as it runs: its models, its optimizers and its steps."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from runcast.sources.tracing.logical.optimizing import kind_of, record_step
from runcast.sources.tracing.recorder.dispatch_mode import Recorder
from runcast.sources.tracing.recorder.modules import in_backward
from runcast.sources.tracing.recorder.storages import local_part
from runcast.sources.tracing.step_finding import FoundStep, ModelCall, TokenIds, Update, find_steps
from runcast.sources.tracing.switching import assemble, described, listening, mark_gradients, stamp_input, unnested
from runcast.sources.workloads.tensors import own_dtype, tensors_in
from runcast.trace.optimizer_kinds import update_note
from runcast.trace.selecting import selected
from runcast.trace.trace import Loop, Parameter, RecordedLayout, Segment, Trace
from runcast.trace.workload_options import Options

_AUTOCAST = {torch.float16: "amp-fp16", torch.bfloat16: "amp-bf16"}
_NOT_WORDS = re.compile(r"pos|wpe|type|segment|relative|bias", re.IGNORECASE)


class LiveRecording:
    """Nothing is swapped or restored: the models learn as they would."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.calls: list[ModelCall] = []
        self.updates: list[Update] = []
        self.on_update: Callable[[], None] = lambda: None
        self.kind_of = kind_of
        # Lowering divides every weight under ZeRO 3, so one that its engine never had is recorded as a buffer.
        self.stays_whole: Callable[[torch.Tensor], bool] = lambda weight: False
        self.other_optimizers: dict[str, None] = {}  # the classes of those that are of no known kind, in order
        self._recorded_models: set[str] = set()  # the paths of those that have been given an input on the device
        self._loose: dict[str, torch.Tensor] = {}  # trained, but part of no model that was called
        self._stepping: list[torch.optim.Optimizer] = []  # one optimizer may wrap another
        self._wrappers: set[int] = set()  # those that do, by id
        self._optimizer = "none"
        self._step_start: Any = None
        self._final: Trace | None = None
        # The model that was called last, and those that were there at the last update. The code may drop them sooner
        # than their parameters are listed.
        self._called: list[nn.Module] = []
        self._updated: list[nn.Module] = []
        recorder.modules.on_enter, recorder.modules.on_return = self._on_enter, self._on_return

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(listening(self.recorder))
            yield

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.claim_weights()
        with self.watching():
            try:
                yield
            finally:
                self.recorder.muted = True  # for good: a graph that was built here may run its backward pass later
                self._final = self.trace()
                self._called = self._updated = []

    def let_go(self) -> None:
        """Drops the references to models that the code itself may have dropped."""
        self._updated = []

    def abandon_step(self) -> None:
        """An error has ended it."""
        self._stepping.clear()
        self.recorder.phase, self.recorder.muted = "forward", False

    def trace(self) -> Trace:
        """All that has been recorded so far."""
        if self._final is not None:
            return self._final
        segment, steps = self.steps()
        rest = sorted(set(range(len(segment.ops))).difference(*(step.positions for step in steps)))
        if len(steps) < 2 and not rest and all(step.num_micro_batches == 1 for step in steps):
            return self.trace_of([segment], steps)
        segments = [selected(segment, step.positions) for step in steps]
        aside = [selected(segment, rest, aside=True)] if rest else []
        covered = f"{len(steps)} steps" if len(steps) > 1 else f"{len(steps)} step"
        if rest:
            covered += " and what ran beside, such as evaluation"
        note = f"The figures cover {covered}. A prediction is of one step."
        trace = self.trace_of(segments + aside, steps)
        return replace(trace, loop=loop_of(steps), notes=(note, *trace.notes))

    def steps(self) -> tuple[Segment, list[FoundStep]]:
        self.claim_weights()
        segment = self.recorder.segment()
        return segment, find_steps(segment, self.calls, self.updates)

    def trace_of(
        self, segments: Sequence[Segment], steps: Sequence[FoundStep], whole: Sequence[Parameter] = ()
    ) -> Trace:
        models, parameters = self.recorder.modules.models, self.parameters()
        main = next((call for step in reversed(steps) for call in step.batches), ModelCall("", 0))
        autocast = next((call.dtype for call in reversed(self.calls) if call.dtype), None)
        dtype = own_dtype(parameters.values())
        options = Options(
            mode="train" if any(op.phase == "backward" for segment in segments for op in segment.ops) else "forward",
            batch=main.batch,
            seq=main.seq,
            dtype=autocast if autocast and dtype == "fp32" else dtype,
            optimizer=self._optimizer,
        )
        kinds = [self.recorder.modules.classes[path] for path in ([""] if "" in models else models)]
        name = " and ".join(kinds) or "the loop"
        trace = assemble(name, options, self.recorder, segments, whole or described(parameters), ())
        return unnested(replace(trace, other_optimizers=tuple(self.other_optimizers)), list(models))

    def parameters(self) -> dict[str, torch.Tensor]:
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for path, model in self.recorder.modules.models.items():
            if self._stayed_on_host(path, model):
                continue
            for name, parameter in model.named_parameters(path):
                found.setdefault(id(parameter), (name, parameter))
        for name, loose in self._loose.items():
            found.setdefault(id(loose), (name, loose))
        return {name: each for name, each in found.values() if not nn.parameter.is_lazy(each)}

    def _stayed_on_host(self, path: str, model: nn.Module) -> bool:
        """A script may call a model on the CPU to learn its shapes, and train another."""
        if not self._recorded_models or path in self._recorded_models:
            return False
        weights = (each for each in model.parameters() if not nn.parameter.is_lazy(each))
        return not any(self.recorder.storages.find(local_part(each)).size_bytes for each in weights)

    def claim_weights(self) -> dict[int, str]:
        """Returns the parameters' names, by id."""
        recorder, parameters = self.recorder, self.parameters()
        for name, parameter in parameters.items():
            recorder.storages.claim(parameter, "buffer" if self.stays_whole(parameter) else "weight", name)
        for model in recorder.modules.models.values():
            for buffer in filter(lambda each: not nn.parameter.is_lazy(each), model.buffers()):
                recorder.storages.claim(buffer, "buffer")
        mark_gradients(recorder, parameters.items())
        return {id(parameter): name for name, parameter in parameters.items()}

    def _on_enter(self, module: nn.Module, path: str, args: tuple[Any, ...]) -> None:
        if in_backward():
            return
        if not self.recorder.modules.stack:
            self.calls.append(ModelCall(path, self.recorder.position(), is_training=module.training))
            self.calls[-1].has_weights = next(module.parameters(), None) is not None
            self._called = [self.recorder.modules.models.get(path.partition(".")[0], module)]
        call, first = self.calls[-1], local_part(args[0]) if args else None
        axes = 1 if isinstance(module, nn.Embedding) else 2  # that an input with a batch has at least
        if isinstance(module, nn.Embedding) and _are_tokens(first, path, call.batch):
            call.texts.append(TokenIds(self.recorder.storages.find(first), int(first.storage_offset()), first.numel()))
        if call.input is None and isinstance(first, torch.Tensor) and not first.is_nested and first.ndim >= axes:
            call.input = self.recorder.storages.find(first)
            if call.input.size_bytes:
                self._recorded_models.add(call.path.partition(".")[0])
            call.offset = int(first.storage_offset()) if first.layout is torch.strided else 0
            call.batch = len(first) or None
            call.seq = first.shape[1] or None if first.ndim == 2 and not first.is_floating_point() else None
            if call.batch and not call.input.stamps:
                stamp_input(self.recorder, first, call.batch, call.seq)
            kind = "cpu" if first.is_meta else first.device.type
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                call.dtype = _AUTOCAST.get(torch.get_autocast_dtype(kind))

    def _on_return(self, output: Any) -> None:
        if not in_backward():
            self.calls[-1].end = self.recorder.position()
            self.calls[-1].learns = any(each.requires_grad for each in tensors_in(output))
            self.calls[-1].outputs = [self.recorder.storages.find(local_part(each)) for each in tensors_in(output)]

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        self._wrappers.update(id(each) for each in self._stepping if each is not optimizer)
        self._stepping.append(optimizer)
        names = self.recorder.modules.names
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if id(parameter) not in names and not any(parameter is each for each in self._loose.values()):
                self._loose[f"parameter_{len(self._loose)}"] = parameter

        def outside(closure: Any) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                self.recorder.phase, self.recorder.muted = "forward", False
                try:
                    return closure(*args, **kwargs)
                finally:
                    self._begin_update(optimizer)

            return run if callable(closure) else closure

        self._begin_update(optimizer)
        return (args[0], *map(outside, args[1:])), {name: outside(value) for name, value in kwargs.items()}

    def _begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        recorder = self.recorder
        self.claim_weights()
        recorder.phase, recorder.muted = "optimizer", self.kind_of(optimizer) is not None
        self._step_start = recorder.clock.mark() if recorder.clock else None

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        recorder = self.recorder
        marks = (self._step_start, recorder.clock.mark()) if recorder.clock else None
        names, states = self.claim_weights(), 0
        for parameter, state in optimizer.state.items():
            tensors = tensors_in([value for name, value in state.items() if name != "step"]) if state else []
            states = max(states, len(tensors))
            for tensor in tensors:
                recorder.storages.claim(tensor, "optimizer", names.get(id(parameter), ""))
        muted, recorder.muted = recorder.muted, False
        if muted and (kind := self.kind_of(optimizer)):
            self._optimizer = kind
            stepped = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
            fused = any(group.get("fused") for group in optimizer.param_groups)
            record_step(recorder, kind, list(map(local_part, stepped)), states, marks, fused=fused)
        elif id(optimizer) not in self._wrappers:
            self.other_optimizers[type(optimizer).__name__] = None
            recorder.notes[update_note(type(optimizer).__name__)] = None
        del self._stepping[self._stepping.index(optimizer) :]
        if not self._stepping:
            recorder.phase = "forward"
            self.updates.append(Update(recorder.position(), id(optimizer)))
            self._updated = list(recorder.modules.models.values())
            self.on_update()


def _are_tokens(indices: object, path: str, batch: int | None) -> TypeGuard[torch.Tensor]:
    """Embeddings also look up positions and segments, which the samples share or which go by those names."""
    if not isinstance(indices, torch.Tensor) or indices.is_nested or indices.ndim != 2:
        return False
    is_shared = 0 in indices.stride() or len(indices) < min(batch or 1, 2)
    return not is_shared and not _NOT_WORDS.search(path.rpartition(".")[2])


def loop_of(steps: Sequence[FoundStep]) -> Loop:
    return Loop(
        steps=len(steps),
        samples=fmean(sum(call.batch or 0 for call in step.batches) for step in steps),
        tokens=fmean(step.tokens for step in steps),
        layout=RecordedLayout(accumulate=max(step.num_micro_batches for step in steps)),
    )
