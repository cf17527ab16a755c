"""What NVML says of the GPU."""

from types import SimpleNamespace

import pytest

from trtcheck.devices import monitor


@pytest.mark.parametrize(
    ("is_busy", "quick", "patient"),
    [
        (lambda seconds: False, False, False),
        (lambda seconds: seconds < 1, False, False),  # Our own work, which NVML shows late.
        (lambda seconds: 0.2 < seconds < 1.2, False, False),
        (lambda seconds: seconds % 1 > 0.6, False, True),
        (lambda seconds: True, True, True),
    ],
)
def test_other_work_is_told_from_our_own(monkeypatch, is_busy, quick, patient):
    slept = []
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append))
    monkeypatch.setattr(monitor, "_ask", lambda function, uuid: SimpleNamespace(gpu=70 * is_busy(sum(slept))))
    for quiet_seconds, is_seen in ((0, quick), (1, patient)):
        slept.clear()
        assert monitor.other_work("gpu", quiet_seconds) == (
            "another process keeps the GPU 70% busy" if is_seen else None
        )


@pytest.mark.parametrize(
    ("reasons", "throttling", "clock"),
    [(0x01, None, 1755), (0x04, None, None), (0x41, "the GPU is throttled by heat", 1755)],
)
def test_what_nvml_says_of_the_clock_is_understood(monkeypatch, reasons, throttling, clock):
    answers = {"nvmlDeviceGetCurrentClocksThrottleReasons": reasons, "nvmlDeviceGetClockInfo": 1755}
    monkeypatch.setattr(monitor, "_ask", lambda function, *arguments: answers[function])
    assert (monitor.throttling("gpu"), monitor.clock_mhz("gpu")) == (throttling, clock)
