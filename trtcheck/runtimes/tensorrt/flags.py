"""trtexec's flags, as settings of the builder. They are also how a plan's settings are stored and shown."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from trtcheck.runtimes.tensorrt.library import library

Setter = Callable[[Any, Any, str], object]
"""It takes TensorRT's module, the builder's configuration and the flag's value. False means refused."""

# They bear on trtexec's own run or output, and not on the engine.
_OF_THE_RUN = re.compile(
    "--(dump|export|saveAllDebug|saveDebug|load|accuracy|time[DR]).*|--(onnx|saveEngine|device|streams|infStreams"
    "|iterations|duration|warmUp|sleepTime|idleTime|exposeDMA|(no|include)DataTransfers|useManagedMemory"
    "|(use|no)(SpinWait|CudaGraph)|threads|separateProfileRun|persistentCacheRatio|useProfile|allocationStrategy"
    "|weightStreamingBudget|avgRuns|verbose|percentile|skipInference|buildOnly|explicitBatch|monitorMemory|[ar]tol"
    "|tempdir|useGpu|runtimeCacheFile)"
)
# It takes them, and then cannot build.
_NOT_IN_RTX = ("--versionCompatible", "--vc", "--useDLACore")
DEFAULTS = {"--avgTiming": "8"}
"""trtexec sets these unasked, where TensorRT's own default is another."""
LAYOUT_NAMES = {"chw": "LINEAR"}
"""trtexec's other names are TensorRT's in lower case."""
_POOLS = {
    "workspace": "WORKSPACE",
    "dlaSRAM": "DLA_MANAGED_SRAM",
    "dlaLocalDRAM": "DLA_LOCAL_DRAM",
    "dlaGlobalDRAM": "DLA_GLOBAL_DRAM",
    "tacticSharedMem": "TACTIC_SHARED_MEMORY",
}
_PREVIEWS = {
    "aliasedPluginIO1003": "ALIASED_PLUGIN_IO_10_03",
    "runtimeActivationResize": "RUNTIME_ACTIVATION_RESIZE_10_10",
}
COMPATIBILITY = {"none": "NONE", "ampere+": "AMPERE_PLUS", "sameComputeCapability": "SAME_COMPUTE_CAPABILITY"}
_VERBOSITY = {
    "layer_names_only": "LAYER_NAMES_ONLY",
    "default": "LAYER_NAMES_ONLY",
    "none": "NONE",
    "detailed": "DETAILED",
    "verbose": "DETAILED",
}


def _flags(*names: str) -> Setter:
    return lambda trt, config, _: [config.set_flag(getattr(trt.BuilderFlag, name)) for name in names]


def _number(attribute: str) -> Setter:
    return lambda _, config, text: setattr(config, attribute, int(text))


def _choice(attribute: str, kind: str, members: Mapping[str, str]) -> Setter:
    lower = {text.lower(): member for text, member in members.items()}
    return lambda trt, config, text: setattr(config, attribute, getattr(getattr(trt, kind), lower[text.lower()]))


def _bytes(text: str, unit: str) -> int:
    ((number, own_unit),) = re.findall(r"^([\d.]+)([BKMG]?)$", text.upper())
    return int(float(number) * 1024 ** "BKMG".index(own_unit or unit))


def _pools(trt: Any, config: Any, text: str) -> None:
    for name, _, amount in (entry.partition(":") for entry in text.split(",")):
        config.set_memory_pool_limit(getattr(trt.MemoryPoolType, _POOLS[name]), _bytes(amount, "M"))


def _switches(text: str) -> list[tuple[str, bool]]:
    return [(entry[1:], {"+": True, "-": False}[entry[:1]]) for entry in text.split(",")]


def _tactics(trt: Any, config: Any, text: str) -> object:
    mask = config.get_tactic_sources()
    for name, is_on in _switches(text.upper().replace("CUBLASLT", "CUBLAS_LT")):
        if is_on:
            mask |= 1 << int(getattr(trt.TacticSource, name))
        elif hasattr(trt.TacticSource, name):  # One that is gone is off.
            mask &= ~(1 << int(getattr(trt.TacticSource, name)))
    return config.set_tactic_sources(mask)


def _previews(trt: Any, config: Any, text: str) -> None:
    for name, is_on in _switches(text):
        config.set_preview_feature(getattr(trt.PreviewFeature, _PREVIEWS[name]), is_on)


def _sparsity(trt: Any, config: Any, text: str) -> None:
    if {"enable": True, "disable": False}[text]:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)


def _dla(trt: Any, config: Any, text: str) -> None:
    config.default_device_type, config.DLA_core = trt.DeviceType.DLA, int(text)


SETTERS: dict[str, Setter] = {
    "--builderOptimizationLevel": _number("builder_optimization_level"),
    "--avgTiming": _number("avg_timing_iterations"),
    "--maxAuxStreams": _number("max_aux_streams"),
    "--maxTactics": _number("max_num_tactics"),
    "--l2LimitForTiling": lambda _, config, text: setattr(config, "l2_limit_for_tiling", _bytes(text, "B")),
    "--tilingOptimizationLevel": _choice(
        "tiling_optimization_level",
        "TilingOptimizationLevel",
        {"0": "NONE", "1": "FAST", "2": "MODERATE", "3": "FULL"},
    ),
    "--memPoolSize": _pools,
    "--workspace": lambda trt, config, text: _pools(trt, config, f"workspace:{text}"),
    "--sparsity": _sparsity,
    "--tacticSources": _tactics,
    "--preview": _previews,
    "--profilingVerbosity": _choice("profiling_verbosity", "ProfilingVerbosity", _VERBOSITY),
    "--hardwareCompatibilityLevel": _choice(
        "hardware_compatibility_level", "HardwareCompatibilityLevel", COMPATIBILITY
    ),
    "--runtimePlatform": _choice(
        "runtime_platform", "RuntimePlatform", {"SameAsBuild": "SAME_AS_BUILD", "WindowsAMD64": "WINDOWS_AMD64"}
    ),
    "--useDLACore": _dla,
    "--noTF32": lambda trt, config, _: config.clear_flag(trt.BuilderFlag.TF32),
    "--versionCompatible": _flags("VERSION_COMPATIBLE"),
    "--vc": _flags("VERSION_COMPATIBLE"),
    "--excludeLeanRuntime": _flags("EXCLUDE_LEAN_RUNTIME"),
    "--refit": _flags("REFIT"),
    "--stripWeights": _flags("STRIP_PLAN"),
    "--weightless": _flags("STRIP_PLAN"),
    "--stripAllWeights": _flags("STRIP_PLAN", "REFIT"),
    "--allowWeightStreaming": _flags("WEIGHT_STREAMING"),
    "--allowGPUFallback": _flags("GPU_FALLBACK"),
    "--directIO": _flags("DIRECT_IO"),
    "--distributiveIndependence": _flags("DISTRIBUTIVE_INDEPENDENCE"),
    "--noBuilderCache": _flags("DISABLE_TIMING_CACHE"),
    "--noCompilationCache": _flags("DISABLE_COMPILATION_CACHE"),
}


def is_of_the_run(flag: str) -> bool:
    return bool(_OF_THE_RUN.fullmatch(flag))


def spelt(flag: str, value: str) -> str:
    return f"{flag}={value}" if value else flag


def apply(config: Any, flags: Mapping[str, str]) -> list[str]:
    """Gives the flags that this TensorRT does not have, or not with that value. Of some it tells only its log."""
    found = library()
    refused = []
    for flag in (flag for flag in SETTERS if flag in flags):  # They go in this order, since one may need another.
        start = found.log_position()
        is_refused = found.is_rtx and flag in _NOT_IN_RTX
        try:
            is_refused = is_refused or SETTERS[flag](found.trt, config, flags[flag]) is False
        except (AttributeError, KeyError, TypeError, ValueError):
            is_refused = True
        if is_refused or found.logged_since(start):
            refused.append(flag)
    return refused
