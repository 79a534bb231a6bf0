import pytest
import torch
import transformers
from torch import nn

import runcast
from runcast.trace.summary import trace_of

SMALL = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1, "num_hidden_layers": 2, "pad_token_id": 0}
T5 = {"vocab_size": 300, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)),
    "window": lambda: transformers.MistralForCausalLM(transformers.MistralConfig(**SMALL, sliding_window=16)),
    "mixed windows": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**SMALL, head_dim=8, sliding_window=14)
    ),
    "experts": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, num_local_experts=4)),
    "t5": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**T5, decoder_start_token_id=0)),
}


def prompt(batch=2, length=5, new=24, **more):
    ids = torch.randint(5, 200, (batch, length))
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": new,
        "min_new_tokens": new,
    } | more


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}),
        ("llama", {"num_beams": 3}),
        ("llama", {"use_cache": False}),
        ("window", {}),
        ("mixed windows", {}),
        ("experts", {}),
        ("t5", {}),
        ("t5", {"num_beams": 2}),
    ],
)
def test_derived_steps_give_the_totals_of_a_real_generation(name, settings):
    torch.manual_seed(0)
    model, kwargs = MODELS[name]().eval(), prompt(**settings)
    real = runcast.profile(model, (), kwargs, mode="generate", weight_free=False)
    derived = runcast.profile(model, (), kwargs, mode="generate", weight_free=True)
    assert any("decode steps were traced" in note for note in derived.notes)
    assert {phase: each.macs for phase, each in derived.phases.items()} == {
        phase: each.macs for phase, each in real.phases.items()
    }
    assert derived.flops == real.flops
    # Late steps are reached with a longer prompt, whose token ids and mask count as inputs.
    assert derived.peak_memory_bytes == pytest.approx(real.peak_memory_bytes, abs=4096)
    assert derived.uncounted == real.uncounted == []


def test_a_thousand_steps_follow_the_closed_form(tiny_gpt2):
    result = runcast.profile(tiny_gpt2, (), prompt(1, 4, 1000), mode="generate", weight_free=True)
    pairs = 4 * 4 + sum(4 + step for step in range(1, 1000))
    assert result.macs == 1003 * 12 * 32 * 32 + 2 * pairs * 32 + 1000 * 32 * 100
    assert len(trace_of(result).segments) <= 4


def test_phases_split_an_encoder_decoder(profile):
    result = profile(MODELS["t5"]().eval(), kwargs=prompt(1, 5, 3), mode="generate")
    assert set(result.phases) == {"encode", "prefill", "decode"}
    assert result.phases["encode"].macs == 5 * (4 * 16 * 16 + 2 * 16 * 32) + 2 * 5 * 5 * 16


def test_the_cache_holds_every_token_that_was_fed(profile):
    storages = (
        trace_of(profile(MODELS["llama"]().eval(), kwargs=prompt(2, 5, 12), mode="generate")).segments[-1].storages
    )
    made_last = sum(each.size_bytes for each in storages if each.role == "kv_cache" and each.born >= 0)
    assert made_last == 2 * 2 * 2 * (5 + 11) * 8 * 4  # layers, key and value, requests, tokens, head, fp32


def test_real_weights_stop_at_the_end_mark_and_a_weight_free_trace_says_that_it_cannot(tiny_gpt2):
    kwargs = {"input_ids": torch.full((1, 4), 5), "max_new_tokens": 20}
    kwargs["eos_token_id"] = int(tiny_gpt2.generate(**kwargs)[0, 4])
    assert trace_of(runcast.profile(tiny_gpt2, (), kwargs, mode="generate")).options.new_tokens == 1
    weightless = runcast.profile(tiny_gpt2, (), kwargs, mode="generate", weight_free=True)
    assert trace_of(weightless).options.new_tokens == 20
    assert any("runs to its limit" in note for note in weightless.notes)


def test_a_generate_method_of_the_users_own_is_split_into_phases(profile):
    class Bigram(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)

        def forward(self, tokens):
            return self.head(self.table(tokens))

        @torch.no_grad()
        def generate(self, tokens, count):
            for _ in range(count):
                tokens = torch.cat([tokens, self(tokens)[:, -1].softmax(-1).multinomial(1)], 1)
            return tokens

    result = profile(Bigram(), torch.ones(1, 3, dtype=torch.long), 10, mode="generate")
    assert result.phases["prefill"].macs == 3 * 8 * 50
    assert result.phases["decode"].macs == sum(range(4, 13)) * 8 * 50


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_a_token_uses_only_its_own_experts(profile, implementation):
    config = transformers.MixtralConfig(**SMALL, num_local_experts=8, experts_implementation=implementation)
    result = profile(transformers.MixtralForCausalLM(config), torch.ones(2, 6, dtype=torch.long))
    assert result.params - result.active_params == 2 * (8 - 2) * 3 * 16 * 32
