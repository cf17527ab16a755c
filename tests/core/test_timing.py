"""When a slowdown can be put down to the engine."""

import dataclasses

import pytest

from trtcheck.core import Timing


@pytest.mark.parametrize(
    ("now", "doubt"),
    [
        ({"clock_mhz": 1800}, "runs at 1800 MHz"),
        ({"clock_mhz": 1950}, ""),
        ({"clock_mhz": None}, ""),
        ({"power_limit_w": 300}, "300 W"),
    ],
)
def test_a_slower_clock_excuses_only_the_slowdown_that_it_explains(now, doubt):
    then = Timing("opt", "", "", "queued", 1, 1, 1, 1, 0, (1,), True, 2000, 700)
    found = dataclasses.replace(then, median=1.1, **now).doubt(then, 0.05)
    assert doubt in found if doubt else found is None
