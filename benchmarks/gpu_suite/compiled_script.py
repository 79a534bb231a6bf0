"""Ordinary training scripts, eager or compiled, to run for real and under `runcast run`.

With --measure, the last line is the step's time and memory, and what torch's profiler saw of its kernels.
"""

import argparse
import json
import statistics
import time
from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=("gpt", "llama", "bert", "resnet50", "vit_b_16"))
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--seq", type=int, default=1024)
parser.add_argument("--width", type=int, default=768)
parser.add_argument("--layers", type=int, default=12)
parser.add_argument("--window", type=int, help="FlexAttention over a sliding window")
parser.add_argument("--compile", metavar="MODE", nargs="?", const="default")
parser.add_argument("--checkpointing", action="store_true")
parser.add_argument("--muon", action="store_true")
parser.add_argument("--measure", action="store_true")
args = parser.parse_args()
VOCABULARY = 50304
KERNEL_FAMILIES = {
    "attention": ("flash", "fmha", "sdpa", "flex_attention"),
    "products": ("gemm", "nvjet", "cutlass", "xmma", "conv", "wgrad", "dgrad"),
    "optimizer": ("multi_tensor_apply",),
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, args.width)
        self.blocks = nn.Sequential(*(Block(args.width) for _ in range(args.layers)))
        self.norm, self.head = nn.LayerNorm(args.width), nn.Linear(args.width, VOCABULARY, bias=False)

    def forward(self, input_ids, labels):
        logits = self.head(self.norm(self.blocks(self.embed(input_ids))))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def attend(q, k, v):
    if args.window:
        return flex_attention(q, k, v, block_mask=block_mask)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def build():
    if args.model == "gpt":
        return Gpt()
    if args.model in ("resnet50", "vit_b_16"):
        import torchvision

        return torchvision.models.get_model(args.model).to(memory_format=torch.channels_last)
    import transformers

    sizes = {"hidden_size": args.width, "num_hidden_layers": args.layers, "num_attention_heads": args.width // 64}
    sizes |= {"vocab_size": VOCABULARY, "intermediate_size": 4 * args.width}
    if args.model == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=8, use_cache=False))


def step():
    with torch.autocast("cuda", torch.bfloat16):
        if args.model in ("resnet50", "vit_b_16"):
            images = torch.randn(args.batch, 224, 224, 3, device="cuda").permute(0, 3, 1, 2)
            loss = F.cross_entropy(model(images), torch.randint(1000, (args.batch,), device="cuda"))
        else:
            tokens = torch.randint(VOCABULARY, (args.batch, args.seq), device="cuda")
            loss = model(input_ids=tokens, labels=tokens)["loss"]
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def kernel_seconds():
    """Of one step, by family. Inductor names a fused kernel after the operators near it, so those go first."""
    with torch.profiler.profile() as profile:
        step()
    found = Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            name = event.name.lower()
            families = (family for family, words in KERNEL_FAMILIES.items() if any(word in name for word in words))
            is_fused = name.startswith(("triton_poi", "triton_red", "triton_per"))
            found["fused" if is_fused else next(families, "other")] += event.device_time / 1e6
    return found


if args.window:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    block_mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < args.window), None, None, args.seq, args.seq)
with torch.device("cuda"):
    model = build()
if args.checkpointing:
    model.gradient_checkpointing_enable()
matrices = [each for name, each in model.named_parameters() if args.muon and "blocks" in name and each.ndim == 2]
others = [each for each in model.parameters() if all(each is not matrix for matrix in matrices)]
optimizers = [torch.optim.AdamW(others, lr=1e-4, fused=True)]
if matrices:
    optimizers.append(torch.optim.Muon(matrices))
if args.compile:
    model = torch.compile(model, mode=args.compile)

seconds = []
for number in range(20):
    if number == 5:  # compiling and tuning take memory of their own
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    step()
    seconds.append(time.perf_counter() - start)
if args.measure:
    result = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    result |= {"seconds": statistics.median(seconds[5:]), "peak_bytes": torch.cuda.max_memory_allocated()}
    print(json.dumps(result | {"reserved_bytes": torch.cuda.max_memory_reserved(), "kernel_seconds": kernel_seconds()}))
