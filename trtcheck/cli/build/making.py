"""From a recipe to a plan: the conversion, if it needs one, and then the builder or the user's command."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtcheck.cli.build import calibrating, modelopt
from trtcheck.cli.build.old import OldEngine
from trtcheck.cli.build.recipe import CONFIGURATION, Recipe
from trtcheck.cli.build.wanted import Source
from trtcheck.cli.programs import run_program
from trtcheck.config.settings import Target
from trtcheck.core import Bounds, ConfigError, LoadError, TrtcheckError, counted, files, nearby
from trtcheck.core.text import command
from trtcheck.graph import model as models
from trtcheck.graph import protobuf, retype
from trtcheck.runtimes.tensorrt import builder
from trtcheck.runtimes.tensorrt.library import is_shared_library, library
from trtcheck.session.stages import BUILDING, announce
from trtcheck.session.worker import Worker


@dataclasses.dataclass(frozen=True)
class Abilities:
    """Of the installed TensorRT, for one recipe."""

    version: str
    has_precision_flags: bool
    refused: list[str]


def _abilities(flags: dict[str, str]) -> Abilities:
    announce(BUILDING)
    return Abilities(library().version, builder.has_precision_flags(), builder.refused_flags(flags))


class Maker:
    """TensorRT works in the worker, since a builder can crash too."""

    def __init__(
        self, target: Target, recipe: Recipe, old: OldEngine, worker: Worker, modelopt_python: Path | None = None
    ) -> None:
        self.target, self.recipe, self._old, self._worker, self._python = target, recipe, old, worker, modelopt_python
        self._build, precision, source = target.settings.build, recipe.precision, recipe.source
        is_float32 = not source.half or (precision.is_forced and source.has_only_float32_products)
        self._lacks_half = bool(precision.half and is_float32 and not source.is_converted)
        self._lacks_codes = bool(precision.quantized and not source.quantized)

    @functools.cached_property
    def _tensorrt(self) -> Abilities:
        found = self._worker.request(self.recipe.source.path, _abilities, self.recipe.flags)
        for flag in found.refused:
            self.recipe.settings.pop(flag, None)
            self.recipe.refuse(
                flag, self.recipe.flags[flag], f"{found.version} does not take it, or not with that value"
            )
        return found

    def why_convert(self, *, by_types: bool = False) -> str | None:
        """None if Model Optimizer is not needed."""
        name = nearby(self.recipe.source.path)
        if not (self._lacks_half or self._lacks_codes) or (self._build.command and not self._build.convert):
            return None
        if self._lacks_codes:
            return f"{name} has no Q/DQ nodes"
        if by_types or self._build.convert or self.recipe.keep_float32 or self.target.is_candidate:
            return f"{name} is float32, and is to get {self.recipe.precision.half} types"
        if self._tensorrt.has_precision_flags:
            return None
        return f"{name} is float32, and {self._tensorrt.version} has no {self.recipe.precision.half} flag"

    def explain(self, *, may_lack_tensorrt: bool = False) -> None:
        """Add to the recipe's settings and notes what only the installed TensorRT can tell."""
        recipe, where = self.recipe, f"calibrated on {self._calibration}"
        if self._build.command:
            recipe.settings["command"] = (command(*self._build.command), CONFIGURATION)
            for flag, value in recipe.flags.items():
                if recipe.settings.pop(flag, None):
                    recipe.refuse(flag, value, "your `build.command` sets the builder, and is not given it")
        try:
            if not (self._build.command or self.target.is_candidate):
                recipe.settings["builder"] = (self._tensorrt.version, "what is installed")
        except TrtcheckError as error:
            if not may_lack_tensorrt:
                raise
            recipe.notes.append(f"TensorRT was not asked whether it takes these settings: {error.summary}")
            if self._lacks_half and not (self._lacks_codes or self._build.convert or recipe.keep_float32):
                recipe.settings["conversion"] = (
                    f"a flag in TensorRT 10, or else Model Optimizer, {where}",
                    "precision",
                )
                return
        self._explain_types(where)

    def _explain_types(self, where: str) -> None:
        recipe = self.recipe
        if why := self.why_convert():
            recipe.settings["conversion"] = (f"Model Optimizer, {where}", why)
            if self._lacks_codes and not recipe.calibration_cache and self._calibration != calibrating.SAMPLES:
                recipe.notes.append(f"It is {where}, which are not real. Set `samples` under {self.target.where()}.")
        elif self._lacks_half and not self._build.command:
            recipe.settings["conversion"] = (f"the builder's {recipe.precision.half} flag", self._tensorrt.version)
        elif recipe.source.is_converted:
            recipe.settings["conversion"] = ("an earlier conversion", "`build_from`; remove that to convert again")
        if recipe.keep_float32 and not why and not recipe.source.half:
            recipe.settings.pop("in float32")
            recipe.refuse("keep_float32", "", "no conversion gives it half-precision types")
        elif recipe.keep_float32 and recipe.source.quantized:
            recipe.notes.append("keep_float32 leaves the Q/DQ nodes that the file already has.")

    @property
    def _calibration(self) -> str:
        cache = self.recipe.calibration_cache
        return nearby(cache) if cache else calibrating.origin_of(self.target, self._old)

    def typed(self, out: Path, *, by_types: bool = False) -> Path:
        """The file to build from: the source itself, or `out` if its types have to change."""
        recipe, path = self.recipe, self.recipe.source.path
        if why := self.why_convert(by_types=by_types):
            python = modelopt.interpreter(self._python, why)
            calls = calibrating.calls_for(self.target, recipe, self._old, self._worker)
            if not calls:
                raise ConfigError(
                    f"There is no valid input to calibrate on. Set `samples` under {self.target.where()}."
                )
            used = modelopt.stackable(calls) if self._lacks_codes else calls
            if len(used) < len(calls) and self._calibration == calibrating.SAMPLES:
                recipe.notes.append(
                    f"Only {len(used)} of {counted(len(calls), 'sample')} share a shape and calibrate it. Pad the rest."
                )
            plugins = list(filter(is_shared_library, self.target.settings.plugins))
            modelopt.convert(python, recipe, used, plugins, path := out)
            self._confirm(Source(out))
        if recipe.keep_float32 and (why or recipe.source.half):
            original = recipe.source.path if why else self.target.onnx
            model = protobuf.with_types(models.load(path))
            retype.keep_in_float32(model, set(recipe.keep_float32), models.load(original) if original else None)
            out.parent.mkdir(parents=True, exist_ok=True)
            models.save(model, path := out)
        return path

    def _confirm(self, converted: Source) -> None:
        """Model Optimizer succeeds although it has changed nothing."""
        name, precision = nearby(self.recipe.source.path), self.recipe.precision
        if self._lacks_codes and not converted.quantized:
            raise ConfigError(
                f"Model Optimizer found nothing in {name} to make {precision.quantized}. "
                f"Set another `precision` under {self.target.where()}."
            )
        if self._lacks_half and not converted.half:
            self.recipe.refuse(str(precision.half), "", f"Model Optimizer left {name} in float32")

    def converted(self, out: Path, *, by_types: bool = False) -> "Maker":
        """One that starts from what `typed` gives. With `by_types`, no flag of the builder may stand in for that."""
        path = self.typed(out, by_types=by_types)
        return self if path == self.recipe.source.path else self._with(source=Source(path))

    def keeping(self, nodes: Sequence[str]) -> "Maker":
        return self._with(keep_float32=[*self.recipe.keep_float32, *nodes])

    def _with(self, **changes: Any) -> "Maker":
        return Maker(self.target, replace(self.recipe, **changes), self._old, self._worker, self._python)

    def plan(self, typed: Path) -> bytes:
        recipe, is_as_given = self.recipe, typed == self.recipe.source.path
        with files.temporary_folder() as scratch:
            if self._build.command:
                return self._by_command(typed, scratch / self.target.engine.name)
            if recipe.dtypes:
                retype.cast_edges(model := models.load(typed), recipe.dtypes)
                models.save(model, typed := scratch / typed.name)
            profiles = [profile.bounds for profile in recipe.profiles]
            return self._built(typed, profiles, by_flag=self._lacks_half and is_as_given, layouts=recipe.layouts)

    def plan_of_piece(self, path: Path, profiles: Sequence[Mapping[str, Bounds]]) -> bytes:
        """`path` was cut from the source."""
        return self._built(path, profiles, by_flag=self._lacks_half, layouts={})

    def _built(
        self, path: Path, profiles: Sequence[Mapping[str, Bounds]], *, by_flag: bool, layouts: Mapping[str, list[str]]
    ) -> bytes:
        recipe = self.recipe
        build = functools.partial(
            _build,
            lowered_to=[name for name in (recipe.precision.half, recipe.source.quantized) if name and by_flag],
            flags=recipe.flags,
            layouts=layouts,
            plugins=self.target.settings.plugins,
        )
        return self._worker.request(recipe.source.path, build, models.model_files(path)[0], profiles)

    def _by_command(self, typed: Path, plan: Path) -> bytes:
        values = {"{onnx}": str(typed), "{engine}": str(plan)}
        words = [re.sub("{onnx}|{engine}", lambda match: values[match[0]], word) for word in self._build.command]
        where, config = self.target.where("build", "command"), self.target.config
        self._worker.release(self.target.engine)  # The command may need all of the GPU's memory.
        try:
            code = run_program(words, cwd=config.parent if config else None).returncode
        except OSError as error:
            raise ConfigError(
                f"{where}: {words[0]} cannot be run ({error.strerror}). Correct its first word."
            ) from None
        if code or not plan.is_file():
            raise LoadError(f"{where} {f'exited with {code}' if code else 'wrote no {engine}'}. Its output is above.")
        return plan.read_bytes()


def _build(*arguments: Any, **options: Any) -> bytes:
    announce(BUILDING)
    return builder.build_plan(*arguments, **options)
