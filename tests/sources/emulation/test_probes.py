import itertools
import math
import random

import pytest
from tqdm import tqdm

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.ahead.conditions import Sides, periods_until_change
from runcast.sources.emulation.ahead.iterators import length_of, skip
from runcast.sources.emulation.ahead.rewriting import compile_with_probes

PROGRAM = b'''"""Its docstring."""
from __future__ import annotations

class Box:
    count = 0

def work(limit):
    box, state, queue, seen = Box(), {"step": 0}, [], []
    while (left := limit - box.count) > 0:
        box.count += 1
        state["step"] = state["step"] + 2
        if box.count % 3 == 0 or 2 < box.count <= 4:
            continue
        for item in sorted({left, 1}):
            queue.append("%d" % min(item, 5))
            if item in (7, 9) and len(queue) > 2:
                break
        else:
            seen.append(divmod(left, 2))
        queue = queue[-3:]
    while box.count:
        box.count -= abs(round(5.5))
        if box.count < 0:
            break
    else:
        seen.append("never")
    return __doc__, box.count, state, queue, seen

result = [work(limit) for limit in (0, 6, 13)]
'''


def test_probes_leave_what_a_program_computes_as_it_is():
    plain, probed, conditions = {}, {}, len(probes.CONDITIONS)
    exec(compile(PROGRAM, "program.py", "exec"), plain)
    exec(compile_with_probes(PROGRAM, "program.py"), probed)
    assert probed["result"] == plain["result"]
    assert len(probes.CONDITIONS) >= conditions + 8


@pytest.mark.parametrize("sign", ["<", "<=", ">", ">=", "%"])
def test_a_condition_changes_in_the_period_that_is_foreseen(sign):
    probes.CONDITIONS.append(probes.Condition(sign))
    draw = random.Random(0).randint
    for _ in range(200):
        left, right, slope = draw(0, 60), draw(1, 60), draw(1, 7)
        outcomes = [eval(f"{left + slope * period} {sign.replace('%', '//')} {right}") for period in range(70)]
        expected = next((period for period, outcome in enumerate(outcomes) if outcome != outcomes[0]), None)
        assert periods_until_change(len(probes.CONDITIONS) - 1, Sides(left, right), Sides(slope, 0)) == expected


@pytest.mark.parametrize(
    ("make", "length"),
    [
        (lambda: range(3, 300, 3), 99),
        (lambda: enumerate(list("abcdef" * 10), start=5), 60),
        (lambda: zip(range(80), itertools.count(10, 2)), 80),
        (lambda: enumerate(tqdm(range(70), disable=True)), 70),
        (lambda: tqdm(enumerate(range(70)), disable=True), 70),
        (lambda: (2 * each for each in range(90)), None),
    ],
)
def test_skipping_gives_the_item_that_iterating_would(make, length):
    items = make()
    iterator = iter(items)
    assert length_of(items, iterator) == length
    next(iterator)
    iterator, found = skip(iterator, 40, math.inf)
    assert (next(iterator), found) == (list(make())[41], None)
