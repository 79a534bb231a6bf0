import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import runcast
from runcast import RuncastError
from runcast.sources.workloads.loading import load_workload
from runcast.sources.workloads.naming import Published
from runcast.trace.workload_options import Options

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 500, "pad_token_id": 0}
VISION = SIZES | {"image_size": 56, "patch_size": 14}
GRID = {"depth": 2, "hidden_size": 32, "out_hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
# The figures of each, and the tokens of an image of 56 pixels.
MODELS = {
    "llava": ({"image_token_index": 499, "vision_config": VISION | {"model_type": "clip_vision_model"}}, 16),
    "gemma3": ({"image_token_index": 499, "mm_tokens_per_image": 4, "vision_config": VISION}, 4),
    "smolvlm": ({"image_token_id": 499, "pad_token_id": 0, "scale_factor": 2, "vision_config": VISION}, 4),
    "qwen2_5_vl": (
        {
            **{"image_token_id": 499, "vision_config": GRID},
            "text_config": TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        },
        4,
    ),
}


def published(name):
    return Published(name, {"model_type": name, "text_config": TEXT, **MODELS[name][0]})


@pytest.mark.parametrize("name", MODELS)
def test_macs_with_images_are_those_of_a_real_run(name):
    options = {"task": "image-text-to-text", "image_size": 56, "seq": [50, 40]}
    real = load_workload(published(name), kwargs={"images": 2}, options=Options.from_dict(options), weights=True)
    assert (real.kwargs["input_ids"] == 499).sum(1).tolist() == [2 * MODELS[name][1]] * 2
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        real.module(**real.kwargs)
    assert 2 * runcast.profile(published(name), kwargs={"images": 2}, **options).macs == counter.get_total_flops()


def test_generation_encodes_the_image_once():
    model, options = published("qwen2_5_vl"), {"task": "image-text-to-text", "image_size": 56, "batch": 2}
    forward, generate = (runcast.profile(model, mode=mode, **options) for mode in ("forward", "generate"))
    assert generate.modules["model.visual"].macs == forward.modules["model.visual"].macs > 0


@pytest.mark.parametrize(
    ("options", "cause"), [({"image_size": 56, "seq": 5}, "at least 6"), ({"image_size": 60}, "such as 56 or 84")]
)
def test_sizes_that_cannot_be_are_refused(options, cause):
    with pytest.raises(RuncastError, match=cause):
        runcast.profile(published("qwen2_5_vl"), task="image-text-to-text", **options)
