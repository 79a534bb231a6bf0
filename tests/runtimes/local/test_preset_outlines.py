import pytest

from runcast.jobs.parsing import parse_source
from runcast.runtimes.local.outline import outline_of
from runcast.runtimes.local.preset_outlines import chat_presets, preset_outline
from runcast.trace.workload_options import SHORT_GENERATION


@pytest.mark.parametrize("name", chat_presets())
def test_a_built_in_outline_is_what_a_new_trace_gives(name):
    source, workload = parse_source(name, SHORT_GENERATION)
    assert vars(preset_outline(name)) == vars(outline_of(source.trace(workload))), "run write_preset_outlines.py"
