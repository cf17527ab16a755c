"""Every size of each dimension, within a bounded time and over several runs."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import models
from tests.cases.test_sizes import CACHE, CACHE_PROFILE
from tests.plans import bounds
from trtcheck.cases.space import Dim, Space
from trtcheck.checks import sweep
from trtcheck.checks.sweep import TURNS, Sweep, new_seed
from trtcheck.cli.demo.models import make_model

LONG = {"x": bounds([1, 8], [4, 8], [600, 8])}


@given(count=st.integers(2, 200), levels=st.integers(1, 8), turn=st.integers(0, 10**9))
def test_turns_in_a_row_take_each_size_once(count, levels, turn):
    dim = Dim("n", 5, 5, 5 + 3 * (count - 1), 3)
    turns = range(turn, turn + 2 ** max(sweep.depth(dim) - levels + 1, 0))
    sizes = [size for each in turns for number in range(levels) for size in sweep.level(dim, number, each)]
    assert sorted(sizes) == list(dim.sizes)


@pytest.mark.parametrize("is_heavy", [False, True])
def test_each_pair_of_dimensions_meets_in_each_pair_of_quarters(is_heavy):
    space = Space(0, {name: Dim(name, 0, 0, 99) for name in "abc"}, {}, is_heavy=is_heavy)
    cases = sweep.spread_over_pairs(space, [space.case(space.corner("min"))] * 48, 1)
    quarters = [[size // 25 for _, size in case.sizes] for case in cases]
    for first, second in itertools.combinations(range(3), 2):
        assert len({(row[first], row[second]) for row in quarters}) == 16


@pytest.mark.parametrize("size", [70, 211, 598])
def test_a_fault_at_one_size_is_found(plan, check, size, monkeypatch):
    monkeypatch.setattr("trtcheck.checks.sweep.SECONDS", 1e6)  # However busy the machine is.
    plan("m", models.dense(), LONG, fault=f"if len(x) == {size}: y *= 1.1")
    assert f"call 1   x float32[{size},8] normal" in check("accuracy").message


def test_a_sum_gets_each_of_its_sizes(plan, check):
    plan("m", make_model(CACHE.format("p", "n", "total")), CACHE_PROFILE)
    result = check("accuracy")
    assert {name: (sizes.tried, sizes.valid) for name, sizes in result.coverage.sizes.items()} == {
        "p": (31, 31),
        "n": (10, 10),
        "total": (40, 40),
    }
    assert not result.notes


@pytest.fixture
def slow(plan, monkeypatch):
    """To the sweep, each case seems to take this many seconds. A quarter of the sizes then fit."""
    pace, note = SimpleNamespace(seconds=0.027, now=0.0), Sweep.note

    def tick(self, call):
        pace.now += pace.seconds
        note(self, call)

    monkeypatch.setattr(Sweep, "note", tick)
    monkeypatch.setattr("trtcheck.checks.sweep.time", SimpleNamespace(monotonic=lambda: pace.now))
    plan("m", models.dense(), LONG)
    return pace


def test_a_slow_sweep_takes_a_share_and_the_next_runs_go_on(slow, check, plan, engines, tmp_path):
    seed, shares = 5, []
    for _ in range(4):
        result = check("accuracy", seed=seed)
        shares.append(result.coverage.sizes["n"].in_all_runs)
        seed, before = new_seed(tmp_path / ".trtcheck/examples", [engines]), seed
        assert seed % TURNS == (before + 1) % TURNS
    assert 100 < shares[0] < shares[1] < shares[2] < shares[3] == 600
    assert "of 600 for n (100% with earlier runs)" in result.notes[0]
    plan("m", models.dense(), LONG, fault="pass")
    sizes = check("accuracy", seed=seed).coverage.sizes["n"]
    assert sizes.in_all_runs == sizes.tried


def test_a_seed_repeats_its_share_at_another_speed(slow, check):
    first = check("accuracy", seed=3)
    slow.seconds = 0
    assert check("accuracy", seed=3).trials == first.trials and first.coverage.sizes["n"].share < 0.5
    assert check("accuracy", seed=4).coverage.sizes["n"].share == 1


def test_a_folder_that_cannot_be_written_fails_nothing(slow, check, tmp_path):
    (tmp_path / ".trtcheck").write_text("a file")
    assert check("accuracy").outcome == "passed"
