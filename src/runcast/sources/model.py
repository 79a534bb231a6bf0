"""A model that is traced: a module, a factory, or one that a library builds from published figures."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from cachetools import LRUCache

from runcast.base.errors import RuncastError
from runcast.sources.families.built_in import built_in_document, has_built_in_family
from runcast.sources.families.kept import keep_family, kept_document
from runcast.sources.inputs import ModelInputs
from runcast.sources.what_if import with_weights_as
from runcast.sources.workloads.naming import Published, find_published, is_factory
from runcast.sources.workloads.trace_cache import entry_for, may_reuse_traces, read_entry, write_entry
from runcast.trace.families.span import without_size
from runcast.trace.looping import with_loop
from runcast.trace.trace import Trace
from runcast.trace.trace_reading import own_trace_from
from runcast.trace.workload_options import Options

if TYPE_CHECKING:
    from runcast.sources.workloads.workload import Workload


class ModelSource:
    """It looks for a trace that is built in or was kept, and then runs the model."""

    is_fixed: ClassVar[bool] = False

    def __init__(self, model: object, inputs: ModelInputs) -> None:
        self.model: Any = model
        if isinstance(model, str | os.PathLike) and not is_factory(name := os.fspath(model).strip()):
            self.model = find_published(name)
        self.inputs = inputs
        self._traces: LRUCache[Options, Trace] = LRUCache(maxsize=32)
        self._classes: set[type] = set()  # of the modules that were traced

    @property
    def runs_user_code(self) -> bool:
        loss = self.inputs.loss
        has_own_loss = callable(loss) or is_factory(loss or "")
        return not isinstance(self.model, Published) or has_own_loss

    def workload(self, given: Mapping[str, Any]) -> Options:
        workload = Options.from_dict(given)
        if isinstance(self.inputs.loss, str) and workload.mode != "train":
            raise RuncastError(f'loss needs mode "train", but the mode is "{workload.mode}".')
        return workload

    def at_hand(self, workload: Options) -> Trace | None:
        if workload not in self._traces:
            trace = self._what_if(workload) if self._is_what_if(workload) else self._cached(workload)
            if trace is None:
                return None
            self._traces[workload] = trace
        return self._traces[workload]

    def trace(self, workload: Options) -> Trace:
        if self._is_what_if(workload):
            self.trace(replace(workload, quantize=None))
        if trace := self.at_hand(workload):
            return trace
        self._traces[workload] = trace = self._traced(workload)
        return trace

    def load(self, workload: Options, *, weights: bool) -> "Workload":
        """The model with its inputs, ready to run."""
        from runcast.sources.workloads.loading import load_workload

        inputs = self.inputs
        return load_workload(
            self.model, inputs.args, inputs.kwargs, options=workload, loss=inputs.loss, weights=weights
        )

    @property
    def _needs_weights(self) -> bool:
        return self.inputs.weight_free is False

    @property
    def _is_only_figures(self) -> bool:
        """Whether it is a published model that is traced with no weights and none of the user's code."""
        return not (self.runs_user_code or self._needs_weights)

    def _is_what_if(self, workload: Options) -> bool:
        """Whether its quantisation only changes how the trace of the plain model is priced."""
        if not self._is_only_figures:
            return False
        return bool(workload.quantize) and workload.mode != "train" and not self.model.is_quantized

    def _what_if(self, workload: Options) -> Trace | None:
        plain = self.at_hand(replace(workload, quantize=None))
        return plain and with_weights_as(plain, workload.quantize)

    def _cache_entry(self, workload: Options, kind: str = "traces") -> Path | None:
        if not self._is_only_figures:
            return None
        told = {"args": self.inputs.args, "kwargs": self.inputs.kwargs or {}, "loss": self.inputs.loss}
        return entry_for(self.model, workload, told, kind)

    @property
    def _has_families(self) -> bool:
        """Whether its traces follow from the workload's options alone."""
        inputs = self.inputs
        if not self._is_only_figures or self.model.is_pipeline:
            return False
        return inputs.args is None and not inputs.kwargs and inputs.loss is None

    def _family_entry(self, workload: Options) -> Path | None:
        return self._cache_entry(without_size(workload), "families") if self._has_families else None

    def _cached(self, workload: Options) -> Trace | None:
        if self._has_families and may_reuse_traces() and (document := built_in_document(self.model, workload)):
            return own_trace_from(document)
        if (entry := self._cache_entry(workload)) and (trace := read_entry(entry)):
            return trace
        if (entry := self._family_entry(workload)) and (document := kept_document(entry, workload)):
            return own_trace_from(document)
        return None

    def _traced(self, workload: Options) -> Trace:
        # Before torch is loaded, since a program may patch a loaded torch.
        entry, family_entry = self._cache_entry(workload), self._family_entry(workload)
        is_built_in = family_entry is not None and has_built_in_family(self.model, workload)
        trace = self.traced(workload)
        if entry:
            write_entry(entry, trace, self._classes)
        if family_entry and not is_built_in:
            keep_family(
                family_entry,
                workload,
                trace,
                trace=self.traced,
                default=lambda: self.load(without_size(workload), weights=False).options,
                classes=self._classes,
            )
        return trace

    def traced(self, workload: Options) -> Trace:
        """Runs the model, whatever is kept or built in."""
        from runcast.sources.tracing.equal_layers import trace_equal_layers
        from runcast.sources.tracing.workload_trace import trace_workload, with_probe

        weight_free = self.inputs.weight_free
        loaded = self.load(workload, weights=self._needs_weights)
        trace = None if self._needs_weights else trace_equal_layers(loaded)
        trace = with_probe(loaded, trace or trace_workload(loaded, weight_free=weight_free), weight_free)
        self._classes.update(map(type, loaded.module.modules()))
        return with_loop(trace, *loaded.repeat) if loaded.repeat else trace
