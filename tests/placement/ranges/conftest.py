import pytest

from runcast.placement.placing import place
from runcast.placement.ranges.contenders import Contender


@pytest.fixture
def served(monkeypatch):
    """The names of the contenders that have answered a call."""
    names, call = [], Contender.__call__

    def counted(self, tensors):
        outputs = call(self, tensors)
        names.append(self.name)
        return outputs

    monkeypatch.setattr(Contender, "__call__", counted)
    return names


@pytest.fixture
def whole_on(need_backend, served):
    """Pins all of a model to one backend, so that a test never passes just because eager won."""

    def place_whole(backend, *args, **options):
        need_backend(backend)
        fast = place(*args, backends=backend, pin={"*": backend}, **options)
        served.clear()
        return fast

    return place_whole
