import json
import re
from itertools import product

import pytest

import runcast
from runcast import RuncastError
from runcast.runtimes.catalogue import FRAMEWORKS
from runcast.runtimes.layout import Layout
from runcast.views.charts.pipeline import one_forward_one_backward
from runcast.views.html import html_file
from runcast.views.reports.plan import plan_report

JOB = {"on": "a100-sxm-40gb", "global_batch": 64, "tokens": 1e9, "prices": {"a100-sxm-40gb": 2.0}, "max_devices": 16}
MICRO_BATCH = {
    **dict.fromkeys(["pytorch", "torchtitan"], "(pipeline_parallel_microbatch_size|local_batch_size) {}"),
    **dict.fromkeys(["transformers", "transformers-4"], "--per_device_train_batch_size {}"),
    **dict.fromkeys(["megatron", "megatron-bridge", "megatron-lm", "megatron-deepspeed"], "--micro-batch-size {}"),
    "deepspeed": '"train_micro_batch_size_per_gpu": {}',
    "nanotron": "micro_batch_size: {}",
    **dict.fromkeys(["composer", "composer-2023"], "device_train_microbatch_size: {}"),
    "other": "^batch_size = {}",
    "torchtune": "^batch_size={}",
    "automodel": "local_batch_size: {}",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """3.5 billion parameters, whose training state does not fit one 40 GB device."""
    path = tmp_path_factory.mktemp("model") / "config.json"
    sizes = {"num_hidden_layers": 4, "hidden_size": 7168, "intermediate_size": 28672, "num_attention_heads": 56}
    path.write_text(json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"], **sizes}))
    return runcast.profile(path, mode="train", batch=2, seq=2048, dtype="bf16")


def asked_again(model, choice):
    options = vars(choice.layout) | vars(choice.recipe)
    return runcast.predict(model, on=choice.device, batch=choice.batch, tokens=1e9, prices=JOB["prices"], **options)


def test_no_layout_tried_by_hand_is_much_cheaper_than_the_plan(model):
    best = runcast.plan(model, framework="megatron", **JOB).best
    costs = []
    for tp, pp, dp, batch in product((1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 4)):
        if tp * pp * dp <= 16:
            layout = {
                "tp": tp,
                "pp": pp,
                "dp": dp,
                "accumulate": 64 // dp // batch,
                "shard": "zero1" * (dp > 1) or None,
            }
            found = runcast.predict(
                model, on=best.device, batch=batch, framework="megatron", tokens=1e9, prices=JOB["prices"], **layout
            )
            costs += [found.job_cost] * found.fits
    assert best.job_cost <= 1.1 * min(costs)
    assert asked_again(model, best).job_cost == pytest.approx(best.job_cost)
    assert f"--tensor-model-parallel-size {best.tp}\n" in best.settings


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_framework_gets_a_layout_at_the_global_batch_with_its_settings(model, framework):
    plan = runcast.plan(model, framework=framework, **JOB)
    for choice in (plan.best, *plan.pareto):
        assert choice.fits
        assert choice.batch * choice.dp * choice.accumulate == 64
        assert re.search(MICRO_BATCH[framework].format(choice.batch) + r"\b", choice.settings)
    if framework == "deepspeed":
        settings = json.loads(plan.best.settings.partition("\nAlso")[0])
        assert settings["train_batch_size"] == 64
        assert plan.best.tp == plan.best.pp == 1


def test_a_plan_uses_whole_nodes_of_the_size_that_was_given(model):
    job = JOB | {"global_batch": 48, "max_devices": 12, "gpus_per_node": 6}
    assert runcast.plan(model, **job).pareto[0].layout.devices == 12


def test_a_deadline_holds_at_the_slow_end_and_a_budget_buys_speed(model):
    free = runcast.plan(model, **JOB)
    fastest = free.pareto[0]
    assert [each.job_hours for each in free.pareto] == sorted(each.job_hours for each in free.pareto)
    slow_end = 3600 * fastest.job_hours * fastest.high_seconds / fastest.seconds
    assert runcast.plan(model, max_job_seconds=1.01 * slow_end, **JOB).best.layout.devices == 16
    late = runcast.plan(model, max_job_seconds=0.9 * slow_end, **JOB)
    assert late.best is None
    assert "the deadline of" in late.problem
    assert runcast.plan(model, max_job_cost=100 * fastest.job_cost, **JOB).best.job_hours <= 1.05 * fastest.job_hours
    assert "the budget of" in runcast.plan(model, max_job_cost=free.best.job_cost / 2, **JOB).problem


def test_the_page_states_the_limits_the_prices_and_the_settings(model):
    page = html_file(plan_report(runcast.plan(model, max_job_seconds=30 * 86400, **JOB)))
    for text in ("done within 30 days", "a global batch of 64", "2.00 an hour (your price)", "global_batch_size 64"):
        assert text in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch": 64, "batch": 3}, "a batch of 3 does not divide the global batch of 64"),
        ({"global_batch": 64, "accumulate": 2}, "Leave accumulate out"),
        ({"max_job_seconds": 100}, "needs the job's size"),
    ],
)
def test_a_question_that_contradicts_itself_is_refused(model, options, message):
    with pytest.raises(RuncastError, match=message):
        runcast.plan(model, on="l4", **options)


@pytest.mark.parametrize("chunks", [1, 3])
def test_the_drawn_schedule_ends_when_the_formula_says(chunks):
    seconds = {rank: {"forward": 1 / chunks, "backward": 2 / chunks} for rank in range(4)}
    tasks = list(one_forward_one_backward(Layout(pp=4, virtual_stages=chunks, accumulate=8), 8, seconds))
    assert len(tasks) == 4 * 8 * 2 * chunks
    assert max(start + seconds[rank][task[0]] for rank, task, start in tasks) == pytest.approx(3 * (8 + 3 / chunks))
