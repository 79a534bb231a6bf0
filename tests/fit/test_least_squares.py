import numpy as np
import pytest

from runcast.fit.least_squares import (
    Belief,
    Linearisation,
    Range,
    Residuals,
    Unknowns,
    solve,
    solve_numbers,
    standard_errors,
)

VAGUE = Belief(1, least=0.01, most=100, spread=10)


def fit_constant(measured, belief=VAGUE, weights=None, noise=0.02):
    weights = np.ones(len(measured)) if weights is None else np.array(weights, float)
    return solve_numbers({"c": belief}, lambda at: np.log(at["c"] / np.array(measured)) / noise, weights)["c"]


def test_a_line_is_recovered_from_its_points():
    x = np.arange(1.0, 20)
    found = solve_numbers(
        {"start": VAGUE, "slope": VAGUE},
        lambda at: np.log((at["start"] + at["slope"] * x) / (7 + 0.25 * x)) / 0.02,
        np.ones(len(x)),
    )
    assert found == pytest.approx({"start": 7, "slope": 0.25}, rel=1e-3)


def test_an_outlier_hardly_moves_the_fit():
    assert fit_constant([2] * 9 + [2000]) == pytest.approx(2, rel=0.005)  # the geometric mean is 4


def test_a_row_counts_by_its_weight():
    assert fit_constant([2, 2.1], weights=[3, 1]) == pytest.approx(fit_constant([2, 2, 2, 2.1]))
    assert fit_constant([2, 50], weights=[1, 0]) == pytest.approx(2, rel=1e-3)


def test_a_prior_as_sure_as_the_one_row_meets_it_halfway():
    assert fit_constant([1.02], VAGUE._replace(spread=1), noise=1) == pytest.approx(1.02**0.5, rel=1e-4)


def test_without_rows_a_number_stays_as_it_was_believed():
    assert fit_constant([], Belief(3, least=1, most=10, spread=1)) == 3


@pytest.mark.parametrize(("measured", "low", "high"), [(5, 1.96, 2), (0.1, 0.5, 0.51)])
def test_rows_cannot_take_a_number_out_of_its_range(measured, low, high):
    assert low <= fit_constant([measured] * 5, Belief(1, least=0.5, most=2, spread=1)) <= high


def test_a_range_holds_for_the_product_of_a_shared_factor_and_an_own_one():
    def residuals(point):
        return Residuals(np.array([(point.sum() - 3) / 0.02]), np.ones(1), np.array([[1 / 0.02]]), [0, 1], [0, 0])

    def linearise(point):
        return Linearisation([residuals(point)], lambda near: [residuals(near).errors])

    shared, own = solve(Unknowns([2, 1], [Range((0, 1), -1, 1)]), linearise)
    assert 0.98 < shared + own <= 1
    assert shared / own == pytest.approx(4, rel=0.05)  # as their priors' variances


def test_a_standard_error_falls_with_the_root_of_the_rows():
    rows = Residuals(np.zeros(99), np.ones(99), np.ones((1, 99)), [0], [0])
    assert standard_errors(Unknowns([1, 2], []), [rows]) == pytest.approx([0.1, 2])
