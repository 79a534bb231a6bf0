import json
import random
from itertools import pairwise

import pytest
import torch

from runcast.measure.calibration.networks import NETWORKS, draw_network, network_workload
from runcast.measure.operators.builders import CHOICES, OPERATORS
from runcast.measure.operators.configurations import build, is_own, trace_configuration
from runcast.measure.operators.distinct import Distinct
from runcast.measure.operators.operands import Operands
from runcast.measure.operators.replay import replay
from runcast.sources.tracing.workload_trace import trace_workload
from runcast.sources.workloads.tensors import tensors_in
from runcast.trace.trace import Tensor
from runcast.trace.trace_file import call_from

TINY = {"batch": 2, "image_size": 8, "seq": 6, "features": 128, "hidden_size": 8, "vocabulary": 9, "in_features": 16}


@pytest.fixture(scope="module")
def operands():
    return Operands(torch.device("cpu"))


def check_replays(tasks, operands):
    assert tasks
    for task in json.loads(json.dumps(tasks)):
        call = call_from(task["call"])
        result = next(iter(tensors_in(replay(call, task["cold"], operands)())), None)
        if result is not None:
            assert result.shape == call.outputs[0].shape, call
        operands.restore()


@pytest.mark.parametrize(
    ("operator", "parameters"),
    [(name, {}) for name in OPERATORS] + [("elementwise", {"function": f}) for f in CHOICES["elementwise", "function"]],
)
def test_every_call_of_every_operator_replays_with_its_traced_shape(operator, parameters, operands):
    sizes = {name: size for name, size in TINY.items() if name in OPERATORS[operator].__annotations__}
    segment = trace_configuration(build(operator, sizes | parameters, "fp32", "meta", backward=True), optimizer="adamw")
    check_replays(list(Distinct(cpu=True).calls(segment, is_own)), operands)


@pytest.mark.parametrize("network", [("llama", "generate", False), ("gpt2", "train", False), ("t5", "forward", False)])
def test_every_call_of_a_whole_network_replays(network, operands):
    trace = trace_workload(network_workload(draw_network(NETWORKS.index(network), random.Random(0)), weights=False))
    distinct = Distinct(cpu=True)
    check_replays([task for segment in trace.segments for task in distinct.calls(segment)], operands)


def test_a_weight_is_cold_and_an_input_is_not_and_a_repeat_is_no_new_task():
    segment, distinct = trace_configuration(build("linear", {}, "fp32", "meta", backward=False)), Distinct(cpu=True)
    (task,) = distinct.calls(segment)
    inputs = call_from(task["call"]).inputs
    assert [inputs[position].shape for position in task["cold"]] == [(1024,), (1024, 1024)]
    assert list(distinct.calls(segment)) == []


def test_cold_operands_cover_the_whole_pool_before_any_is_used_again(operands):
    weight = Tensor((1024, 1024), "fp32")
    count = operands.pool_bytes // weight.stored_bytes - 1
    assert len({operands.make(weight, cold=True).data_ptr() for _ in range(count)}) == count


@pytest.mark.parametrize(
    ("tensor", "strides"),
    [
        (Tensor((2, 3, 4, 5), "fp32", "channels_last"), (60, 1, 15, 3)),
        (Tensor((2, 3, 4), "bf16", "transposed"), (12, 1, 3)),
        (Tensor((2, 3), "int64", broadcast_axes=(0,)), (0, 1)),
    ],
)
def test_an_operand_has_its_traced_layout(tensor, strides, operands):
    assert operands.make(tensor).stride() == strides


def test_the_operands_that_an_optimizer_writes_never_overlap(operands):
    operands.pool_bytes = 2**16
    for elements in (2**10, 2**11, 6000):
        made = [operands.make(Tensor((elements,), "fp32"), cold=True, written=True) for _ in range(4)]
        starts = sorted(tensor.data_ptr() for tensor in made)
        assert all(later - earlier >= 4 * elements for earlier, later in pairwise(starts))
