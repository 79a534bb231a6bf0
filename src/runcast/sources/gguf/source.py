"""A GGUF as a source. Its header gives a transformers config, which is traced like any published model."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runcast.sources.inputs import ModelInputs
from runcast.sources.model import ModelSource
from runcast.sources.workloads.configs import checked_config
from runcast.sources.workloads.naming import Published
from runcast.trace.stored_weights import WeightsFile
from runcast.trace.trace import Trace
from runcast.trace.workload_options import Options

if TYPE_CHECKING:
    from runcast.sources.gguf.header import Header
    from runcast.sources.workloads.workload import Workload

UNQUANTISED_NOTE = "PyTorch runs the unquantised model that the GGUF describes. Only llama.cpp uses the file's types."


class GgufSource(ModelSource):
    """The traces are those of the plain model. `file` says how its weights are stored."""

    def __init__(self, location: str, header: "Header", inputs: ModelInputs, *, is_on_hub: bool) -> None:
        # These import the `gguf` package, which a caller that only tests for this class should not wait for.
        from runcast.sources.gguf.agreement import idle_tensors
        from runcast.sources.gguf.architectures import figures_for
        from runcast.sources.gguf.contents import Contents, architecture_of, quantize_of

        architecture = architecture_of(location, header)
        config_of = figures_for(location, architecture)
        self._contents = Contents(location, architecture, header)
        # The trace cache goes by this name too, so it is the same for every quantisation of a model.
        super().__init__(Published("the GGUF", checked_config(config_of(self._contents), location)), inputs)
        self.file = WeightsFile(
            location, is_on_hub, architecture, quantize_of(header), header.tensors, header.file_bytes
        )
        self.idle_tensors = frozenset(tensor.name for tensor in idle_tensors(self._contents))
        self.name = location if is_on_hub else _name_on_disk(Path(location), header)

    def load(self, workload: Options, *, weights: bool) -> "Workload":
        loaded = super().load(workload, weights=weights)
        checkpoint = replace(loaded.checkpoint, notes=(UNQUANTISED_NOTE, *loaded.checkpoint.notes))
        return replace(loaded, name=self.name, notes=(UNQUANTISED_NOTE, *loaded.notes), checkpoint=checkpoint)

    def _cached(self, workload: Options) -> Trace | None:
        trace = super()._cached(workload)
        return trace and self._checked(trace, workload)

    def _traced(self, workload: Options) -> Trace:
        return self._checked(super()._traced(workload), workload)

    def _checked(self, trace: Trace, workload: Options) -> Trace:
        """A trace from the cache may have been made for another file."""
        from runcast.sources.gguf.agreement import check_agreement, notes_on_idle_parts

        notes = notes_on_idle_parts(self._contents)
        if workload.task is None:  # another head has other weights
            own = (parameter for parameter in trace.parameters if "lora_" not in parameter.name)
            notes += check_agreement(self._contents, own)
        checkpoint = replace(
            trace.checkpoint,
            notes=(*trace.checkpoint.notes, *notes),
            has_draft_layers=bool(self._contents.draft_tensors),
        )
        return replace(trace, name=self.name, notes=(*trace.notes, *notes), checkpoint=checkpoint)


def _name_on_disk(path: Path, header: "Header") -> str:
    """Ollama names a file by its digest, which says less than the header does."""
    stated = header.keys.get("general.name")
    if path.suffix.lower() != ".gguf" and isinstance(stated, str) and stated.strip() and stated.isprintable():
        return f"{stated.strip()[:100]} (GGUF)"
    return path.name
