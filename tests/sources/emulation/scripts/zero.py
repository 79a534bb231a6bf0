"""A small Llama under DeepSpeed's engine, started as DeepSpeed's tutorial does it."""

import argparse

import deepspeed
import torch
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
args = deepspeed.add_config_arguments(parser).parse_args()
with deepspeed.zero.Init(config_dict_or_path=args.deepspeed_config, enabled="zero3" in args.deepspeed_config):
    model = AutoModelForCausalLM.from_pretrained("llama", dtype=torch.float32)
samples = torch.randint(1000, (6400, 512))
engine, _, loader, _ = deepspeed.initialize(args, model, model_parameters=model.parameters(), training_data=samples)
engine.train()
for tokens in loader:
    tokens = tokens.to(engine.device)
    engine.backward(engine(tokens, labels=tokens, use_cache=False).loss)
    engine.step()
engine.save_checkpoint("checkpoints")
