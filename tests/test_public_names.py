import re
from pathlib import Path

import pytest

import runcast


def test_the_reference_lists_exactly_the_public_names():
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    assert set(re.findall(r"^\| `runcast\.(\w+)", reference, re.MULTILINE)) - {"compat"} == set(runcast.__all__)
    assert all(callable(getattr(runcast, name)) for name in runcast.__all__)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'tracer'"):
        _ = runcast.tracer
