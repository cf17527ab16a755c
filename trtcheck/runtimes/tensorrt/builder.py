"""Building a plan from an ONNX file."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtcheck.core import Bounds, LoadError
from trtcheck.runtimes.device import open_gpu
from trtcheck.runtimes.tensorrt import flags as trtexec_flags
from trtcheck.runtimes.tensorrt.library import library, load_plugin


def has_precision_flags() -> bool:
    """TensorRT 10 can lower a float32 graph by itself. TensorRT 11 and RTX take the precision from the file."""
    return not library().is_rtx and hasattr(library().trt.BuilderFlag, "FP16")  # RTX 1.4 lists the flag and refuses it.


def refused_flags(flags: Mapping[str, str]) -> list[str]:
    builder = _builder()
    return trtexec_flags.apply(builder.create_builder_config(), flags)


def build_plan(
    onnx: Path,
    profiles: Sequence[Mapping[str, Bounds]] = (),
    *,
    lowered_to: Collection[str] = (),
    flags: Mapping[str, str] | None = None,
    layouts: Mapping[str, Sequence[str]] | None = None,
    plugins: Iterable[str] = (),
    unfuse: Collection[str] = (),
    as_twin: bool = False,
) -> bytes:
    """`lowered_to` are precisions for TensorRT 10 to choose from. With none, the graph's own types hold.

    `flags` are trtexec's, and those that are refused are left out. No layer is fused across a tensor in `unfuse`.
    A twin can hand out the tensors between its layers.
    """
    found = library()
    trt = found.trt
    for plugin in plugins:
        load_plugin(plugin)
    with found.explained():
        builder = _builder()
        typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(0 if lowered_to else typed)
        parser = trt.OnnxParser(network, found.logger)  # It owns the weights until the build ends.
        if not parser.parse_from_file(str(onnx)):
            reason = str(parser.get_error(0)).strip() if parser.num_errors else "the parser gave no reason"
            raise LoadError(f"{onnx}: {found.version} could not build this model: {reason}")
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        for tensor in (*inputs, *map(network.get_output, range(network.num_outputs))):
            if names := (layouts or {}).get(tensor.name):
                tensor.allowed_formats = sum(1 << int(getattr(trt.TensorFormat, name)) for name in set(names))
        config = builder.create_builder_config()
        for bounds in profiles:
            config.add_optimization_profile(_profile(builder, inputs, bounds, onnx))
        for precision in lowered_to:
            config.set_flag(getattr(trt.BuilderFlag, precision.upper()))
        trtexec_flags.apply(config, flags or {})
        _mark_tensors(network, unfuse, onnx)
        if as_twin:
            _show_layers(network, config)
        if found.is_rtx:  # Its default targets leave out the data-centre cards. With no GPU they have to do.
            with suppress(LoadError):
                open_gpu()
                config.num_compute_capabilities = 1
                config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise LoadError(f"{onnx}: {found.version} could not build this model.")
        return bytes(plan)


def _mark_tensors(network: Any, names: Collection[str], onnx: Path) -> None:
    """A debug tensor has to exist in memory, and unlike an output it leaves the engine's signature as it is."""
    layers = map(network.get_layer, range(network.num_layers)) if names else ()
    results = (layer.get_output(slot) for layer in layers for slot in range(layer.num_outputs))
    tensors = {tensor.name: tensor for tensor in results if tensor}
    for name in names:
        if not (name in tensors and network.mark_debug(tensors[name])):
            raise LoadError(f"{onnx}: TensorRT cannot keep {name!r} apart. Take that out of `build.unfuse`.")


def _show_layers(network: Any, config: Any) -> None:
    found = library()
    mark = getattr(network, "mark_unfused_tensors_as_debug_tensors", None)
    if not (mark and mark()):
        raise LoadError(
            f"{found.version} cannot hand out the tensors between its layers. "
            "That takes a later one, whose trtexec has --markUnfusedTensorsAsDebugTensors."
        )
    config.profiling_verbosity = found.trt.ProfilingVerbosity.DETAILED  # The inspector then names each layer's nodes.


def _builder() -> Any:
    found = library()
    try:
        return found.trt.Builder(found.logger)
    except (TypeError, RuntimeError) as error:  # The bindings raise these when TensorRT returns no builder.
        raise LoadError(f"{found.version} cannot start its builder ({error}). Check the GPU and its driver.") from None


def _profile(builder: Any, inputs: Sequence[Any], bounds: Mapping[str, Bounds], onnx: Path) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in inputs:
        if limits := bounds.get(tensor.name):
            set_bounds = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
            try:
                set_bounds(tensor.name, limits.min, limits.opt, limits.max)
            except (RuntimeError, ValueError):
                raise LoadError(
                    f"{onnx}: TensorRT refuses the bounds {limits} for {tensor.name!r}. Correct them."
                ) from None
    return profile
