import numpy as np
import pytest

from runcast.fit.intervals import LeftOutError, interval
from runcast.fit.situations import model_intervals, training_intervals


def errors(low, high, rows=1000, source="table", kind="", groups=None):
    """Spread evenly between two ratios. Each row is a group of its own, unless their number is given."""
    ratios = np.linspace(low, high, rows)
    return [LeftOutError(ratio, source, (source, row % (groups or rows)), kind) for row, ratio in enumerate(ratios)]


def test_many_independent_errors_give_their_middle_80_percent():
    assert interval(errors(0.5, 1.5)) == pytest.approx((0.6, 1.4), abs=0.002)


def test_the_errors_of_a_few_groups_give_their_middle_90_percent():
    assert interval(errors(0.5, 1.5, groups=2)) == pytest.approx((0.55, 1.45), abs=0.002)


def test_four_in_five_new_groups_fall_inside():
    generator, inside = np.random.default_rng(0), []
    for _ in range(1000):
        *known, new = np.exp(generator.normal(0, 0.3, 20))
        inside.append(interval([LeftOutError(ratio, row, row) for row, ratio in enumerate(known)]).holds(new))
    assert np.mean(inside) == pytest.approx(0.8, abs=0.04)


def test_a_large_table_does_not_drown_a_small_one():
    found = interval(errors(0.99, 1.01, rows=5000) + errors(1.5, 2, rows=50, source="small"))
    assert found.high == pytest.approx(1.9, abs=0.02)


def test_a_kind_borrows_from_the_others_only_while_it_has_few_rows():
    others = errors(0.5, 1.5, source="others")
    few, many = (interval(others + errors(0.9, 1.1, rows, kind="own"), "own") for rows in (3, 200))
    assert few == pytest.approx((0.6, 1.4), abs=0.03)
    assert many == pytest.approx((0.92, 1.08), abs=0.005)
    assert interval(others, "unmeasured") == interval(others)


def test_errors_that_all_lean_one_way_leave_the_prediction_inside():
    assert interval(errors(1.5, 2)).holds(1)


def test_a_symmetric_interval_holds_80_percent_of_errors_that_lean_one_way():
    assert interval(errors(1, 2), symmetric=True) == pytest.approx((1 / 1.8, 1.8), abs=0.002)


def test_a_new_gpu_is_never_surer_than_a_measured_one():
    found = model_intervals(errors(0.5, 1.5, kind="eager") + errors(0.9, 1.1, kind="eager, new GPU"))
    assert found["eager, new GPU"].low < found["eager"].low < 0.61
    assert found["eager, new GPU"].high > found["eager"].high > 1.39


def test_a_cluster_is_never_surer_than_one_gpu_and_a_host_bound_step_is_the_least_sure():
    left_out = errors(0.5, 1.5, kind="one-node training") + errors(0.9, 1.1, source="b", kind="multi-node training")
    left_out += errors(0.9, 2.5, source="c", kind="host-bound training")
    found = training_intervals(left_out, {})
    one, cluster, host = (found[f"{each} training"] for each in ("one-node", "multi-node", "host-bound"))
    assert cluster.low <= one.low < 0.61
    assert cluster.high >= one.high > 1.39
    assert host.low <= cluster.low
    assert host.high > 2.3


def test_a_new_gpu_and_an_unknown_framework_widen_the_interval_of_training():
    of_models = {"eager, new GPU": [0.6, 1.4], "train": [0.3, 1.2]}
    found = training_intervals(errors(0.5, 1.5, kind="one-node training"), of_models)
    assert found["multi-node training, new GPU"] == pytest.approx((0.6**2**0.5, 1.4**2**0.5), abs=0.005)
    assert found["unfamiliar multi-node training"] == pytest.approx((0.3, 1.4), abs=0.005)
