from types import SimpleNamespace

import pytest

from runcast.jobs.planning.serving_sizing import _PoolSizing


@pytest.mark.parametrize("needed", [2, 37, 500, 1023])
@pytest.mark.parametrize("start", [0, 1023])
def test_search_far_from_its_guess_ends_within_three_percent_of_the_fewest_replicas(needed, start):
    def run(groups, requests):
        return SimpleNamespace(groups=groups, misses=groups < needed, ratio=1.01)

    _, found = _PoolSizing._bracket(SimpleNamespace(_run=run), range(1, 1025), start)
    assert needed <= found.groups < 1.03 * needed
