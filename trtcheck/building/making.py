"""Making a plan from a recipe: the conversion, if it needs one, and then the builder or the user's command."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from trtcheck.building import modelopt
from trtcheck.building.old import Setting
from trtcheck.building.programs import run_program
from trtcheck.building.recipe import OR, Recipe
from trtcheck.building.wanted import CONVERTED, Source
from trtcheck.core import Bounds, ConfigError, LoadError, TrtcheckError, files
from trtcheck.graph import model as models
from trtcheck.graph import protobuf, retype
from trtcheck.runtimes.tensorrt import builder
from trtcheck.runtimes.tensorrt.library import library
from trtcheck.session.stages import BUILDING, announce

T = TypeVar("T")


def _ask(recipe: Recipe, function: Callable[[], T]) -> T:
    """Calls TensorRT in the worker, since a builder can crash too."""
    answer: T = recipe.old.worker.request(recipe.source.path, _as_builder, function)
    return answer


def _as_builder(function: Callable[[], T]) -> T:
    announce(BUILDING)
    return function()


def _version() -> str:
    return library().version


def _why_convert(recipe: Recipe) -> str | None:
    """Says why Model Optimizer is needed, if it is."""
    build = recipe.build
    if build.command and not build.convert:
        return None
    if recipe.lacks_quantizers:
        return f"{recipe.source} has no Q/DQ nodes"
    if not recipe.lacks_half:
        return None
    if build.convert or recipe.keep_float32 or recipe.target.is_candidate:
        return f"{recipe.source} is float32, and is to get {recipe.precision.half} types"
    if _ask(recipe, builder.has_precision_flags):
        return None
    return f"{recipe.source} is float32, and {_ask(recipe, _version)} has no {recipe.precision.half} flag"


def explain(recipe: Recipe, *, may_lack_tensorrt: bool) -> None:
    """Tells the recipe what builds it and what converts it, and notes the settings that those do not honour."""
    build = recipe.build
    if build.command:
        for flag, setting in list(recipe.flags.items()):
            recipe.refuse(flag, setting.value, "your `build.command` sets the builder, and is not given it")
        if build.unfuse:
            recipe.refuse("unfuse", "", "your `build.command` makes the network")
    elif not recipe.target.is_candidate:
        flags = recipe.builder_flags
        try:
            refused = _ask(recipe, functools.partial(builder.refused_flags, flags))
        except TrtcheckError as error:
            if not may_lack_tensorrt:
                raise
            recipe.notes.append(f"TensorRT was not asked whether it takes these settings: {error.summary}")
            if recipe.lacks_half and not (recipe.lacks_quantizers or build.convert or recipe.keep_float32):
                how = f"a flag in TensorRT 10, or else Model Optimizer, calibrated on {modelopt.calibration(recipe)}"
                recipe.conversion = Setting(how, "precision")
                return
        else:
            recipe.builder = _ask(recipe, _version)
            for flag in refused:
                recipe.refuse(flag, flags[flag], f"{recipe.builder} does not take it, or not with that value")
    _explain_conversion(recipe)


def _explain_conversion(recipe: Recipe) -> None:
    if why := _why_convert(recipe):
        data = modelopt.calibration(recipe)
        recipe.conversion = Setting(f"Model Optimizer, calibrated on {data}", why)
        if recipe.lacks_quantizers and not (recipe.calibration_cache or recipe.settings.samples):
            where = recipe.target.where()
            recipe.notes.append(f"It is calibrated on {data}, which are not real. Set `samples` under {where}.")
    elif recipe.lacks_half and recipe.builder:
        recipe.conversion = Setting(f"the builder's {recipe.precision.half} flag", recipe.builder)
    elif recipe.source.is_converted:
        recipe.conversion = Setting("an earlier conversion", "`build_from`; remove that to convert again")
    if recipe.keep_float32 and not why and not recipe.source.half:
        recipe.keep_float32 = []
        recipe.refuse("keep_float32", "", "no conversion gives it half-precision types")
    elif recipe.keep_float32 and recipe.source.quantized:
        recipe.notes.append("keep_float32 leaves the Q/DQ nodes that the file already has.")


def typed(recipe: Recipe, folder: Path, stem: str) -> Path:
    """Gives the file to build from: the source itself, or a new one in the folder if its types have to change."""
    out = folder / f"{stem}{CONVERTED}"
    path = recipe.source.path
    original = recipe.target.onnx
    if why := _why_convert(recipe):
        modelopt.convert(recipe, out, why)
        original = path
        path = out
    if recipe.keep_float32 and (why or recipe.source.half):
        model = protobuf.with_types(models.load(path))
        retype.keep_in_float32(model, set(recipe.keep_float32), models.load(original) if original else None)
        models.save(model, out)
        return out
    return path


def converted(recipe: Recipe, scratch: Path) -> Recipe:
    """Gives the recipe with a source that has the engine's types. A candidate has them already."""
    source = recipe.source.path
    if not recipe.target.is_candidate and (path := typed(recipe, scratch, source.stem)) != source:
        recipe = copy.copy(recipe)
        recipe.source = Source(path)
    return recipe


def plan(recipe: Recipe, path: Path, *, as_twin: bool = False) -> bytes:
    """Builds the whole engine from the file that `typed` has given. The user's command cannot make a twin."""
    with files.temporary_folder() as scratch:
        if recipe.build.command and not as_twin:
            return _by_command(recipe, path, scratch / recipe.target.engine.name)
        if recipe.dtypes:
            model = models.load(path)
            retype.cast_edges(model, {name: setting.value for name, setting in recipe.dtypes.items()})
            path = scratch / path.name
            models.save(model, path)
        layouts = {name: setting.value.split(OR) for name, setting in recipe.layouts.items()}
        return by_builder(recipe, path, recipe.profiles, layouts=layouts, unfuse=recipe.build.unfuse, as_twin=as_twin)


def by_builder(recipe: Recipe, path: Path, profiles: Sequence[Mapping[str, Bounds]], **options: Any) -> bytes:
    """Builds the source or a piece of it, with the flag for half precision unless a conversion has seen to that."""
    by_flag = recipe.lacks_half and not path.name.endswith(CONVERTED)
    build = functools.partial(
        builder.build_plan,
        models.model_files(path)[0],
        profiles,
        lowered_to=[name for name in (recipe.precision.half, recipe.source.quantized) if name and by_flag],
        flags=recipe.builder_flags,
        plugins=recipe.settings.plugins,
        **options,
    )
    return _ask(recipe, build)


def _by_command(recipe: Recipe, onnx: Path, engine: Path) -> bytes:
    target = recipe.target
    words = [word.replace("{engine}", str(engine)).replace("{onnx}", str(onnx)) for word in recipe.build.command]
    where = target.where("build", "command")
    recipe.old.worker.release(target.engine)  # The command may need all of the GPU's memory.
    try:
        code = run_program(words, cwd=target.config.parent if target.config else None).returncode
    except OSError as error:
        raise ConfigError(f"{where}: {words[0]} cannot be run ({error.strerror}). Correct its first word.") from None
    if code or not engine.is_file():
        raise LoadError(f"{where} {f'exited with {code}' if code else 'wrote no {engine}'}. Its output is above.")
    return engine.read_bytes()
