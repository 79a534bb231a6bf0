"""Standing in for a model's `forward` at every shape of a range."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from runcast.base.errors import describe
from runcast.placement.capture.call_capture import call_flattener
from runcast.placement.capture.structure import OpaqueError, Structure, unflatten
from runcast.placement.ranges.contenders import Contender, UnfitInputError
from runcast.placement.ranges.shape_range import ShapeRange, Sizes, nearest, without_sizes
from runcast.placement.runtime.regions import Events, Region, needs_own_code, writes_to

_REMEMBERED_SHAPES = 1024


@dataclass(frozen=True, slots=True)
class OutputOrder:
    """How a graph's outputs become the model's. The graph gives a tensor once, though the model may return it twice."""

    positions: tuple[int, ...]
    dim_orders: tuple[tuple[int, ...], ...]  # of each of the graph's outputs in eager's memory, outermost first

    def arrange(self, results: Sequence[Tensor]) -> list[Tensor]:
        laid_out = [_laid_out(tensor, order) for tensor, order in zip(results, self.dim_orders, strict=True)]
        return [laid_out[position] for position in self.positions]


def _laid_out(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    if order == tuple(range(len(order))):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


@dataclass(frozen=True, slots=True, kw_only=True)
class RangePlan:
    range: ShapeRange
    input_layout: Structure
    output_layout: Structure
    order: OutputOrder
    winners: Mapping[Sizes, Contender | None]  # by probe; None where the model's own code is the fastest
    left_to_layers: frozenset[Sizes]  # examples at which the plan made layer by layer is faster still
    savable: Mapping[Sizes, Contender]  # the fastest at each probe of those that need no model; empty if none ran

    def answer(self, contender: Contender, tensors: Sequence[Tensor]) -> Any:
        with torch.no_grad():
            return unflatten(self.output_layout, iter(self.order.arrange(contender(tensors))))


_Found = tuple[RangePlan, Contender | None]


class RangeRegion:
    """Calls that are in no range go on to the `forward` that it replaces."""

    def __init__(self, module: nn.Module, plans: Sequence[RangePlan], events: Events) -> None:
        self._next: Callable[..., Any] = module.forward
        self._own_code = self._next.__wrapped__ if isinstance(self._next, Region) else self._next  # type: ignore[attr-defined]
        update_wrapper(self, self._own_code, updated=())
        self._flatten = call_flattener(self._own_code)
        plans_by_kind = {without_sizes(plan.input_layout): plan for plan in plans}
        self._has_winners = any(winner for plan in plans for winner in plan.winners.values())
        self._events, self._failed = events, set[Contender]()
        self._weights = [*module.parameters(), *module.buffers()]
        self._stamp = writes_to(self._weights)
        self._winner = lru_cache(_REMEMBERED_SHAPES)(partial(_winner, plans_by_kind))

    def serves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Says whether such a call would be placed, rather than run the model's own code."""
        if not self._has_winners and not isinstance(self._next, Region):
            return False
        if (found := self._find(args, kwargs, [])) is not None:
            return found[1] is not None
        if isinstance(self._next, Region):
            return self._next.serves(args, kwargs)
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        if (found := self._find(args, kwargs, tensors)) is None:
            return self._next(*args, **kwargs)
        plan, contender = found
        is_usable = contender not in self._failed and self._stamp == writes_to(self._weights)
        if contender is None or not is_usable or needs_own_code(tensors):
            return self._own_code(*args, **kwargs)
        try:
            return plan.answer(contender, tensors)
        except UnfitInputError:
            reason = None
        except Exception as error:
            reason = f"{contender.name} raised {describe(error)}"
        output = self._own_code(*args, **kwargs)  # if this raises too, the input is at fault and the plan stays
        if reason:
            self._failed.add(contender)
            self._events.failures.append(reason)
            self._events.on_failure(reason)
        return output

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> _Found | None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return None
        try:
            return self._winner(self._flatten(args, kwargs, tensors), *[tensor.shape for tensor in tensors])
        except (OpaqueError, TypeError):
            return None


def _winner(plans: Mapping[Structure, RangePlan], layout: Structure, *shapes: torch.Size) -> _Found | None:
    plan = plans.get(without_sizes(layout))
    sizes = plan.range.sizes_of(shapes) if plan else None
    if plan is None or sizes is None or sizes in plan.left_to_layers:
        return None
    return plan, plan.winners[nearest(list(plan.winners), sizes)]
