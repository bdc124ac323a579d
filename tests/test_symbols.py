"""A recording gives what the code would, for every input that passes its guards."""

import math
from functools import cache

import numpy as np
import pytest
from hypothesis import given, strategies as st

from tilewright.dtypes import int32
from tilewright.ir import sizes
from tilewright.ir.sizes import Check, SizeArithmetic, Step
from tilewright.isa.resources import Parameter
from tilewright.runtime import replays
from tilewright.runtime.replays import Exit, Replays
from tilewright.symbols import calculated, fixed, larger


class Replayed:
    def __init__(self, function, **options):
        self.function, self.replays, self.recordings = function, Replays(**options), 0

    def record(self, script):
        self.recordings += 1
        results = self.function(*script.inputs)
        script.state(f"return [{'{}, ' * len(results)}]", *results)

    def __call__(self, *inputs):
        call = list(inputs), [], [], 0
        results = self.replays.first(*call)
        return self.replays.run_recorded(results, self.record, *call) if type(results) is Exit else results


@cache
def remembered(a):
    return a * 3, a


def awkward(a, b):
    found = [-(-a // 4) * 1 + 0, 2**3 - a % 5, abs(b), larger(a, b), min(a, b, 3), a * 0, (a << 2) | 1, a & b]
    found += [a > 2, a >= 2, a < 3, a <= -1, a == 3, a != 0, a < b, b == a, 0 in (a, b), bool(b), a.bit_length()]
    if a > 4:
        found += [*divmod(b, a), a > 3, a == 2, math.ceil(b / a), round(b / a), np.float32(2) * a]
    if b == 1:
        found += [len(range(a)), [7] * a == [7, 7], math.gcd(a, 6), f"{a}", {1: "one"}.get(a), int(np.sum([a, 1]))]
    if b == 2:
        found += [remembered(a)[0] + b, fixed(((a + 1,),))[0][0], math.prod((a, b)), sorted((a, 0))[0]]
    return found + list(calculated(lambda x, y: (x + y, x > y, "odd" if x % 2 else None), a, b))


@pytest.mark.parametrize("has_constants", [False, True])
@given(st.lists(st.tuples(st.integers(-6, 9), st.integers(-2, 4)), min_size=30, max_size=60))
def test_a_replay_equals_the_code(has_constants, pairs):
    replayed = Replayed(awkward, has_constants=has_constants)
    for pair in pairs:
        got = replayed(*pair)
        remembered.cache_clear()
        assert got == awkward(*pair)
        remembered.cache_clear()


def test_a_symbol_that_a_cache_has_kept_is_its_value():
    remembered.cache_clear()
    first, second = (Replayed(lambda a, b: [remembered(a)[1] + b], has_constants=False) for _ in range(2))
    assert [first(5, 1), second(5, 2), second(6, 2), second(5, 3)] == [[6], [7], [8], [8]]


def test_arithmetic_needs_no_new_recording_and_each_branch_needs_one():
    replayed = Replayed(lambda n: [(n + 7) // 8 if n > 100 else n * n], has_constants=False)
    assert [replayed(n) for n in (3, 800, 5, 801, 100)] == [[9], [100], [25], [101], [10000]]
    assert replayed.recordings == 2


def test_an_input_is_a_constant_until_it_changes():
    replayed = Replayed(lambda m, n: [m * n, type(n) is int])
    assert [replayed(m, 4) for m in range(3)] == [[0, True], [4, True], [8, True]]
    assert (replayed(2, 5), replayed.recordings) == ([10, False], 3)


@given(st.lists(st.tuples(st.sampled_from(sorted(sizes._EXACT)), *[st.integers(0, 99)] * 3), max_size=8), st.data())
def test_a_check_for_overflow_is_left_out_only_where_none_can_be(operations, data):
    steps = [Step(Parameter("n", 0, "number", int32)), Step(3), Step(2**20), Step(-5)]
    for name, *picks in operations:
        count = {"neg": 1, "abs": 1, "move": 1, "not": 1, "select": 3}.get(name, 2)
        steps.append(Step(name, tuple(pick % len(steps) for pick in picks[:count])))
    arithmetic = SizeArithmetic(steps, [Check(number, (), None) for number in range(len(steps))])

    def fits(n):
        try:
            return [-(2**12) < n < 2**12 and bool(arithmetic.checked_counts([n]))]
        except ValueError:
            return [False]

    replayed = Replayed(fits, has_constants=False)
    for n in (1, 2**12 - 1, 1 - 2**12, data.draw(st.integers(-(2**12), 2**12))):
        assert replayed(n) == fits(n)


def test_floats_are_told_apart_exactly():
    replayed = Replayed(lambda x: [math.copysign(1, x), x < 1, x >= 1])
    for x in (0.0, -0.0, math.nan, 2.0, math.nan):
        assert replayed(x) == [math.copysign(1, x), x < 1, x >= 1]
    assert replayed.recordings == 4


def test_a_tree_that_keeps_growing_starts_anew(monkeypatch):
    monkeypatch.setattr(replays, "MOST_RECORDINGS", 4)
    replayed = Replayed(lambda n: [int(n)], has_constants=False)
    assert [replayed(n) for n in (0, 1, 2, 3, 0, 4, 0)] == [[n] for n in (0, 1, 2, 3, 0, 4, 0)]
    assert replayed.recordings == 6
