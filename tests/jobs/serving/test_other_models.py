"""Models that do not generate, models with an encoder, and images in prompts."""

import json

import pytest
import torch
from torch import nn

import runcast
from runcast.views.reports.simulation import simulation_report

BERT = {"model_type": "bert", "hidden_size": 768, "num_hidden_layers": 2, "num_attention_heads": 12}
BERT |= {"intermediate_size": 3072, "architectures": ["BertForSequenceClassification"], "dtype": "float16"}
LLAVA = {"model_type": "llava", "dtype": "bfloat16", "image_token_index": 999}
LLAVA["text_config"] = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
LLAVA["text_config"] |= {"num_attention_heads": 8, "vocab_size": 1000, "max_position_embeddings": 8192}
LLAVA["vision_config"] = {"model_type": "clip_vision_model", "hidden_size": 1024, "intermediate_size": 4096}
LLAVA["vision_config"] |= {"num_hidden_layers": 6, "num_attention_heads": 16, "image_size": 336, "patch_size": 14}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    def write(figures):
        path = tmp_path_factory.mktemp("model") / "config.json"
        path.write_text(json.dumps(figures))
        return path

    return write


@pytest.fixture(scope="module")
def classifier(config):
    return config(BERT)


def test_a_lone_request_takes_one_forward_pass(classifier):
    load = runcast.simulate(classifier, on="l4", engine="eager", rate=0.1, seq=256)
    assert load.e2el_median_seconds == pytest.approx(runcast.predict(classifier, on="l4", batch=1, seq=256).seconds)
    assert load.e2el_low_seconds < load.e2el_seconds < load.e2el_high_seconds
    assert (load.overloaded, load.ttft_seconds, load.kv_cache_bytes) == (False, None, None)


def test_the_highest_rate_is_that_of_full_batches(classifier):
    load = runcast.simulate(classifier, on="l4", engine="eager", rate=1e6, seq=256, max_num_seqs=16, dp=3)
    batch = runcast.predict(classifier, on="l4", batch=16, seq=256)
    assert (load.overloaded, load.e2el_seconds) == (True, None)
    assert load.max_requests_per_second == pytest.approx(0.95 * 3 * 16 / batch.seconds, rel=0.02)


def test_without_batches_a_classifier_is_an_md1_queue(classifier):
    service = runcast.predict(classifier, on="l4", batch=1, seq=256).seconds
    load = runcast.simulate(classifier, on="l4", engine="eager", rate=0.6 / service, seq=256, max_num_seqs=1)
    assert load.e2el_seconds == pytest.approx(service * (1 + 0.6 / (2 * 0.4)), rel=0.05)


def test_a_padded_batch_pays_for_its_longest_request_and_an_engines_does_not(classifier):
    def highest_rate(engine, **lengths):
        asked = {"on": "l4", "engine": engine, "rate": 1e6, "seq": 256, "max_num_seqs": 32, **lengths}
        return runcast.simulate(classifier, max_num_batched_tokens=16384, **asked).max_requests_per_second

    assert highest_rate("eager", length_spread=0.9) < 0.6 * highest_rate("eager")
    assert highest_rate("vllm", length_spread=0.9) > 0.85 * highest_rate("vllm")


def test_a_file_for_a_classifier_needs_no_answers(classifier):
    rows = [{"arrival_s": second, "input_tokens": 20 + second} for second in range(50)]
    load = runcast.simulate(classifier, on="l4", requests=rows)
    assert (load.num_requests, load.mean_batch) == (50, 1)


def test_an_encoders_config_that_names_no_head_answers_in_one_pass(config):
    load = runcast.simulate(config({"model_type": "bert", "num_hidden_layers": 1}), on="l4", rate=0.1, seq=64)
    assert (load.mean_batch, load.tpot_seconds) == (pytest.approx(1, abs=0.01), None)


def test_a_plan_gives_a_classifier_the_fewest_replicas_that_hold(classifier):
    asked = {"on": "a10g", "rate": 20_000, "seq": 256}
    best = runcast.plan(classifier, max_latency_seconds=0.1, **asked).best
    again = runcast.simulate(classifier, dp=best.dp, **asked)
    assert again.e2el_p99_seconds == pytest.approx(best.e2el_p99_seconds)
    assert again.e2el_p99_seconds < 0.1
    assert runcast.simulate(classifier, dp=best.dp // 2, **asked).overloaded


def test_a_module_is_served_at_the_size_of_its_inputs():
    model, inputs = nn.Sequential(nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 10)), (torch.ones(8, 512),)
    load = runcast.simulate(model, on="l4", args=inputs, concurrency=8)
    assert load.mean_batch == 8
    assert load.e2el_seconds == pytest.approx(runcast.predict(model, on="l4", args=inputs).seconds)


def test_speech_to_text_counts_its_encoder_before_the_first_token():
    asked = {"on": "l4", "new_tokens": 20}
    load = runcast.simulate("whisper-tiny", rate=0.01, **asked)
    alone = runcast.predict("whisper-tiny", mode="generate", engine="serving", batch=1, **asked)
    assert load.ttft_median_seconds == pytest.approx(alone.prefill_seconds, rel=0.02)
    assert load.e2el_median_seconds == pytest.approx(alone.seconds, rel=0.02)


def test_a_decoder_that_keeps_no_cache_reports_none(config):
    sizes = {"d_model": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2, "vocab_size": 100, "use_cache": False}
    model = config({"model_type": "t5", "decoder_start_token_id": 0, **sizes})
    load = runcast.simulate(model, on="l4", rate=1, seq=16, new_tokens=4)
    assert load.kv_cache_bytes is None
    assert load.e2el_seconds > load.ttft_seconds > 0


def test_a_waveforms_samples_are_not_priced_as_tokens(config):
    model = config({"model_type": "wav2vec2", "num_hidden_layers": 1, "architectures": ["Wav2Vec2ForCTC"]})
    load = runcast.simulate(model, on="l4", rate=1, seq=16000, prices={"l4": 3.6})
    assert (load.cost_per_million_tokens, load.cost_per_million_requests) == (None, pytest.approx(1000))
    assert "16,000 samples in" in simulation_report([load]).subtitle


def test_images_cost_their_towers_time_beyond_that_of_their_tokens(config):
    model, asked = config(LLAVA), {"on": "l4", "rate": 0.01, "seq": 2400}
    text, one, four = (runcast.simulate(model, images=images, **asked) for images in (None, 1, 4))
    tower_flops = 2 * 577 * 6 * (4 * 1024**2 + 2 * 1024 * 4096)
    assert 1 < (one.ttft_median_seconds - text.ttft_median_seconds) / (tower_flops / 121e12) < 5
    assert four.ttft_median_seconds - text.ttft_median_seconds > 4 * tower_flops / 121e12
    assert four.tpot_median_seconds == pytest.approx(text.tpot_median_seconds)
    rows = [{"arrival_s": 100 * each, "input_tokens": 2400, "output_tokens": 128, "images": 4} for each in range(3)]
    assert runcast.simulate(model, on="l4", requests=rows).ttft_seconds == pytest.approx(four.ttft_median_seconds)
    with pytest.raises(runcast.RuncastError, match="each image has 576"):
        runcast.simulate(model, on="l4", rate=1, seq=1000, images=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"new_tokens": 5}, "does not generate, so its load has no new_tokens"),
        ({"turns": 3}, "shares no prefixes"),
        ({"prefill_replicas": 1}, "without prefill_replicas"),
        ({"seq": 400, "max_num_batched_tokens": 256}, "longer than max_num_batched_tokens"),
        ({"seq": 4096}, "limit of 512"),
        ({"max_decode_step_seconds": 0.1}, "has no later tokens"),
        ({"mode": "train"}, "does not train"),
    ],
)
def test_what_a_classifier_cannot_do_is_refused_by_name(classifier, options, cause):
    with pytest.raises(runcast.RuncastError, match=cause):
        runcast.simulate(classifier, on="l4", rate=1, **options)


def test_a_classifiers_report_speaks_of_requests_and_not_of_later_tokens(classifier):
    report = simulation_report([runcast.simulate(classifier, on="l4", rate=100, seq=64)])
    assert [figure.name for figure in report.figures][:3] == ["Device", "Whole request, p99", "Cost per million tokens"]
