"""What NVML says of the GPU."""

from types import SimpleNamespace

import pynvml
import pytest

from trtcheck.runtimes.device import monitor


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
    [
        (pynvml.nvmlClocksEventReasonGpuIdle, None, 1755),
        (pynvml.nvmlClocksEventReasonSwPowerCap, None, None),
        (pynvml.nvmlClocksEventReasonHwThermalSlowdown | 1, "the GPU is throttled by heat", 1755),
        (pynvml.nvmlClocksEventReasonSwThermalSlowdown, "the GPU is throttled by heat", 1755),
        (pynvml.nvmlClocksEventReasonHwSlowdown, "the GPU is throttled by a hardware slowdown", 1755),
        (pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown, "the GPU is throttled by a power brake", 1755),
    ],
)
@pytest.mark.parametrize("offered", ["Event", "Throttle"])
def test_what_nvml_says_of_the_clock_is_understood(monkeypatch, offered, reasons, throttling, clock):
    """A driver may have either name of the call, and the other is then not found."""

    def not_found(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

    monkeypatch.setattr(monitor, "_nvml", lambda: pynvml)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda handle, kind: 1755)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", not_found)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", not_found, raising=False)
    monkeypatch.setattr(pynvml, f"nvmlDeviceGetCurrentClocks{offered}Reasons", lambda handle: reasons)
    assert (monitor.throttling("gpu"), monitor.clock_mhz("gpu")) == (throttling, clock)


def test_a_current_driver_is_not_asked_by_the_deprecated_name(monkeypatch):
    asked = []
    monkeypatch.setattr(monitor, "_ask", lambda function, uuid: asked.append(function) or 0)
    assert monitor.throttling("gpu") is None and asked == ["nvmlDeviceGetCurrentClocksEventReasons"]


@pytest.mark.parametrize(("known", "watts"), [("GPU-1234", 700), ("MIG-1234", 700), ("GPU-5678", None)])
def test_a_mig_instance_has_the_figures_of_its_gpu(monkeypatch, known, watts):
    def by_uuid(uuid):
        if uuid != known:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid[:3]

    monkeypatch.setattr(monitor, "_nvml", lambda: pynvml)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", {"MIG": "GPU"}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetEnforcedPowerLimit", {"GPU": 700_000}.get)
    assert monitor.power_limit_w("GPU-1234") == watts
