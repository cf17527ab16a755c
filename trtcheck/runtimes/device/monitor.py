"""What NVML knows about the GPUs. Where there is no NVML, as on Jetson, it knows nothing."""

import contextlib
import functools
import time
from typing import Any

# Bits of nvmlClocksEventReasons.
_THROTTLES = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "a power brake"}
_POWER_CAP = 0x04
_IDLE_PERCENT = 5
# Utilization is averaged over up to a second, and that second may hold our own work.
_SETTLE_SECONDS = 1.5


@functools.cache
def _nvml() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:
        return None
    return pynvml


def _ask(function: str, uuid: str | None = None, *arguments: Any) -> Any:
    if nvml := _nvml():
        with contextlib.suppress(nvml.NVMLError, AttributeError):
            handle = [_handle(nvml, uuid)] if uuid else []
            return getattr(nvml, function)(*handle, *arguments)
    return None


def _handle(nvml: Any, uuid: str) -> Any:
    try:
        return nvml.nvmlDeviceGetHandleByUUID(uuid)
    except nvml.NVMLError:
        # CUDA does not say that a UUID is a MIG instance's. Clocks and power belong to the whole GPU.
        instance = nvml.nvmlDeviceGetHandleByUUID(uuid.replace("GPU-", "MIG-"))
        return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)


def versions() -> dict[str, str]:
    cuda = _ask("nvmlSystemGetCudaDriverVersion")
    found = {"driver": _ask("nvmlSystemGetDriverVersion"), "cuda": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}"}
    return {name: str(version) for name, version in found.items() if version}


def gpu_count() -> int:
    return int(_ask("nvmlDeviceGetCount") or 0)


def _clock_events(uuid: str) -> int:
    reasons = _ask("nvmlDeviceGetCurrentClocksEventReasons", uuid)
    if reasons is None:  # Drivers before 535 have only the older name, which CUDA 14 drops.
        reasons = _ask("nvmlDeviceGetCurrentClocksThrottleReasons", uuid)
    return int(reasons or 0)


def clock_mhz(uuid: str) -> int | None:
    """Gives None at the power limit, where it is the engine's own load that sets the clock."""
    if _clock_events(uuid) & _POWER_CAP:
        return None
    clock: int | None = _ask("nvmlDeviceGetClockInfo", uuid, 1)  # The multiprocessors' clock.
    return clock


def power_limit_w(uuid: str) -> int | None:
    milliwatts = _ask("nvmlDeviceGetEnforcedPowerLimit", uuid)
    return milliwatts // 1000 if milliwatts else None


def throttling(uuid: str) -> str | None:
    reasons = _clock_events(uuid)
    return next((f"the GPU is throttled by {why}" for bit, why in _THROTTLES.items() if reasons & bit), None)


def other_work(uuid: str, quiet_seconds: float = 0.0) -> str | None:
    """Call it while idle. A process that works in bursts shows only to a wait for `quiet_seconds` on end."""
    start = last_busy = time.monotonic()
    while rates := _ask("nvmlDeviceGetUtilizationRates", uuid):
        now = time.monotonic()
        if rates.gpu > _IDLE_PERCENT:
            if now >= start + _SETTLE_SECONDS:
                return f"another process keeps the GPU {rates.gpu}% busy"
            last_busy = now
        elif now >= last_busy + quiet_seconds:
            break
        time.sleep(0.05)
    return None
