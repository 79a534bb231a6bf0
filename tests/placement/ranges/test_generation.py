"""`generate()` gives the model's own tokens, with its steps placed."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig, MistralForCausalLM

from runcast.base.errors import RuncastError
from runcast.placement.placing import place

pytestmark = pytest.mark.filterwarnings("ignore:runcast. inputs with other shapes")

SIZES = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8, "vocab_size": 30, "initializer_range": 0.5}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "eos_token_id": None}


def prompt(batch, length, padding=0):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint(1, 30, (batch, length)), "attention_mask": mask}


def test_steps_within_the_range_are_placed_and_score_as_the_model_does(whole_on, served):
    model = LlamaForCausalLM(LlamaConfig(**SIZES)).eval()
    fast = whole_on("onnxruntime", model, (), prompt(1, 4), generate=True, batches=(1, 4), lengths=(2, 9))
    assert "a step of generate() at batch 1 to 4, length 2 to 9" in str(fast.report)
    wanted = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    for inputs, placed_steps in [
        (prompt(1, 3), 5),
        (prompt(3, 5, padding=2), 5),
        (prompt(2, 4) | {"num_beams": 2}, 5),
        (prompt(1, 8), 2),
        (prompt(1, 3) | {"output_hidden_states": True}, 0),
    ]:
        served.clear()
        actual, expected = fast.generate(**inputs, **wanted), model.generate(**inputs, **wanted)
        assert torch.equal(actual.sequences, expected.sequences)
        assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)
        assert len(served) == placed_steps
    model.lm_head.weight.data.neg_()
    inputs = prompt(1, 3) | {"max_new_tokens": 4}
    assert torch.equal(fast.generate(**inputs), model.generate(**inputs))


class Remembers(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, input_ids, **kwargs):
        self.tokens_so_far = input_ids.shape[1]
        return super().prepare_inputs_for_generation(input_ids, **kwargs)


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        (MistralForCausalLM, MistralConfig(**SIZES, sliding_window=4), "DynamicCache"),
        (Remembers, LlamaConfig(**SIZES), "keeps state"),
    ],
)
def test_a_sliding_cache_or_other_state_stays_on_eager_with_a_note(kind, config, reason):
    model = kind(config).eval()
    fast = place(model, (), prompt(1, 3), backends="eager", generate=True, lengths=(2, 9))
    assert any("generate() runs on eager" in note and reason in note for note in fast.report.notes)


def test_a_model_without_generate_is_refused():
    with pytest.raises(RuncastError, match="needs a Hugging Face model"):
        place(nn.Linear(2, 2), torch.ones(1, 2), generate=True, lengths=(1, 4))
