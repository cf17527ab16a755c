"""Building a plan from an ONNX file, through Polygraphy."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trtcheck.core import Bounds
from trtcheck.core.errors import LoadError
from trtcheck.core.extensions import hidden
from trtcheck.devices import open_gpu
from trtcheck.runtimes.tensorrt.library import library


def polygraphy_backend() -> Any:
    """Polygraphy's TensorRT backend, pointed at the TensorRT in use and logging to our logger."""
    found = library()
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(found.is_rtx))
    from polygraphy import config
    from polygraphy.logger import G_LOGGER

    config.USE_TENSORRT_RTX = found.is_rtx
    G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1
    from polygraphy.backend import trt as backend
    from polygraphy.backend.trt import util

    util.TRT_LOGGER = found.logger
    return backend


def build_plan(
    onnx: Path,
    profiles: Sequence[Mapping[str, Bounds]] = (),
    *,
    flag: str | None = None,
    tf32: bool = True,
    plugins: Iterable[str] = (),
) -> bytes:
    """`flag` is "fp16" or "bf16" to lower a float32 graph; otherwise the graph's own types hold."""
    found = library()
    if flag and not hasattr(found.trt.BuilderFlag, flag.upper()):
        raise LoadError(
            f"{onnx}: {found.version} takes its precision from the ONNX file and has no {flag} flag. "
            f"Convert the model to {flag} and name that file as `build_from` in trtcheck.toml."
        )
    for plugin in plugins:
        found.load_plugin(plugin)
    backend = polygraphy_backend()
    from polygraphy.exception import PolygraphyException

    with found.explained(), hidden("torch"):  # Polygraphy imports it wherever it is installed.
        try:
            builder, network, parser = backend.network_from_onnx_path(str(onnx), strongly_typed=not flag)
            config = builder_config(builder, network, profiles, tf32=tf32, **({flag: True} if flag else {}))
            return bytes(backend.engine_bytes_from_network((builder, network, parser), config))
        except (PolygraphyException, RuntimeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise LoadError(f"{onnx}: {found.version} could not build this model: {reason}") from None


def builder_config(builder: Any, network: Any, profiles: Sequence[Mapping[str, Bounds]], **flags: Any) -> Any:
    backend = polygraphy_backend()
    wanted = []
    for bounds in profiles or [{}]:
        wanted.append(backend.Profile())
        for name, limits in bounds.items():
            wanted[-1].add(name, limits.min, limits.opt, limits.max)
    if not library().is_rtx:
        return backend.create_config(builder, network, profiles=wanted, **flags)
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

    # Without a GPU, RTX builds for its default targets, which leave out the data-centre cards.
    config = CreateConfigRTX(profiles=wanted, use_gpu=_has_gpu())(builder, network)
    if not flags["tf32"]:
        config.clear_flag(library().trt.BuilderFlag.TF32)
    return config


def _has_gpu() -> bool:
    try:
        open_gpu()
    except LoadError:
        return False
    return True
