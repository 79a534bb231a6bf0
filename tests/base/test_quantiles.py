import numpy as np
import pytest

from runcast.base.quantiles import weighted_quantile


@pytest.mark.parametrize("share", [0.01, 0.1, 0.5, 0.9, 1.0])
def test_a_weight_counts_as_so_many_copies_of_its_value(share):
    random = np.random.default_rng(0)
    values, weights = random.normal(size=30), random.integers(0, 5, size=30)
    expected = np.quantile(np.repeat(values, weights), share, method="inverted_cdf")
    assert weighted_quantile(values, weights, share) == expected
