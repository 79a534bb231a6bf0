"""A model's first question leaves a family, from which other sizes need no tracing."""

import json
import random

import pytest

from runcast.sources.families import kept
from runcast.sources.families.finding import FamilyFinder
from runcast.sources.inputs import ModelInputs
from runcast.sources.model import ModelSource
from runcast.sources.workloads.ownership import own_process
from runcast.trace.workload_options import Options

_SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_SMALL |= {"intermediate_size": 96, "vocab_size": 100, "max_position_embeddings": 4096}
LLAMA = {"model_type": "llama", **_SMALL}
SLIDING = {"model_type": "mistral", "sliding_window": 300, **_SMALL}
# It pads its input to a multiple of its window, so what it runs depends on the remainder.
PADDING = {"model_type": "longformer", "attention_window": 8, "architectures": ["LongformerForMaskedLM"], **_SMALL}


@pytest.fixture
def source_of(tmp_path):
    def source(config):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        return ModelSource(path, ModelInputs())

    token = own_process.set(True)
    yield source
    own_process.reset(token)


@pytest.mark.parametrize("mode", ["forward", "train", "generate"])
def test_any_other_size_gets_the_trace_that_tracing_gives(source_of, differences, mode):
    source_of(LLAMA).trace(Options(mode=mode, seq=200))
    draw = random.Random(mode)
    # 16 and 64 are also the sizes of other axes.
    for batch, seq in [
        (None, None),
        (1, draw.randint(17, 3000)),
        (16, 64),
        (draw.randint(2, 90), draw.randint(17, 900)),
    ]:
        new_tokens = draw.randint(9, 500) if mode == "generate" and batch else None
        workload, source = Options(mode=mode, batch=batch, seq=seq, new_tokens=new_tokens), source_of(LLAMA)
        assert not differences(source.at_hand(workload), source.traced(workload))


@pytest.mark.parametrize("size", [{"seq": 1}, {"seq": 4097}, {"seq": [20, 30]}, {"batch": 2**20}, {"dtype": "bf16"}])
def test_workload_outside_the_family_is_left_to_the_tracer(source_of, size):
    source_of(LLAMA).trace(Options(seq=200))
    assert source_of(LLAMA).at_hand(Options(**size)) is None


def test_family_stays_on_its_side_of_a_sliding_window(source_of, differences):
    source_of(SLIDING).trace(Options(mode="generate", seq=1000))
    source, past = source_of(SLIDING), Options(mode="generate", seq=2222, new_tokens=77)
    assert not differences(source.at_hand(past), source.traced(past))
    assert source.at_hand(Options(mode="generate", seq=290, new_tokens=77)) is None


def test_model_that_pads_to_a_multiple_gets_no_family(source_of):
    source_of(PADDING).trace(Options(seq=200))
    assert source_of(PADDING).at_hand(Options(seq=201)) is None


@pytest.mark.parametrize("size", [{"seq": 17}, {"seq": 40}, {"seq": 128, "batch": 2}])
def test_model_that_loops_over_chunks_is_never_traced_at_its_longest(source_of, size):
    lengths = []

    def trace(workload):
        """A further layer for a long input stands for a further chunk."""
        lengths.append(workload.seq)
        config = LLAMA | {"max_position_embeddings": 2**17, "num_hidden_layers": 1 + (workload.seq > 256)}
        return source_of(config).traced(workload)

    assert FamilyFinder(trace, Options(**size), trace(Options(**size))).near_known() == []
    assert max(lengths) < 2000


def test_large_model_waits_for_a_second_size(source_of, monkeypatch):
    monkeypatch.setattr(kept, "_QUICK_OPS", 10)
    source_of(LLAMA).trace(Options(seq=200))
    assert source_of(LLAMA).at_hand(Options(seq=400)) is None
    source_of(LLAMA).trace(Options(seq=300))
    assert source_of(LLAMA).at_hand(Options(seq=400)).options.seq == 400


def test_family_with_a_changed_number_is_not_used(source_of, runcast_home):
    source_of(LLAMA).trace(Options(seq=200))
    (entry,) = (runcast_home / "cache" / "families").iterdir()
    entry.write_text(entry.read_text().replace("96", "97"))
    assert source_of(LLAMA).at_hand(Options(seq=400)) is None
