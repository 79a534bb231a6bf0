from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import find_device, shipped_devices
from runcast.hardware.cluster import Wiring
from runcast.runtimes.kernels import (
    Attention,
    Collective,
    Convolution,
    Matmul,
    MemoryBoundKernel,
    MemoryBoundKind,
    Recurrent,
)
from runcast.step.costs.choosing import cost_model_for
from runcast.step.costs.cost_model import BOUNDS

devices = st.sampled_from(shipped_devices())
sizes = st.integers(1, 20000)
# Whole vectors, so that growing a size cannot also mend its alignment.
aligned = st.integers(1, 2500).map(lambda size: 16 * size)
growth = st.integers(2, 9)


def seconds(device, *kernels, **setup):
    device = find_device(device) if isinstance(device, str) else device
    clock_mhz = setup.pop("clock_mhz", None)
    return cost_model_for(device, Wiring(**setup), clock_mhz).price(kernels).seconds


def dtypes(device):
    return st.sampled_from([dtype for dtype in device.flops_per_second if dtype != "fp32_matrix"])


def test_no_product_beats_the_datasheet_peak_or_bandwidth_even_at_its_best_shape():
    for device in shipped_devices():
        for dtype in set(device.flops_per_second) - {"fp32_matrix"}:
            peak = device.flops_per_second.get(f"{dtype}_matrix", device.flops_per_second[dtype])
            square, vector = seconds(device, Matmul(1, 32768, 32768, 32768, dtype), Matmul(1, 1, 32768, 32768, dtype))
            assert 1 <= square * peak / (2 * 32768**3) < 6, (device.name, dtype)
            assert vector >= 32768**2 * (0.5 if dtype == "fp4" else 1) / device.memory_bytes_per_second


@given(devices, st.integers(1, 64), sizes, sizes, sizes, st.data())
def test_no_product_beats_the_datasheet_peak(device, batch, m, n, k, data):
    dtype = data.draw(dtypes(device))
    peak = device.flops_per_second.get(f"{dtype}_matrix", device.flops_per_second[dtype])
    assert seconds(device, Matmul(batch, m, n, k, dtype))[0] >= 2 * batch * m * n * k / peak


@given(devices, st.integers(1, 64), sizes, aligned, aligned, growth, st.data())
def test_a_larger_product_never_takes_less_time(device, batch, m, n, k, factor, data):
    small = Matmul(batch, m, n, k, data.draw(dtypes(device)))
    larger = [replace(small, **{axis: getattr(small, axis) * factor}) for axis in ("batch", "m", "n", "k")]
    first, *rest = seconds(device, small, *larger, replace(small, m=m + 1))
    assert min(rest) >= first * 0.999


@given(
    devices,
    st.integers(1, 256),
    st.sampled_from([(3, 64, 1), (64, 64, 1), (96, 96, 96), (128, 256, 32), (20, 36, 1)]),
    st.sampled_from([1, 3, 7]),
    st.sampled_from(["fp16", "tf32", "fp32"]),
    st.booleans(),
    st.sampled_from(["forward", "input_gradient", "weight_gradient"]),
    growth,
)
def test_a_larger_batch_never_convolves_faster(device, batch, channels, window, dtype, last, which, factor):
    ins, outs, groups = channels
    small = Convolution(batch, ins, outs, (28, 28), (28, 28), (window,) * 2, (1, 1), dtype, groups, last, which)
    first, second = seconds(device, small, replace(small, batch=batch * factor))
    assert 0 < first <= second


@given(devices, st.integers(1, 64), sizes, st.booleans(), st.booleans(), st.booleans(), growth)
def test_more_requests_or_keys_never_attend_faster(device, count, keys, decoding, causal, serving, factor):
    def attention(count, keys):
        return Attention(((count, 1 if decoding else keys, keys),), 32, 8, 128, "fp16", causal, serving=serving)

    first, *rest = seconds(
        device, attention(count, keys), attention(count * factor, keys), attention(count, keys * factor)
    )
    assert 0 < first <= min(rest)


@given(devices, st.sampled_from(MemoryBoundKind.__args__), sizes, sizes, st.booleans(), st.booleans(), growth)
def test_more_rows_never_stream_faster(device, kind, rows, length, last, backward, factor):
    def stream(elements):
        return MemoryBoundKernel(kind, 4 * elements, 4 * elements, elements, "fp32", elements, length, last, backward)

    first, second = seconds(device, stream(rows * length), stream(rows * length * factor))
    assert 0 < first <= second


def test_a_square_product_is_bound_by_compute_and_a_matrix_vector_product_by_memory():
    table = [Matmul(1, 8192, 8192, 8192, "bf16"), Matmul(1, 1, 8192, 8192, "bf16"), Collective("all_reduce", 64, 2)]
    assert [BOUNDS[each] for each in cost_model_for(find_device("h100-sxm")).price(table).bound] == [
        "compute",
        "memory",
        "link",
    ]


def test_causal_attention_skips_about_half_and_a_window_skips_more():
    full = Attention(((4, 8192, 8192),), 32, 8, 128, "bf16")
    dense, causal, windowed = seconds(
        "a100-sxm-80gb", full, replace(full, causal=True), replace(full, causal=True, window=512)
    )
    assert causal / dense == pytest.approx(0.5, abs=0.06)
    assert windowed < causal / 3


def test_ragged_requests_cost_less_than_padded_ones():
    ragged = Attention(((1, 4096, 4096), (15, 256, 256)), 32, 8, 128, "bf16", causal=True)
    own, padded = seconds("h100-sxm", ragged, replace(ragged, requests=((16, 4096, 4096),)))
    assert own < padded / 8


def test_a_locked_clock_slows_arithmetic_in_proportion_and_memory_by_less():
    kernels = Matmul(1, 8192, 8192, 8192, "fp32"), MemoryBoundKernel("elementwise", 2**30, 2**30, 2**28)
    slowdown = seconds("a100-sxm-80gb", *kernels, clock_mhz=705) / seconds("a100-sxm-80gb", *kernels, clock_mhz=1410)
    assert slowdown[0] == pytest.approx(2, rel=0.08)
    assert slowdown[1] < 0.9 * slowdown[0]


def test_a_lower_power_limit_slows_the_same_chip():
    card = replace(find_device("rtx-pro-6000"), name="other")
    product = Matmul(1, 8192, 8192, 8192, "bf16")
    assert seconds(replace(card, power_watts=200), product) > 1.2 * seconds(card, product)


def test_int4_weights_speed_up_decoding_but_not_prefill():
    decode, prefill = Matmul(1, 1, 14336, 4096, "bf16"), Matmul(1, 8192, 14336, 4096, "bf16")
    plain = seconds("l40s", decode, prefill)
    packed = seconds("l40s", replace(decode, weight_dtype="int4"), replace(prefill, weight_dtype="int4"))
    assert packed[0] < plain[0] / 2
    assert packed[1] >= plain[1]


def test_a_recurrent_layer_pays_for_each_step():
    short, long = seconds("t4", Recurrent(8, 100, 256, 256, 4, "fp32"), Recurrent(8, 400, 256, 256, 4, "fp32"))
    assert long / short == pytest.approx(4, rel=0.1)


def test_an_all_reduce_never_beats_its_link_and_follows_the_choice_of_link():
    reduce = Collective("all_reduce", 2**30, 8)
    times = [seconds("h100-sxm", reduce, interconnect=link)[0] for link in (None, "50GB/s", "ethernet")]
    for taken, rate in zip(times, (450e9, 50e9, 12.5e9), strict=True):
        assert 1 <= taken / (2 * 7 / 8 * 2**30 / rate) < 2


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"interconnect": "string"}, "Choose from nvlink"),
        ({"interconnect": "400Gb/s"}, "bits"),
        ({"clock_mhz": 1.4}, "1590 MHz"),
    ],
)
def test_a_bad_link_or_clock_is_refused(setup, message):
    with pytest.raises(RuncastError, match=message):
        seconds("t4", Matmul(1, 8, 8, 8, "fp32"), **setup)


def test_a_dtype_that_the_device_lacks_is_named_but_tf32_falls_back():
    with pytest.raises(RuncastError, match="t4 has no bf16"):
        seconds("t4", Matmul(1, 8, 8, 8, "bf16"))
    allowed, plain = seconds("t4", Matmul(1, 512, 512, 512, "tf32"), Matmul(1, 512, 512, 512, "fp32"))
    assert allowed == plain


def test_kernels_that_nothing_measured_are_flagged():
    table = [Matmul(1, 8, 64, 64, "bf16"), Matmul(1, 8, 64, 64, "bf16", weight_dtype="int8")]
    (note,) = cost_model_for(find_device("l4")).price(table).notes
    assert note.endswith("the cost of: half-precision matmul with int8 weights.")


def test_a_price_that_only_an_old_cudnn_backs_is_flagged():
    def notes(groups):
        kernel = Convolution(8, 256, 256, (14, 14), (14, 14), (3, 3), (1, 1), "fp16", groups, True, "weight_gradient")
        return " ".join(cost_model_for(find_device("rtx-3090")).price([kernel]).notes)

    assert "cuDNN 8" in notes(2)
    assert "cuDNN 8" not in notes(32)


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_weight_only_decoding_follows_the_memory_bandwidth(weights):
    kernel = Matmul(1, 1, 28672, 4096, "bf16", weights)
    a100, a10 = (cost_model_for(find_device(name)).price([kernel]) for name in ("a100-sxm-80gb", "a10"))
    assert BOUNDS[a100.bound[0]] == "memory"
    assert a10.seconds[0] / a100.seconds[0] == pytest.approx(2039 / 600, rel=0.2)
