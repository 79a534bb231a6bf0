import torch

from runcast.sources.workloads.loading import load_workload
from runcast.trace.workload_options import Options


def test_inferred_inputs_do_not_follow_the_callers_default_device():
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
    with torch.device("meta"):
        (tokens,) = load_workload(model, options=Options(), weights=True).args
    assert tokens.device.type == "cpu"
