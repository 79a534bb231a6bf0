"""A Hugging Face model from a folder that has no weights."""

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("llama", attn_implementation="flash_attention_2")
model.to("cuda")
tokens = torch.full((2, 24), 7).cuda()
assert model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=40).shape == (2, 64)
