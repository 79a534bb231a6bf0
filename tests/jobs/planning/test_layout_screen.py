"""The screen is an estimate of `price`, and is held to it here."""

import json
import random

import pytest

import runcast
from runcast.jobs.plan import parse_plan
from runcast.jobs.planning.evaluating import Evaluator
from runcast.jobs.planning.folding import folded
from runcast.jobs.planning.layout_search import job_of, screen_of
from runcast.jobs.prediction.predictor import predict_job
from runcast.step.pricing import cost_model_of
from runcast.trace.blocks import blocks_of
from runcast.trace.summary import trace_of

SIZES = {
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}
CONFIGS = {
    "dense": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SIZES},
    "experts": {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4, **SIZES},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {}
    for name, config in CONFIGS.items():
        (path := tmp_path_factory.mktemp(name) / "config.json").write_text(json.dumps(config))
        found[name] = runcast.profile(path, mode="train", batch=2, seq=4096, dtype="bf16")
    return found


def screened(model, **options):
    evaluator = Evaluator(parse_plan(model, "h100-sxm", options))
    screen = screen_of(evaluator.job, evaluator)
    return screen, lambda proposal: predict_job(job_of(proposal, evaluator.job, evaluator)).prediction


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        ("dense", "megatron"),
        ("dense", "torchtitan"),
        ("dense", "deepspeed"),
        ("dense", "transformers"),
        ("experts", "megatron"),
        ("experts", "torchtitan"),
    ],
)
def test_each_kind_of_layout_is_estimated_close_to_its_price(models, name, framework):
    options = {"framework": framework, "global_batch": 64, "max_devices": 32}
    screen, predict = screened(models[name], **options)
    seconds = screen.seconds(cost_model_of(parse_plan(models[name], "h100-sxm", options).jobs[0]))
    numbers = random.Random(0).sample(range(len(screen.proposals)), len(screen.proposals))
    one_of_each = {}
    for number in numbers:
        layout = screen.proposals[number].layout
        kind = (layout.shard, bool(layout.shard_group), layout.pp > 1, layout.virtual_stages > 1, layout.ep > 1)
        one_of_each.setdefault(kind, number)
    assert len(one_of_each) > 1
    for number in one_of_each.values():
        proposal = screen.proposals[number]
        priced = predict(proposal)
        assert seconds[number] == pytest.approx(priced.seconds, rel=0.05), proposal
        assert proposal.needed_bytes == pytest.approx(priced.peak_memory_bytes + priced.headroom_bytes, rel=0.15), (
            proposal
        )


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "deepspeed"])
def test_a_plan_is_as_good_as_pricing_every_layout(models, framework):
    options = {"framework": framework, "global_batch": 4, "max_devices": 4, "prices": {"h100-sxm": 2.0}}
    screen, predict = screened(models["dense"], **options)
    fitting = [each for each in map(predict, screen.proposals) if each.fits]
    least_cost = min(each.cost_per_million_tokens for each in fitting)
    best = runcast.plan(models["dense"], on="h100-sxm", **options).best
    assert best.cost_per_million_tokens <= 1.12 * least_cost
    assert best.seconds <= 1.03 * min(
        each.seconds for each in fitting if each.cost_per_million_tokens <= 1.05 * least_cost
    )


def test_a_folded_model_keeps_blocks_of_each_kind():
    model = folded(trace_of(runcast.profile("t5-small", mode="train", batch=2, seq=16)))
    assert [path.split(".")[0] for path in blocks_of(model.once)] == ["encoder", "decoder"]
    assert [path.split(".")[0] for path in blocks_of(model.twice)] == ["encoder", "encoder", "decoder", "decoder"]
