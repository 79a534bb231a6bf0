"""Running operators on the meta device, while small tensors keep real values on the CPU.

Models read values for control flow: masks, positions, routing, the end of generation. So a meta storage may have
shadow values on the CPU, and an operator whose inputs are all known also runs on those. Where a value
that depends on the weights is read, a plausible one is made up, and the trace says so.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from runcast.base.errors import RuncastError
from runcast.sources.tracing.recorder.describing import Operand, flat_operands
from runcast.sources.tracing.recorder.dispatch_mode import Invocation, Recorder
from runcast.sources.tracing.recorder.real import Guard
from runcast.sources.tracing.recorder.shapes import META, build, call_with, infer, meta_like, operands_of
from runcast.sources.tracing.recorder.storages import Allocation
from runcast.sources.tracing.weightless import guesses
from runcast.sources.tracing.weightless.guesses import Guess
from runcast.sources.workloads.tensors import map_arguments, tensors_in

_CPU = torch.device("cpu")
_FLOAT_ELEMENTS = 2**16
_MASK_ELEMENTS = 2**20  # attention masks are large, and seldom read
_MANY_CHOICES = 256  # for each row, as of keys in sparse attention: they only make a mask
_INDEX_BYTES = 2**26
_RUN_BYTES = 2**30  # of the inputs of an operator that has to run for real
_MOST_GUESSES = 100_000
_UNKNOWABLE = object()
_NO_SHAPE_RULE = ("no fake impl", "as opposed to FakeTensors")  # the latter has a size that depends on values


def is_small(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether such a tensor gets shadow values."""
    if dtype.is_floating_point or dtype.is_complex:
        return prod(shape) <= _FLOAT_ELEMENTS
    return prod(shape) <= _MASK_ELEMENTS if len(shape) > 3 else prod(shape) * dtype.itemsize <= _INDEX_BYTES


def give_shadow_values(block: Allocation, tensor: torch.Tensor, values: torch.Tensor, *, copy: bool = False) -> None:
    """`tensor` is the meta tensor that fills `block`."""
    if copy or values.stride() != tensor.stride() or values.storage_offset() or values.dtype != tensor.dtype:
        storage = torch.zeros(block.size_bytes, dtype=torch.uint8).untyped_storage()
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        shadow_view(storage, tensor)[once].copy_(values[once])
        block.shadow_values = storage
    else:
        block.shadow_values = values.untyped_storage()


def shadow_view(storage: torch.UntypedStorage, tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


class Weightless:
    def __init__(self, guard: Guard, shapes: dict[Any, Any] | None = None) -> None:
        self._guard = guard
        self._shapes = {} if shapes is None else shapes
        self._guesses = 0
        self.tokens: Sequence[int] = ()  # what generation picks between the model's calls
        self.guessed_in: dict[str, None] = {}  # the modules whose control flow rests on a guess
        self.on_guessed_selection: Callable[[], object] = lambda: None

    def __call__(self, invocation: Invocation, recorder: Recorder) -> Any:
        schema, tensors = invocation.schema, invocation.tensors
        self._guard.protect(invocation)
        if schema.reads_values and (schema.name != "index" or any(map(_is_mask, tensors[1:]))):
            return self._from_values(invocation, recorder)
        shapes = self._output_shapes(invocation)
        if shapes is _UNKNOWABLE:
            return self._from_values(invocation, recorder)
        known = all(
            block.shadow_values is not None or not t.is_meta
            for t, block in zip(tensors, invocation.blocks, strict=False)
        )
        if schema.mutated:
            return self._in_place(invocation, recorder, shapes, known)
        outputs = flat_operands(shapes)
        device = invocation.kwargs.get("device")
        if schema.name == "_to_copy" and device == _CPU and tensors[0].is_meta and _size(outputs) <= _INDEX_BYTES:
            return self._from_values(invocation, recorder)
        return self._new_tensors(invocation, recorder, shapes, outputs, known)

    def _output_shapes(self, invocation: Invocation) -> Any:
        """The operator's results as operands, or `_UNKNOWABLE` if they cannot be told from its inputs' shapes."""
        # 1 and 1.0 are equal as keys, but promote an integer tensor differently. The default type is that of
        # a new tensor, and of a quotient of integers.
        key = (invocation.key, torch.get_default_dtype(), *map(type, invocation.args))
        if (shapes := self._shapes.get(key)) is None:
            try:
                shapes = infer(invocation)
            except NotImplementedError:
                shapes = _UNKNOWABLE
            except RuntimeError as error:
                if not any(words in str(error) for words in _NO_SHAPE_RULE):
                    raise
                shapes = _UNKNOWABLE
            self._shapes[key] = shapes
        return shapes

    def _new_tensors(
        self, invocation: Invocation, recorder: Recorder, shapes: Any, outputs: list[Operand], known: bool
    ) -> Any:
        """Makes the results, with shadow values where they are small and their inputs are `known` or can be guessed."""
        schema, tensors, device = invocation.schema, invocation.tensors, invocation.kwargs.get("device")
        values = None
        guessed = _guessed(invocation)
        if guessed and schema.name in guesses.THRESHOLDS and tensors[0].is_floating_point():
            guessed = Guess.THRESHOLD
        if known and (all(is_small(each.shape, each.dtype) for each in outputs) or _shrinks(outputs, tensors)):
            on_cpu = device == _CPU or (device is None and not any(tensor.is_meta for tensor in tensors))
            # A float tensor made on the CPU would meet meta ones, and autograd refuses gradients from elsewhere.
            if on_cpu and not any(each.dtype.is_floating_point and each.shape for each in outputs):
                return self._tainted(self._on_values(invocation, recorder), recorder, guessed)
            try:
                values = tensors_in(self._on_values(invocation, recorder))
            except (RuntimeError, IndexError):  # the CPU lacks the type, or a guessed index is out of range
                values = None
        elif outputs and not known and not outputs[-1].dtype.is_floating_point:
            values, guessed = self._guess(invocation, recorder, outputs)
        result = build(shapes)
        if values is not None:
            for tensor, value in zip(tensors_in(result), values, strict=False):
                block = recorder.storages.find(tensor, made=True)
                give_shadow_values(block, tensor, value.zero_() if "empty" in schema.name else value)
                block.guessed = guessed
        return result

    def _guess(self, invocation: Invocation, recorder: Recorder, outputs: list[Operand]) -> tuple[Any, int]:
        """Values for a choice or a comparison among unknown numbers, and whether reading them deserves a note."""
        name, last = invocation.schema.name, outputs[-1]
        tokens = () if recorder.modules.stack else self.tokens
        if name == "topk" and last.shape[-1:] >= (_MANY_CHOICES,) and prod(last.shape) > _MASK_ELEMENTS:
            return None, Guess.PLAIN
        if name in guesses.CHOOSERS and last.dtype == torch.int64 and is_small(last.shape, last.dtype):
            return guesses.choices(invocation, outputs, tokens), Guess.NONE if tokens else Guess.PLAIN
        if name in ("any", "all") and not last.shape:  # one element of a constant says as much as a billion
            return [torch.tensor(name == "all")], Guess.PLAIN
        if last.dtype == torch.bool and prod(last.shape) <= _FLOAT_ELEMENTS and invocation.schema.tag:
            kind = Guess.THRESHOLD if name in guesses.THRESHOLDS else Guess.PLAIN
            return tensors_in(self._on_values(invocation, recorder)), kind
        return None, Guess.PLAIN

    def _values(self, tensor: torch.Tensor, recorder: Recorder, operator: str) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        block = recorder.storages.find(tensor)
        # Work on the elements that pass a threshold must not count as none.
        takes_all = block.guessed == Guess.THRESHOLD and operator in guesses.SELECTORS and _is_mask(tensor)
        values = (
            guesses.constant(tensor, operator)
            if block.shadow_values is None
            else shadow_view(block.shadow_values, tensor)
        )
        return torch.ones_like(values) if takes_all and not values.any() else values

    def _on_values(self, invocation: Invocation, recorder: Recorder) -> Any:
        return call_with(invocation, lambda tensor: self._values(tensor, recorder, invocation.schema.name), _CPU)

    def _tainted(self, result: Any, recorder: Recorder, guessed: int) -> Any:
        for tensor in tensors_in(result):
            block = recorder.storages.find(tensor, made=True)
            block.guessed = max(block.guessed, guessed)
        return result

    def _in_place(self, invocation: Invocation, recorder: Recorder, shapes: Any, known: bool) -> Any:
        bound = invocation.schema.bind(invocation.args, invocation.kwargs)
        targets = tensors_in([bound[name] for name in invocation.schema.mutated])
        returned = invocation.operator._schema.returns
        aliased = bool(returned) and all(each.alias_info for each in returned)
        for target, operand in zip(targets, flat_operands(shapes) if aliased else (), strict=False):
            if target.shape != operand.shape:  # `out=` resizes
                target.resize_(operand.shape)
                known = known and not target.is_meta
        if known:
            try:
                self._on_values(invocation, recorder)
            except (RuntimeError, IndexError):
                known = False
        guessed = max(Guess(not known), _guessed(invocation))
        for target in targets:
            block = recorder.storages.find(target)
            block.shadow_values, block.guessed = block.shadow_values if known else None, guessed
        if not aliased:
            return build(shapes)
        return targets[0] if len(returned) == 1 else tuple(targets)

    def _from_values(self, invocation: Invocation, recorder: Recorder) -> Any:
        """Runs an operator whose result cannot be told from shapes, on known or made-up values."""
        schema, tensors = invocation.schema, invocation.tensors
        unknown = [
            t.is_meta and block.shadow_values is None for t, block in zip(tensors, invocation.blocks, strict=False)
        ]
        # Of these operators' inputs, the first gives only data, and the others give the shape.
        skip = 1 if schema.name in ("index", "masked_select", "_pack_padded_sequence", "_ctc_loss") else 0
        if any(unknown[skip:]) or any(block.guessed for block in invocation.blocks[skip:]):
            self._note_guess(recorder)
            if schema.name in guesses.SELECTORS:
                self.on_guessed_selection()
        if skip and unknown[0] and schema.name != "_ctc_loss":
            return self._selection(invocation, recorder)
        if sum(tensor.nbytes for tensor, made_up in zip(tensors, unknown, strict=True) if made_up) > _RUN_BYTES:
            raise RuncastError(
                f"{schema.name} needs real values, and its inputs are too large to make up. "
                "If it is your operator, give it a fake implementation with torch.library.register_fake."
            )
        result = call_with(invocation, lambda t: self._values(t, recorder, schema.name).contiguous(), _CPU)
        guessed = max(Guess(any(unknown)), _guessed(invocation))
        if schema.name == "_to_copy" or not any(tensor.is_meta for tensor in tensors):
            return self._tainted(result, recorder, guessed)

        def on_meta(value: torch.Tensor) -> torch.Tensor:
            tensor = meta_like(value)
            block = recorder.storages.find(tensor, made=True)
            if not (guessed and value.is_floating_point()):
                give_shadow_values(block, tensor, value)
            block.guessed = guessed
            return tensor

        if schema.name == "_pack_padded_sequence":  # its batch sizes live on the CPU
            return on_meta(result[0]), result[1]
        return map_arguments(on_meta, result)

    def _selection(self, invocation: Invocation, recorder: Recorder) -> Any:
        """Selecting from unknown data, which is never made up."""
        name, (data, selector, *rest) = invocation.schema.name, invocation.args

        def known(tensor: torch.Tensor) -> torch.Tensor:
            return self._values(tensor, recorder, name)

        if name == "masked_select":
            return torch.empty(int(torch.broadcast_tensors(known(selector), known(data))[0].sum()), **_like(data))
        if name == "_pack_padded_sequence":
            steps = torch.empty(*data.shape[:2], 1)
            packed, batch_sizes = invocation.operator(steps, known(selector), *rest)
            return torch.empty(len(packed), *data.shape[2:], **_like(data)), batch_sizes
        indices: list[Any] = []
        for index in selector:
            is_mask = index is not None and _is_mask(index)
            count = int(known(index).count_nonzero()) if is_mask else 0
            indices += [torch.empty(count, dtype=torch.long, device=META)] * index.ndim if is_mask else [index]
        return build(operands_of(invocation.operator(data, map_arguments(meta_like, indices))))

    def _note_guess(self, recorder: Recorder) -> None:
        if recorder.modules.stack or not self.tokens:  # that generation goes on to its limit has a note of its own
            self.guessed_in[recorder.modules.locate()[0]] = None
        self._guesses += 1
        if self._guesses > _MOST_GUESSES:
            raise RuncastError("the model loops on a value that depends on its weights. Trace it with real weights.")


def _guessed(invocation: Invocation) -> int:
    return max((block.guessed for block in invocation.blocks), default=Guess.NONE)


def _like(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "device": META}


def _is_mask(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bool, torch.uint8)


def _size(outputs: Sequence[Operand]) -> int:
    return sum(prod(each.shape) * each.dtype.itemsize for each in outputs)


def _shrinks(outputs: Sequence[Operand], tensors: Sequence[torch.Tensor]) -> bool:
    """Integers no larger than what they come from stay known, however large the batch."""
    sources = [tensor.nbytes for tensor in tensors if not tensor.is_floating_point() and all(tensor.stride())]
    return not any(each.dtype.is_floating_point for each in outputs) and _size(outputs) <= max(sources, default=0)
