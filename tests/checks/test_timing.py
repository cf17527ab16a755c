"""The timing gate, on the double's simulated clock."""

import dataclasses

import onnx
import pytest

from tests import models
from trtcheck.cli.demo import models as demo
from trtcheck.core.times import DISTURBANCE
from trtcheck.session.session import Session
from trtcheck.store import baselines

STEADY = "milliseconds = {} * (1 + len(x) / 100)"


@pytest.fixture
def baseline(plan, check, tmp_path):
    plan("m", models.doubler(), models.ROWS, fault=STEADY.format(5))
    assert check("timing", update_timings=True).outcome == "passed"
    return tmp_path / "golden/m/timings-Double-GPU.json"


def test_a_baseline_holds_each_corner_by_each_method(baseline):
    stored = baselines.FORMAT.read(baseline)
    assert [(entry.corner, entry.method) for entry in stored.timings] == [
        (c, m) for c in ("min", "opt", "max") for m in ("queued", "graph")
    ]
    assert [entry.median for entry in stored.timings[::2]] == pytest.approx([5.05, 5.2, 5.8])
    assert len(stored.timings[0].samples) == 50 and stored.device_memory_bytes == 1 << 20


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (STEADY.format(5.2), "passed"),
        (STEADY.format(3), "passed"),
        (STEADY.format(5.5), "failed"),
        # It is slow until it has warmed up, or only in the first measurement or two of each corner.
        (STEADY.format("max(5, 50 - len(history))"), "passed"),
        *(
            (
                f"seen = state.setdefault(len(x), {{}})\n{STEADY.format(f'(9 if seen.setdefault(context, len(seen)) < {n} else 5)')}",
                "passed",
            )
            for n in (1, 2)
        ),
    ],
)
def test_a_regression_passes_the_threshold_and_the_noise_and_holds(baseline, plan, check, fault, outcome):
    plan("m", models.doubler(), models.ROWS, fault=fault)
    result = check("timing")
    assert result.outcome == outcome
    assert outcome == "passed" or "5.555 ms, baseline 5.050 ms (+10.0%)" in result.message


@pytest.mark.parametrize("usual", [5.5, 6])
def test_a_slowdown_within_the_noise_is_no_alarm_and_no_pass(baseline, plan, check, usual):
    plan("m", models.doubler(), models.ROWS, fault=STEADY.format(f"({usual} + np.sin(len(history) / 4) * 0.9)"))
    result = check("timing")
    assert result.outcome == "inconclusive" and "Slower, but inconclusive" in result.message


def test_what_has_no_baseline_or_an_unsteady_one_is_shown(baseline, plan, check):
    stored = baselines.FORMAT.read(baseline)
    kept = (dataclasses.replace(stored.timings[0], steady=False), *stored.timings[1:-1])
    baseline.write_bytes(baselines.FORMAT.encode(dataclasses.replace(stored, timings=kept)))
    result = check("timing")
    assert result.outcome == "passed" and "max (graph): there is no baseline" in result.not_checked[0]
    assert "min (queued) never became steady" in result.notes[0]
    plan("m", models.doubler(), models.MORE_ROWS, fault=STEADY.format(5))
    assert "No timing baseline for Double GPU has this profile" in check("timing").message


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
    assert [len(check("timing", profile=profile).speed.baselines) for profile in (0, 1)] == [6, 6]


@pytest.mark.parametrize("why", ["busy", "throttled"])
def test_a_disturbed_gpu_is_inconclusive_and_records_nothing(baseline, plan, check, monkeypatch, why):
    real = Session.measure
    if why == "busy":
        monkeypatch.setattr(Session, "other_work", lambda *_: "the GPU is busy")
    else:
        throttled = {"throttling": "the GPU is throttled"}
        monkeypatch.setattr(Session, "measure", lambda *args: dataclasses.replace(real(*args), **throttled))
    unchanged = check("timing")
    assert unchanged.outcome == "inconclusive" and f"No slower, but inconclusive: the GPU is {why}" in unchanged.message
    plan("m", models.doubler(), models.ROWS, fault=STEADY.format(9))
    before, result = baseline.read_bytes(), check("timing")
    assert result.outcome == "inconclusive" and f"the GPU is {why}" in result.message
    assert "no baseline was recorded" in check("timing", update_timings=True).message
    assert baseline.read_bytes() == before
    assert result.environment[DISTURBANCE] == f"the GPU is {why}"


@pytest.mark.parametrize("pause", [0.5, 4])
def test_a_neighbour_that_pauses_makes_a_slowdown_inconclusive(baseline, plan, check, monkeypatch, pause):
    monkeypatch.setattr(Session, "other_work", lambda _, quiet=0: "the GPU is busy" if quiet > pause else None)
    plan("m", models.doubler(), models.ROWS, fault=STEADY.format(9))
    assert "Slower, but inconclusive: the GPU is busy" in check("timing").message


@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1.1, "inconclusive"), (1.4, "failed")])
def test_a_data_dependent_engine_is_timed_by_another_method_and_fails_if_much_slower(plan, check, factor, outcome):
    plan("m", demo.detector(), models.ANCHORS, fault="milliseconds = 5")
    result = check("timing", update_timings=True)
    assert {entry.method for entry in result.speed.timings} == {"single"} and "as a CUDA graph" in result.not_checked[0]
    plan("m", demo.detector(), models.ANCHORS, fault=f"milliseconds = {5 * factor}")
    assert check("timing").outcome == outcome


def test_a_candidates_times_are_shown_and_never_gate(engines, check, configure, tmp_path):
    onnx.save(models.doubler(), engines / "m.onnx")
    configure("engine = 'm.onnx'")
    result = check("timing", strict=True, update_timings=True)
    assert result.outcome == "passed" and result.speed.timings[0].method == "cpu"
    assert not (tmp_path / "golden").exists()


@pytest.mark.contract
def test_a_failed_capture_leaves_the_worker_sound(plan, check, worker):
    worker.close()  # One that earlier tests have grown may be replaced at any time.
    plan("m", models.sum_of_leading(), models.LEADING)
    plan("next", models.dense(), models.ROWS)
    result, process = check("timing", "m", update_timings=True), worker._process
    assert result.speed.timings and "as a CUDA graph: TensorRT needs the host" in result.not_checked[0]
    assert "cannot be captured" in check("cuda_graph", "m").message
    assert [check(*test).outcome for test in (("accuracy", "m"), ("cuda_graph", "next"))] == ["passed"] * 2
    assert worker._process is process


def test_with_no_baseline_the_engine_is_not_run(plan, check):
    plan("m", models.dense(), models.ROWS, fault="os.abort()")
    assert check("timing").message.startswith("No timing baseline for Double GPU")
