import pytest

import runcast
from runcast.trace.trace import Call, Op, Segment, Storage, Tensor, Trace
from runcast.trace.workload_options import Options

SQUARE = Tensor((8192, 8192), "bf16")
PRODUCT = Call("mm", {"self": SQUARE, "mat2": SQUARE}, (SQUARE,))


def product(source):
    return Op(PRODUCT, "", "forward", (source, source), (2,))


def exchange(stream=0, ranks=8, **args):
    call = Call("collective", {"kind": "all_reduce", "input": SQUARE, "ranks": ranks, "stride": 1} | args, (SQUARE,))
    return Op(call, "", "forward", (1,), (1,), stream=stream)


def seconds(*ops):
    storages = (Storage(SQUARE.stored_bytes, "bf16", "input", -1, len(ops)),) * 3
    trace = Trace("script", Options(dtype="bf16"), (Segment(ops, storages),), {"": "script"}, ())
    return runcast.predict(runcast.Profile(trace), on="a100-sxm-80gb").seconds


def test_a_collective_hides_behind_the_work_that_does_not_need_it():
    alone = seconds(product(0), product(0), product(1))
    added = seconds(product(0), exchange(blocking=True), product(0), product(1)) - alone
    # A ring sends 2 * 7/8 of the bytes, at no more than the link's 300 GB/s.
    assert 1 < added / (2 * 7 / 8 * SQUARE.stored_bytes / 300e9) < 2
    assert seconds(product(0), exchange(blocking=False), product(0), product(1)) - alone < added / 2
    assert seconds(product(0), product(0), exchange(blocking=False), product(1)) - alone == pytest.approx(added)
    assert seconds(product(0), product(0), exchange(1, blocking=False, lead=1), product(1)) - alone < added / 2


def test_packing_a_flat_buffer_for_fsdp_costs_nothing_beyond_its_collective():
    flat = Tensor((SQUARE.elements,), "bf16")
    scatter = exchange(blocking=True, kind="reduce_scatter", input=flat)

    def pack(into):
        return Op(Call("cat", {"tensors": (flat,), "dim": 0}, (flat,)), "", "forward", (0,), (into,))

    assert seconds(pack(1), scatter) == pytest.approx(seconds(scatter), rel=0.02)
    assert seconds(pack(2), scatter) > 1.1 * seconds(scatter)


def test_a_group_that_spans_nodes_is_priced_on_the_network():
    assert seconds(exchange(blocking=True, stride=8)) > 3 * seconds(exchange(blocking=True))
