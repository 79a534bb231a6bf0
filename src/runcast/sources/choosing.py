"""The source for whatever a user gives as the model."""

from importlib import import_module
from pkgutil import iter_modules

from runcast.sources import kinds
from runcast.sources.inputs import ModelInputs
from runcast.sources.model import ModelSource
from runcast.trace.source import Source


def source_of(model: object, inputs: ModelInputs) -> Source:
    """What no file in `kinds/` recognises is a model to be traced."""
    for file in iter_modules(kinds.__path__):
        if source := import_module(f"{kinds.__name__}.{file.name}").recognise(model, inputs):
            return source
    return ModelSource(model, inputs)
