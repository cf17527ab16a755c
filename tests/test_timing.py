"""The timing gate, on the double's simulated clock."""

import dataclasses
import json
from types import SimpleNamespace

import onnx
import pytest

from tests import models
from trtcheck.checks import timing
from trtcheck.checks.job import Job
from trtcheck.demo import models as demo
from trtcheck.records import timings
from trtcheck.runtimes import monitor
from trtcheck.worker import measure

STEADY = "milliseconds = {} * (1 + len(x) / 100)"


@pytest.fixture
def baseline(plan, check, tmp_path):
    plan("m", models.doubler(), models.ROWS, fault=STEADY.format(5))
    assert check("timing", update_timings=True).outcome == "passed"
    return tmp_path / "golden/m/timings-Double-GPU.json"


def test_a_baseline_holds_each_corner_by_each_method(baseline):
    stored = timings.FORMAT.read(timings.Baseline, baseline)
    assert [(entry.corner, entry.method) for entry in stored.timings] == [
        (c, m) for c in ("min", "opt", "max") for m in ("queued", "graph")
    ]
    assert [entry.median for entry in stored.timings[::2]] == pytest.approx([5.05, 5.2, 5.8])
    assert len(stored.timings[0].samples) == 49 and stored.device_memory_bytes == 1 << 20


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (STEADY.format(5.2), "passed"),
        (STEADY.format(3), "passed"),
        (STEADY.format(5.5), "failed"),
        # It is slow until it has warmed up, slow on the first measurement only, or too noisy to tell.
        (STEADY.format("max(5, 50 - len(history))"), "passed"),
        (
            "first = state.setdefault('first', context)\n" + STEADY.format("(9 if context is first else 5)"),
            "passed",
        ),
        (STEADY.format("(5.5 + np.sin(len(history) / 4) * 0.9)"), "passed"),
    ],
)
def test_a_regression_passes_the_threshold_and_the_noise_and_holds(baseline, plan, check, fault, outcome):
    plan("m", models.doubler(), models.ROWS, fault=fault)
    result = check("timing")
    assert result.outcome == outcome
    assert outcome == "passed" or "5.555 ms, baseline 5.050 ms (+10.0%)" in result.message


def test_the_threshold_can_be_set(baseline, plan, check, configure):
    plan("m", models.doubler(), models.ROWS, fault=STEADY.format(5.5))
    configure("timing_threshold = 0.2")
    assert check("timing").outcome == "passed"


def test_a_baseline_from_another_gpu_is_no_gate(baseline, plan, check):
    baseline.rename(baseline.with_name("timings-Other-GPU.json"))
    plan("m", models.doubler(), models.ROWS, fault=STEADY.format(50))
    result = check("timing")
    assert result.outcome == "skipped" and "one from Other-GPU is no gate" in result.message
    assert check("timing", strict=True).outcome == "failed"


def test_profiles_are_recorded_one_by_one_and_may_be_reordered(plan, check):
    plan("m", models.doubler(), models.ROWS, models.MORE_ROWS, fault=STEADY.format(5))
    for profile in (0, 1):
        check("timing", profile=profile, update_timings=True)
    plan("m", models.doubler(), models.MORE_ROWS, models.ROWS, fault=STEADY.format(5))
    assert [len(check("timing", profile=profile).baselines) for profile in (0, 1)] == [6, 6]


@pytest.mark.parametrize("why", ["busy", "throttled"])
def test_a_disturbed_gpu_is_inconclusive_and_records_nothing(baseline, plan, check, monkeypatch, why):
    real = Job.call

    def call(job, function, *args):
        answer = real(job, function, *args)
        if why == "busy" and function is measure.other_work:
            return "the GPU is busy"
        is_throttled = why == "throttled" and function is measure.measure
        return dataclasses.replace(answer, throttling="the GPU is throttled") if is_throttled else answer

    monkeypatch.setattr(timing.Job, "call", call)
    plan("m", models.doubler(), models.ROWS, fault=STEADY.format(9))
    before, result = baseline.read_bytes(), check("timing")
    assert result.outcome == "inconclusive" and f"the GPU is {why}" in result.message
    assert "no baseline was recorded" in check("timing", update_timings=True).message
    assert baseline.read_bytes() == before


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
    then = timings.Timing("opt", "", "", "queued", 1, 1, 1, 1, 0, (1,), True, 2000, 700)
    found = timing.doubt_about(dataclasses.replace(then, median=1.1, **now), then, 0.05)
    assert doubt in found if doubt else found is None


def test_what_nvml_says_is_understood(monkeypatch):
    loads = iter([90, 40, 0])
    answers = {
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda: 0x41,
        "nvmlDeviceGetUtilizationRates": lambda: SimpleNamespace(gpu=next(loads, 70)),
    }
    monkeypatch.setattr(monitor, "_ask", lambda function, uuid: answers[function]())
    monkeypatch.setattr(monitor, "_SETTLE_SECONDS", 5)
    assert monitor.throttling("gpu") == "the GPU is throttled by heat"
    assert monitor.other_work("gpu") is None
    monkeypatch.setattr(monitor, "_SETTLE_SECONDS", 0)
    assert monitor.other_work("gpu") == "another process keeps the GPU 70% busy"


def test_a_data_dependent_engine_is_timed_by_another_method(plan, check):
    plan("m", demo.detector(), models.ANCHORS, fault="milliseconds = 5")
    result = check("timing")
    assert {entry.method for entry in result.timings} == {"blocking"} and "as a CUDA graph" in result.not_checked[0]


def test_a_candidates_times_are_shown_and_never_gate(engines, check, configure, tmp_path):
    onnx.save(models.doubler(), engines / "m.onnx")
    configure("engine = 'm.onnx'")
    result = check("timing", strict=True, update_timings=True)
    assert result.outcome == "passed" and result.timings[0].method == "cpu"
    assert not (tmp_path / "golden").exists()


def test_bench(plan, cli, tmp_path):
    path = plan("m", models.doubler(), models.ROWS, models.MORE_ROWS, fault=STEADY.format(5))
    done = cli(
        "bench",
        path,
        "--shape",
        "x=20x8",
        "--iterations",
        7,
        "--warm-up",
        10,
        "--no-cuda-graph",
        "--json",
        "b.json",
    )
    assert done.code == 0 and "p1 given" in done.text
    (entry,) = json.loads((tmp_path / "b.json").read_text())["measurements"]
    assert entry["samples"] == [6.0] * 7 and entry["mean"] == entry["min"] == entry["max"] == 6
    assert entry["tensors"]["y"] == {"shape": [20, 8], "dtype": "float32"}
    wrong = cli("bench", path, "--shape", "x=99x8")
    assert wrong.code == 4 and "No profile takes these inputs" in wrong.text
