"""The dispatch mode that sees every operator and writes the trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from runcast.base.timing.clocks import Clock
from runcast.sources.tracing.recorder import custom
from runcast.sources.tracing.recorder.axes import BATCH, Stamp
from runcast.sources.tracing.recorder.describing import Described, Describer, Operand, opaque_operand
from runcast.sources.tracing.recorder.modules import ModuleTracker, in_backward
from runcast.sources.tracing.recorder.packed import packed_weights
from runcast.sources.tracing.recorder.schemas import Schema, schema_of
from runcast.sources.tracing.recorder.storages import Allocation, Storages, dtype_name
from runcast.sources.workloads.tensors import tensors_in
from runcast.trace.trace import Call, Checkpoint, Op, Parameter, Segment

_AXIS_VIEWS = ("unsqueeze", "t", "transpose", "select", "unbind", "split", "squeeze")


class Invocation(NamedTuple):
    """One operator about to run."""

    operator: OpOverload
    schema: Schema
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: Any  # equal for invocations whose outputs have equal shapes, unless they depend on values
    tensors: list[torch.Tensor]
    blocks: list[Allocation]

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)


class ScriptPlace(NamedTuple):
    """Where in a script an operator runs."""

    compiled: bool = False
    stream: int = 0
    line: str = ""


class RecordedOp(NamedTuple):
    """An `Op` while it is being traced, when its memory has no indices yet and its clock has not been read."""

    call: Call
    module: str
    phase: str
    reads: list[Allocation]
    writes: list[Allocation]
    views: int
    module_calls: int
    recomputed: bool
    clock_marks: tuple[Any, Any] | None
    place: ScriptPlace


class Executor(Protocol):
    """Gives an invocation's result, by running it or otherwise."""

    def __call__(self, invocation: Invocation, recorder: "Recorder") -> Any: ...


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        root: nn.Module | None = None,
        execute: Executor | None = None,
        *,
        clock: Clock | None = None,
        describer: Describer | None = None,
    ) -> None:
        super().__init__()
        self.modules = ModuleTracker(root)
        self.storages = Storages(self.position)
        self.execute = execute
        self.clock = clock
        self.phase = "forward"  # outside the backward pass
        self.muted = False
        self.hid_batch = False
        self.script_place: Callable[[], ScriptPlace] = ScriptPlace
        self.notes: dict[str, None] = {}
        # What a script's stand-ins learn, and the trace has under the same names.
        self.checkpoint = Checkpoint()
        self.job_options: dict[str, bool | int | str] = {}
        self.unpriced_bytes = 0
        self.packed_parameters: list[Parameter] = []
        self.on_record: Callable[[Any], None] | None = None
        self._describer = describer or Describer()
        self._described: dict[Any, Described] = {}
        self._packed: dict[int, tuple[Any, list[Operand], list[Allocation]]] = {}
        self._ops: list[RecordedOp] = []
        self._views = 0

    def position(self) -> int:
        """The index that the next op will have."""
        return len(self._ops)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # compilation is off while tracing, and torch's wrapper is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.muted:
            return func(*args, **kwargs)
        if types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass runs plain operators, which come back here
        if not isinstance(func, OpOverload):
            return self._higher_order(func, args, kwargs)
        schema = schema_of(func)
        if schema.is_composite and schema.name not in custom.REGISTERED:
            with self:  # these arrive whole under inference_mode
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if schema.is_view:
            self._views += 1
            if schema.name in _AXIS_VIEWS and not self.hid_batch:
                self.hid_batch = self._hides_lone_batch(schema.name, args)
            return func(*args, **kwargs)

        tensors: list[torch.Tensor] = []
        blocks: list[Allocation] = []
        key = (func, self._freeze((*args, *kwargs.items()), tensors, blocks))
        start = self.clock.mark() if self.clock else None
        if self.execute is None:
            result = func(*args, **kwargs)
        else:
            result = self.execute(Invocation(func, schema, args, kwargs, key, tensors, blocks), self)
        marks = (start, self.clock.mark()) if self.clock else None

        if schema.mutated or kwargs:  # `out=` is not read, and keywords may be out of the schema's order
            bound = schema.bind(args, kwargs)
            outputs = tensors_in(result) or tensors_in([bound[name] for name in schema.mutated])
            blocks = []
            self._freeze(tuple(bound[name] for name in schema.kept), [], blocks)
        else:
            outputs = tensors_in(result)

        def describe(results: Sequence[Operand], phase: str) -> Described:
            bound = schema.bind(args, kwargs)
            return self._describer.describe(
                *(schema.name, {name: self._freeze(bound[name], [], []) for name in schema.kept}, results, phase),
                overload=schema.overload,
                mutated=schema.mutated,
                tag=schema.tag,
                declared=custom.declared(schema.name, args, kwargs),
            )

        self._record(key, describe, blocks, outputs, marks)
        return result

    def _hides_lone_batch(self, name: str, args: tuple[Any, ...]) -> bool:
        """Whether this is a view of the first axis at a batch of 1, where strides cannot follow the samples."""
        tensor, axes = args[0], args[2:] if name == "split" else args[1 : 3 if name == "transpose" else 2]
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.shape[:1] != (1,):
            return False
        if (axes and 0 not in axes) or in_backward() or not (self.modules.stack or self.phase == "forward"):
            return False
        return any(stamp.kind == BATCH and stamp.extent == 1 for stamp in self.storages.find(tensor).stamps)

    def record_logical(
        self,
        name: str,
        args: Mapping[str, Any],
        outputs: Sequence[torch.Tensor],
        marks: tuple[Any, Any] | None = None,
        mutated: tuple[str, ...] = (),
    ) -> None:
        """Record an operator whose parts ran muted."""
        blocks: list[Allocation] = []
        if name == "recurrent" and any(stamp.kind == BATCH for stamp in self.storages.find(args["input"]).stamps):
            for state in (each for each in args["state"] if each.ndim == 3):  # made from sizes, as a rule
                block = self.storages.find(state)
                if block.role == "activation" and not block.stamps:
                    block.stamps = (Stamp(BATCH, state.stride(1), state.shape[1]),)
        frozen = {argument: self._freeze(value, [], blocks) for argument, value in args.items()}

        def describe(results: Sequence[Operand], phase: str) -> Described:
            return self._describer.describe(name, frozen, results, phase, mutated=mutated)

        self._record((name, *frozen.values()), describe, blocks, outputs, marks)

    def _record(
        self,
        key: Any,
        describe: Callable[[Sequence[Operand], str], Described],
        reads: list[Allocation],
        outputs: Sequence[torch.Tensor],
        marks: tuple[Any, Any] | None,
    ) -> None:
        module, backward, recomputed = self.modules.locate()
        phase = "backward" if backward else self.phase
        results = tuple(map(_operand, outputs))
        key = (key, results, phase, recomputed)
        described = self._described.get(key)
        if described is None:
            described = self._described[key] = describe(results, "forward" if recomputed else phase)
        writes = [self.storages.find(tensor, made=True) for tensor in outputs]
        for block, stamps in zip(writes, described.stamps, strict=True):
            if not block.stamps and block.role == "activation":
                block.stamps = stamps
        views, module_calls, place = self._views, self.modules.calls, self.script_place()
        self._ops.append(
            RecordedOp(described.call, module, phase, reads, writes, views, module_calls, recomputed, marks, place)
        )
        self._views = self.modules.calls = 0
        if self.on_record is not None:
            self.on_record(described.call)

    def _freeze(self, value: Any, tensors: list[torch.Tensor], blocks: list[Allocation]) -> Any:
        """A hashable copy with an `Operand` for each tensor. The tensors and their blocks are appended."""
        if isinstance(value, torch.Tensor):
            block = self.storages.find(value)
            tensors.append(value)
            blocks.append(block)
            if value.layout is torch.strided and not value.is_nested:
                return Operand(value.shape, value.stride(), value.dtype, block.stamps)
            self.notes["Sparse and nested tensors are counted as the dense tensors that would hold them."] = None
            return opaque_operand(value)
        if isinstance(value, list | tuple):
            return tuple([self._freeze(item, tensors, blocks) for item in value])
        if isinstance(value, torch.ScriptObject):
            return self._unpack(value, blocks)
        return value

    def _unpack(self, packed: Any, blocks: list[Allocation]) -> Any:
        if hash(packed) not in self._packed:
            weights, path = packed_weights(packed), self.modules.locate()[0]
            own = [self.storages.add(each.numel() * each.element_size(), each.dtype, "weight") for each in weights]
            for weight, block in zip(weights, own, strict=True):
                block.born, block.name = -1, f"{path}.packed_{len(self.packed_parameters)}".lstrip(".")
                self.packed_parameters.append(
                    Parameter(block.name, tuple(weight.shape), dtype_name(weight.dtype), False)
                )
            matrices = [index for index, weight in enumerate(weights) if weight.ndim > 1]
            self._packed[hash(packed)] = (packed, [_operand(weights[i]) for i in matrices], [own[i] for i in matrices])
        _, operands, own = self._packed[hash(packed)]
        blocks += own
        return operands[0] if len(operands) == 1 else tuple(operands)

    def _higher_order(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator.name() == "cond":
            predicate, if_true, if_false, operands = args
            with self:
                return (if_true if predicate else if_false)(*operands)
        result = operator(*args, **kwargs)
        self.record_logical(f"higher_order::{operator.name()}", {"operands": tensors_in(args)}, tensors_in(result))
        return result

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Operators in the block run natively and at full speed, and are not recorded."""
        muted, self.muted = self.muted, True
        try:
            with torch._C._DisableTorchDispatch():
                yield
        finally:
            self.muted = muted

    def line_at(self, position: int) -> str:
        """The script's line for the op at this position. It is empty if there is no such op yet."""
        return self._ops[position].place.line if position < len(self._ops) else ""

    def ops_since(self, position: int) -> list[RecordedOp]:
        return self._ops[position:]

    def segment(self) -> Segment:
        """What has been recorded since the last `start_segment`."""
        storages = self.storages.table(with_tokens=self.phase != "decode")
        index, clock = attrgetter("index"), self.clock
        ops = tuple(
            Op(
                call=op.call,
                module=op.module,
                phase=op.phase,
                reads=tuple(map(index, op.reads)),
                writes=tuple(map(index, op.writes)),
                views=op.views,
                module_calls=op.module_calls,
                recomputed=op.recomputed,
                seconds=clock.seconds(*op.clock_marks) if clock and op.clock_marks else None,
                compiled=op.place.compiled,
                stream=op.place.stream,
                line=op.place.line,
            )
            for op in self._ops
        )
        return Segment(ops, storages)

    def start_segment(self) -> None:
        self._ops.clear()
        self.storages.start_segment()


def _operand(tensor: torch.Tensor) -> Operand:
    if tensor.layout is torch.strided and not tensor.is_nested:
        return Operand(tensor.shape, tensor.stride(), tensor.dtype)
    return opaque_operand(tensor)


def current_recorder() -> Recorder | None:
    """The recorder that is listening on this thread."""
    modes = (mode for mode in reversed(_get_current_dispatch_mode_stack()) if isinstance(mode, Recorder))
    recorder = next(modes, None)
    return None if recorder is None or recorder.muted else recorder
