"""Our OpenCL kernels against torch's, on sizes that leave every tile and vector partly filled."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from runcast.placement.backends.opencl.layers import record
from runcast.placement.capture.call_capture import capture
from runcast.placement.capture.checking import relative_error
from runcast.placement.capture.flat_graph import FlatGraph, FlatNode, Value
from runcast.placement.placing import place

aten = torch.ops.aten
examples = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)


@pytest.fixture
def opencl(need_backend):
    return need_backend("opencl")


@pytest.fixture
def compare(opencl):
    """Runs one operator on both. The first argument is the input, and other tensors are weights."""

    def run(target, first, *rest):
        expected = target(first, *rest)
        given = [Value.like(tensor) for tensor in (first if isinstance(first, list) else [first])]
        args = [Value.like(part) if isinstance(part, torch.Tensor) else part for part in rest]
        constants = {value: part for value, part in zip(args, rest, strict=True) if isinstance(value, Value)}
        node = FlatNode(target, [given if isinstance(first, list) else given[0], *args], {}, (Value.like(expected),))
        assert not opencl.lacks([node])
        graph = FlatGraph(tuple(given), (node,), node.results, constants)
        (actual,) = opencl.compile(graph, 1)(*(first if isinstance(first, list) else [first]))
        assert actual.shape == expected.shape
        assert relative_error(actual, expected) < 2e-5
        return [launch.kernel for launch in record(graph).launches]

    return run


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@examples
@given(pairs(1, 20), pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 2), pairs(7, 12), st.integers(1, 3), st.booleans())
def test_convolution(compare, channels, window, stride, padding, dilation, size, groups, is_depthwise):
    groups, channels = (channels[0], [1, 1]) if is_depthwise else (groups, channels)
    x, weight = torch.randn(2, groups * channels[0], *size), torch.randn(groups * channels[1], channels[0], *window)
    compare(aten.conv2d.default, x, weight, torch.randn(len(weight)), stride, padding, dilation, groups)


@pytest.mark.parametrize(("size", "padding"), [((13, 10), [1, 1]), ((14, 15), [0, 2])])
def test_a_large_3x3_convolution_uses_winograd(compare, size, padding):
    kernels = compare(aten.conv2d.default, torch.randn(2, 32, *size), torch.randn(40, 32, 3, 3), None, [1, 1], padding)
    assert "winograd_input" in kernels


@pytest.mark.parametrize("shape", [(37,), (1, 37), (5, 37), (2, 7, 37), (7, 4000)])
def test_fully_connected(compare, shape):
    compare(aten.linear.default, torch.randn(shape), torch.randn(21, shape[-1]), torch.randn(21))


@examples
@given(pairs(2, 3), pairs(1, 3), pairs(0, 1), pairs(4, 9), st.booleans(), st.booleans())
def test_pooling(compare, window, stride, padding, size, ceil_mode, counts_padding):
    x = torch.randn(2, 11, *size) - 1
    compare(aten.max_pool2d.default, x, window, stride, padding, [1, 1], ceil_mode)
    compare(aten.avg_pool2d.default, x, window, stride, padding, ceil_mode, counts_padding)
    compare(aten.adaptive_avg_pool2d.default, x, window)
    compare(aten.mean.dim, x, [-1, 2], ceil_mode)


@pytest.mark.parametrize(("channels", "size", "beta"), [(3, 5, 0.75), (21, 5, 0.75), (16, 3, 0.6)])
def test_local_response_norm(compare, channels, size, beta):
    compare(torch.ops.runcast.local_response_norm.default, torch.randn(2, channels, 3, 4), size, 0.7, beta, 2.0)


@pytest.mark.parametrize("shape", [(3, 11), (2, 11, 3, 2)])
def test_batch_norm(compare, shape):
    statistics = torch.randn(11), torch.rand(11) + 0.1
    for affine in ([torch.randn(11), torch.randn(11)], [None, None]):
        compare(aten.batch_norm.default, torch.randn(shape), *affine, *statistics, False, 0.1, 1e-3, False)


@pytest.mark.parametrize(
    "name", ["relu", "relu6", "hardtanh", "leaky_relu", "hardsigmoid", "hardswish", "sigmoid", "silu", "tanh", "gelu"]
)
def test_activations_keep_nan(compare, name):
    compare(getattr(aten, name).default, torch.cat([torch.linspace(-8, 8, 1500), torch.tensor([math.nan])]))


@pytest.mark.parametrize("shape", [(13,), (3, 20), (2, 9, 5), (2, 11, 3, 9)])
def test_softmax_concat_and_reshape_on_every_axis(compare, shape):
    x = torch.randn(shape) * 30
    compare(aten.add.Tensor, x, torch.randn(shape))
    compare(aten.reshape.default, x, [1, shape[0], -1, 1])
    for axis in range(-1, len(shape)):
        compare(aten.softmax.int, x, axis)
        compare(aten.cat.default, [x, x.narrow(axis, 0, 1), -x], axis)


def test_norm_add_and_relu_are_fused_into_the_convolution(opencl):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(5, 5, 1), nn.BatchNorm2d(5)

        def forward(self, x):
            return functional.relu(self.norm(self.conv(x)) + x)

    model, x = Block().eval().requires_grad_(False), torch.randn(1, 5, 4, 4)
    for tensor in (model.norm.weight, model.norm.bias, model.norm.running_mean, model.norm.running_var):
        tensor.uniform_(0.5, 2)
    graph = capture(model, "", ((x,), {}), nested=False).graph
    assert [launch.kernel for launch in record(graph).launches] == ["convolve"]
    assert_close(opencl.compile(graph, 1)(x)[0], model(x))


@pytest.mark.parametrize("name", ["alexnet", "resnet-18"])
def test_a_whole_network_is_one_stage_on_the_device(opencl, name):
    from runcast.sources.workloads.loading import load_workload
    from runcast.trace.workload_options import Options

    workload = load_workload(name, options=Options(image_size=67), weights=True)
    model = workload.module.eval().requires_grad_(False)
    whole = capture(model, "", (workload.args, workload.kwargs), nested=False)
    assert not opencl.lacks(whole.graph.nodes)
    program = opencl.compile(whole.graph, 1)
    for example in whole.examples:
        assert relative_error(program(*example.inputs)[0], example.outputs[0]) < 1e-4


def test_a_model_is_split_round_a_missing_kernel(opencl):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Softplus(), nn.Conv2d(4, 4, 3)), torch.randn(1, 3, 8, 8)
    fast = place(model, torch.randn(1, 3, 8, 8), backends="opencl", pin={"*": "opencl"})
    assert [layer.backend for layer in fast.report.layers] == ["opencl", "eager", "opencl"]
    assert_close(fast(x), model(x))
