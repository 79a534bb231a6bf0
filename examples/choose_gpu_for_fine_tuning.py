"""Choose a GPU for fine-tuning your own model. The prices are made up: put in your provider's."""

import torch
from torch import nn

import runcast

PRICES = {"l4": 0.8, "l40s": 1.9, "a100-sxm-80gb": 2.0, "h100-sxm": 3.5}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(32_000, 1024)
        layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 12)
        self.head = nn.Linear(1024, 5)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


with torch.device("meta"):  # no weights are needed, though a loaded model works too
    model = Classifier()
tokens = torch.zeros(16, 512, dtype=torch.long)
profile = runcast.profile(model, (tokens,), mode="train", dtype="amp-bf16")

# Three epochs over a million samples, at this batch on one GPU.
for each in runcast.predict(profile, on=list(PRICES), samples=3_000_000, prices=PRICES):
    fits = "fits" if each.fits else "does not fit"
    print(f"{each.device}: {each.job_hours:.1f} hours, costs {each.job_cost:.2f}, {fits}")

# The cheapest way to be done in two hours, with any batch and up to four GPUs.
tokens_per_second = 3_000_000 * 512 / (2 * 3600)
plan = runcast.plan(
    profile, on=list(PRICES), prices=PRICES, samples=3_000_000, min_throughput=tokens_per_second, max_devices=4
)
if best := plan.best:
    layout = f"{best.tp * best.dp} x {best.device} at batch {best.batch} each"
    print(f"Rent {layout}: {best.job_hours:.1f} hours, costs {best.job_cost:.2f}")
else:
    print(plan.problem)
