"""Another engine as the reference."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtcheck.config.settings import Settings
from trtcheck.core import (
    DTYPES,
    HALVES,
    Array,
    InputError,
    LoadError,
    Profile,
    RunError,
    Tensors,
    nearby,
    sizes_of,
    tightest,
)
from trtcheck.core.precision import from_file_name
from trtcheck.references.opaque import OpaqueReference
from trtcheck.runtimes.protocols import Context
from trtcheck.runtimes.tensorrt.engine import EngineWithoutTorch


class PlanReference(OpaqueReference):
    def __init__(self, path: Path, settings: Settings, like: Profile) -> None:
        super().__init__(path, settings, like)
        # Kernels that are swapped in later would make it change from one call to the next.
        self._engine = engine = EngineWithoutTorch(
            path, plugins=settings.plugins, allow_host_code=settings.allow_host_code, kernel_specialization="none"
        )
        self._context: Context | None = None
        own, ours = engine.signature, like.signature
        if own.inputs.keys() != ours.inputs.keys():
            raise LoadError(
                f"{path} takes {', '.join(own.inputs)}, but the engine takes {', '.join(ours.inputs)}. "
                "Name a build of the same network."
            )
        self.runtime = f"another engine, on {engine.runtime}"
        edges = {DTYPES[spec.dtype].precision for spec in (*own.inputs.values(), *own.outputs.values())} & set(HALVES)
        # The tolerance has to cover the coarser of the two.
        precisions = engine.arithmetic().precisions | set(filter(None, (*edges, from_file_name(path))))
        self.arithmetic = replace(self.arithmetic, precisions=precisions)
        ranges = {}
        for name, bounds in like.bounds.items():
            every = [profile.bounds[name] for profile in engine.profiles]
            if len(every[0].min) == len(bounds.min):
                for axis in range(len(bounds.min)):
                    low, high = min(each.min[axis] for each in every), max(each.max[axis] for each in every)
                    ranges[name, axis] = range(low, high + 1)
        self.ranges = ranges

    def compute(self, inputs: dict[str, Array]) -> Mapping[str, Any]:
        engine = self._engine
        try:
            profile = tightest(engine.profiles, sizes_of(engine.signature, inputs))
            context = self._context = self._context or engine.context(profile, cache="shared")
            context.set_profile(profile)
            return context.run(inputs, cast=True)
        except (InputError, RunError) as error:
            assert engine.gpu
            engine.gpu.require_sound()
            raise RunError(f"{nearby(self.path)}: {error.summary}", *error.details) from None

    def run_again(self, inputs: Tensors) -> Tensors:
        """On a fresh context, since this engine too may have a fault that depends on earlier calls."""
        context, self._context = self._context, None
        if context:
            context.close()
        return self.run(inputs)

    def close(self) -> None:
        self._engine.close()
