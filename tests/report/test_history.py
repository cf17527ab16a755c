"""trtcheck history"""

import re
import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

from benchmarks.history import nights, rates
from tests.report.test_views import HOSTILE, measured
from trtcheck.core import Report, Result, Timing
from trtcheck.report.steps import changes
from trtcheck.store import reports

START = datetime(2026, 1, 1, 2, 17, tzinfo=timezone.utc)


def night(engine, median, *, gpu="H100", tensorrt="10.13", plan="a", error=0.002, memory=2**24, fails=False):
    environment = {"gpu": gpu, "tensorrt": f"TensorRT {tensorrt}", "driver": "580"}
    accuracy, timing = (
        Result(engine, 0, check, environment=environment, digests={"plan": plan}) for check in ("accuracy", "timing")
    )
    accuracy.coverage.typical_error = {"y": error}
    accuracy.is_compared = True
    if fails:
        accuracy.fail("'y' is wrong")
    timing.speed.timings = [Timing("opt", "x", "p", "queued", float(median), 0, 0, 0, 0, ())]
    timing.speed.device_memory_bytes = memory
    return [accuracy, timing]


def store(folder, number, results):
    folder.mkdir(parents=True, exist_ok=True)
    started = (START + timedelta(number)).isoformat()
    (folder / "report.json").write_bytes(reports.FORMAT.encode(Report("0", started, 1, False, results)))


@pytest.fixture
def kept(tmp_path):
    """An upgrade on day 40 slows `a`, whose error grows with a new plan on day 70. The other engine creeps, and then fails."""
    rng = np.random.default_rng(0)
    first, second, third = (nights(rng, 0.004, 100) for _ in range(3))
    for day in range(100):
        version, plan = "10.13" if day < 40 else "10.14", "abc"[(day >= 40) + (day >= 70)]
        results = night("a", first[day] * (1.03 if day >= 40 else 1), tensorrt=version, plan=plan, error=0.002 if day < 70 else 0.006)  # fmt: skip
        results += night(HOSTILE, second[day] * (1 + day / 1200), fails=day >= 97)
        store(tmp_path / f"kept/h100/{99 - day}", day, results)
        store(tmp_path / f"kept/l4/{day}", day, night("a", 3 * third[day], gpu="L4"))
    return tmp_path / "kept"


def test_it_names_each_step_with_its_cause_and_a_creep(kept, cli):
    done = cli("history", kept)
    lines = [line for line in done.text.splitlines() if " on H100: " in line or " on L4: " in line]
    assert done.code == 0 and "200 reports" in done.text and len(lines) == 3, done.text
    creep, slower, wronger = sorted(lines, key=lambda line: ("crept" not in line, line))
    assert re.search(r"latency crept from 2\.0\d+ ms to 2\.1\d+ ms", creep)
    assert slower.startswith("a-p0, 2026-02-10 02:17 on H100: latency stepped")
    assert slower.endswith("the plan, TensorRT 10.13 -> TensorRT 10.14")
    assert (
        wronger == "a-p0, 2026-03-12 02:17 on H100: error stepped from 0.2% to 0.6% (+200.0%). What changed: the plan"
    )
    assert re.search(r"a-p0 +ok +ok\n", done.text) and re.search(r"-p0 +FAIL +-\n", done.text)


def test_versions_that_run_side_by_side_are_no_steps(tmp_path, cli):
    for day in range(40):
        store(tmp_path / f"{day}", day, night("a", 1 + day // 10 % 2, tensorrt=f"10.{day // 10 % 2}"))
    assert "No figure has stepped" in cli("history", tmp_path).text


def test_a_run_that_checked_nothing_is_not_ok(tmp_path, cli):
    store(tmp_path / "0", 0, night("a", 1, fails=True))
    store(tmp_path / "1", 1, night("a", 1)[1:])
    assert re.search(r"a-p0 +partial", cli("history", tmp_path).text)


def test_an_error_that_rises_from_nothing_is_a_step(tmp_path, cli):
    for day in range(8):
        store(tmp_path / f"{day}", day, night("a", 1, error=0.001 * (day > 3)))
    assert "2026-01-05 02:17 on H100: error stepped" in cli("history", tmp_path).text


@pytest.mark.parametrize("seed", range(5))
def test_a_steep_creep_is_no_step(seed):
    values = (1 + 0.002 * np.arange(60)) * np.random.default_rng(seed).normal(1, 0.003, 60)
    assert [change.is_creep for change in changes(values, 0.015)] == [True]


def test_last_runs_on_both_sides_of_the_level_are_no_step():
    assert not changes([1.0] * 30 + [0.5, 2.0, 0.5, 2.0], 0.015)


def test_an_engine_that_cannot_be_loaded_fails_where_it_ran_last(tmp_path, cli):
    for day, gpu in enumerate(["H100", "L4", "H100"]):
        store(tmp_path / f"{day}", day, night("a", 1, gpu=gpu))
    store(tmp_path / "3", 3, [Result("a", 0, "signature", "failed")])
    assert re.search(r"a-p0 +FAIL +ok, last run 2026-01-02\n", cli("history", tmp_path).text)


def test_every_version_is_read_and_a_damaged_report_is_passed_over(tmp_path, cli):
    frozen = list((Path(__file__).parents[1] / "frozen").glob("*/report.json"))
    for path in frozen:
        shutil.copy(path, tmp_path / f"{path.parent.name}.json")
    (tmp_path / "report.json").write_bytes(frozen[0].read_bytes()[:300])
    (tmp_path / "package.json").write_text("{}")
    done = cli("history", tmp_path, "--html", "history.html")
    assert done.code == 0 and f"{len(frozen)} reports" in done.text and "package.json" not in done.text
    assert (
        "report.json: is damaged" in done.text and "report.json: is damaged" in (tmp_path / "history.html").read_text()
    )
    assert cli("history", tmp_path, "--html", "history.html").code == 0
    assert cli("history", tmp_path, "--html", "package.json").code == 4
    assert cli("history", tmp_path / "report.json").code == cli("history", tmp_path / "none").code == 4


def test_steps_are_found_and_noise_is_none():
    placed, alarms, creeps = rates(0.005, 100)
    assert placed >= 0.95 and alarms <= 0.01 and creeps >= 0.95


@pytest.mark.parametrize(
    ("values", "firsts"),
    [
        ([1] * 3 + [2] * 3, [3]),
        ([1] * 20 + [2] + [1] * 20, []),
        ([1] * 50 + [2] * 6 + [1] * 50, [50, 56]),
        ([1, 2], []),
    ],
)
def test_short_series_and_short_steps(values, firsts):
    assert [change.first for change in changes(values, 0.015)] == firsts


@pytest.mark.browser
@pytest.mark.parametrize("width", [400, 1300])
def test_the_page(kept, cli, tmp_path, width):
    cli("history", kept, "--html", "history.html")
    script = """const filter = all("#filter")[0];
        const facts = {
            lines: all("details[data-name='a-p0'] svg[aria-label='latency over time'] polyline").map(line => line.textContent),
            inside: all("polyline").every(line => box(line).top >= box(line.parentNode).top && box(line).right <= box(line.parentNode).right),
            events: all(".event").length,
            scripts: all("script, img").length,
            fits: all("html")[0].scrollWidth <= frames[0].innerWidth,
        };
        filter.value = "fail";
        filter.dispatchEvent(new Event("input"));
        return {...facts, left: all("tr[data-name]:not([hidden])").map(row => row.cells[1].textContent)};"""
    assert measured((tmp_path / "history.html").read_bytes(), tmp_path, width, script) == {
        "lines": ["H100, TensorRT 10.13", "L4, TensorRT 10.13", "H100, TensorRT 10.14"],
        "inside": True,
        "events": 3,
        "scripts": 1,
        "fits": True,
        "left": ["FAIL since 2026-04-08"],
    }
