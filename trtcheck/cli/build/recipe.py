"""The settings that an engine was shipped with, each with where it came from."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from trtcheck.cli.build.old import OldEngine
from trtcheck.cli.build.wanted import Source, Wanted, wanted_for
from trtcheck.config import trtexec
from trtcheck.config.profiles import declared_profiles
from trtcheck.config.settings import Target
from trtcheck.config.trtexec import Command
from trtcheck.core import DTYPES, WIDE_INTEGERS, ConfigError, Profile, counted, dtypes, nearby, suggest
from trtcheck.graph import model as models
from trtcheck.graph.values import name_of
from trtcheck.runtimes.tensorrt import flags as trtexec_flags
from trtcheck.runtimes.tensorrt.layout import LAYOUTS

CONFIGURATION = "the configuration"
_PLUGINS = ("--plugins", "--staticPlugins", "--dynamicPlugins")
_PER_LAYER = ("--layerPrecisions", "--layerOutputTypes")
_FORMATS = ("--inputIOFormats", "--outputIOFormats")
_LOWERING = ("--fp16", "--bf16", "--int8", "--best")
_READ_ELSEWHERE = {
    *("--minShapes", "--optShapes", "--maxShapes", "--shapes", "--profile"),
    *(*_LOWERING, "--fp8", "--int4", "--stronglyTyped", "--precisionConstraints"),
    *("--calib", "--calibProfile", "--minShapesCalib", "--optShapesCalib", "--maxShapesCalib"),
    *(*_PLUGINS, *_PER_LAYER, *_FORMATS),
}
_WHY_NOT = {"--timingCacheFile": "a timing cache does not outlive its version of TensorRT"}
_EDGE_TYPES = ("float32", "float16", "bfloat16")


@dataclass(kw_only=True)
class Recipe:
    source: Source
    precision: Wanted
    profiles: tuple[Profile, ...] = ()
    flags: dict[str, str] = field(default_factory=dict)
    """Those of trtexec that set the builder."""
    dtypes: dict[str, str] = field(default_factory=dict)
    """Of the inputs and outputs that had another than the ONNX file gives them."""
    layouts: dict[str, list[str]] = field(default_factory=dict)
    keep_float32: list[str] = field(default_factory=list)
    calibration_cache: Path | None = None
    settings: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For people to read: by name, the value and its origin."""
    notes: list[str] = field(default_factory=list)

    def refuse(self, flag: str, value: str, why: str) -> None:
        self.notes.append(f"Not honoured: {trtexec_flags.spelt(flag, value)}, since {why}.")


def with_its_command(target: Target, shared: Path | None = None) -> tuple[Target, Command | None]:
    """The command and its plugins become settings, so that the new folder has them and --untrusted sees them."""
    if not (command := trtexec.command_of(target, None if target.is_candidate else shared)):
        return target, None
    build = replace(target.settings.build, trtexec=command.line)
    if target.is_candidate:  # Nothing builds it, but the new folder will not have the log.
        return replace(target, settings=replace(target.settings, build=build)), None
    settings, known = target.settings, {Path(plugin).name for plugin in target.settings.plugins}
    named = [text for text in command.values(*_PLUGINS) if trtexec.as_path(text).name not in known]
    plugins = (*settings.plugins, *(str(_found(text, command, target) or text) for text in named))
    return replace(target, settings=replace(settings, plugins=plugins, build=build)), command


def _found(text: str, command: Command, target: Target) -> Path | None:
    """The command may have run in another folder, or on another machine."""
    path, folders = trtexec.as_path(text), (command.folder, target.engine.parent, target.folder)
    places = (folder / part for part in (path, path.name) for folder in folders)
    return next((place for place in places if place.is_file()), None)


def recipe_for(target: Target, command: Command | None, old: OldEngine) -> Recipe:
    path, origin, notes = _source_of(target, command)
    wanted = wanted_for(target, source := Source(path), command, old)
    is_outdated = (
        not wanted.fits(source)
        or wanted.quantized != source.quantized
        or (source.quantized and target.settings.build.keep_float32)
    )
    if source.is_converted and is_outdated and target.onnx and not target.is_candidate:
        path, origin = target.onnx, f"the reference, since {path.name} was converted with other settings"
        wanted = wanted_for(target, source := Source(path), command, old)
    if not wanted.fits(source):
        own = wanted.within(source)
        notes.append(f"Not honoured: {wanted} from {wanted.origin}, since {nearby(path)} is {own} already.")
        wanted = own
    recipe = Recipe(source=source, precision=wanted, notes=notes)
    recipe.settings = {"source": (nearby(path), origin), "precision": (str(recipe.precision), recipe.precision.origin)}
    if recipe.precision.is_guess and not target.settings.build.command:
        recipe.notes.append(
            f"The precision is a guess: {recipe.precision}, from {recipe.precision.origin}. "
            f"If the old engine had another, set `precision` under {target.where()}."
        )
    _add_profiles(recipe, target, command, old)
    _add_what_the_plan_reveals(recipe, old)
    if command:
        _add_defaults(recipe, command, target)
        _add_flags(recipe, command)
        _add_formats(recipe, command)
        _add_calibration(recipe, command, target)
    _add_kept_nodes(recipe, target, command)
    if recipe.precision.float32 == "fp32":
        recipe.flags["--noTF32"] = ""
    for plugin in target.settings.plugins:
        if Path(plugin).parent.name and not Path(plugin).exists():
            recipe.notes.append(f"The plugin {plugin} is not here. Put it beside the engine, or name it in `plugins`.")
        is_logged = command and any(
            trtexec.as_path(text).name == Path(plugin).name for text in command.values(*_PLUGINS)
        )
        recipe.settings[f"plugin {nearby(Path(plugin))}"] = (
            "",
            command.origin if command and is_logged else CONFIGURATION,
        )
    return recipe


def _source_of(target: Target, command: Command | None) -> tuple[Path, str, list[str]]:
    if target.is_candidate or target.settings.build_from:
        return target.engine if target.is_candidate else Path(str(target.settings.build_from)), CONFIGURATION, []
    notes = []
    for text in command.values("--onnx") if command else ():
        assert command
        if "$" in text or (target.onnx and trtexec.as_path(text).name == target.onnx.name):
            break
        if path := _found(text, command, target):
            return path, command.origin, []
        notes.append(
            f"{command.origin} built it from {text}, which is not here. If it differs, name it as `build_from`."
        )
    if not target.onnx:
        unnamed = f"There is no ONNX file to build it from. Set `onnx` or `build_from` under {target.where()}."
        raise ConfigError(target.no_reference if target.settings.reference is None else unnamed)
    return target.onnx, CONFIGURATION if target.settings.onnx else "the file's name", notes


def _add_profiles(recipe: Recipe, target: Target, command: Command | None, old: OldEngine) -> None:
    signature, where = recipe.source.signature, target.where("profiles")
    given, origin = target.settings.profiles, CONFIGURATION
    if not given and command:
        given, origin = command.profiles(list(signature.inputs)), command.origin
        where = origin if given else where
    if not given:
        given, origin = old.profiles, old.origin if old.profiles else "the ONNX"
    recipe.profiles, assumed = declared_profiles(signature, given, where)
    if assumed and target.settings.build.command:
        recipe.profiles = ()
    elif assumed and not target.is_candidate:
        raise ConfigError(
            f"{where} is not set, there is no golden, and the old plan does not load. "
            "Set it, name the build's log as `build.trtexec`, or pass the folder of the goldens as --golden-dir."
        )
    recipe.settings |= {f"profile {profile.index}": (profile.key, origin) for profile in recipe.profiles}


def _add_what_the_plan_reveals(recipe: Recipe, old: OldEngine) -> None:
    for name, dtype in old.dtypes.items():
        _set_dtype(recipe, name, dtype, old.origin)
    facts, origin = old.facts
    if facts:
        recipe.flags |= facts.flags
        recipe.settings |= {flag: (value, origin) for flag, value in facts.flags.items()}
        recipe.layouts |= {name: [layout] for name, layout in facts.layouts.items()}
        recipe.settings |= {f"layout of {name}": (layout, origin) for name, layout in facts.layouts.items()}


def _set_dtype(recipe: Recipe, name: str, dtype: str, origin: str) -> bool:
    """Whether it can have that one. A cast needs no scale only between floats, or between wide integers."""
    specs = {**recipe.source.signature.inputs, **recipe.source.signature.outputs}
    if name not in specs or specs[name].dtype == dtype:
        return True
    if not any({specs[name].dtype, dtype} <= set(kinds) for kinds in (_EDGE_TYPES, WIDE_INTEGERS)):
        return False
    recipe.dtypes[name], recipe.settings[f"type of {name}"] = dtype, (dtype, origin)
    return True


def _add_defaults(recipe: Recipe, command: Command, target: Target) -> None:
    """A few flags by themselves are for an engine that trtexec never built."""
    if "--onnx" in command and not target.settings.build.command:
        for flag, value in trtexec_flags.DEFAULTS.items():
            recipe.flags[flag], recipe.settings[flag] = value, (value, "trtexec's default")


def _add_flags(recipe: Recipe, command: Command) -> None:
    for flag, value in command.flags:
        if (flag, value) == ("--sparsity", "force"):
            recipe.refuse(flag, value, "it would prune the weights; prune the ONNX file, and use --sparsity=enable")
        elif flag in _PER_LAYER and not _is_constrained(command):
            recipe.refuse(flag, value, "it has no effect without --precisionConstraints")
        elif flag in ("--fp8", "--int4") and not recipe.source.quantized and not recipe.precision.quantized:
            recipe.refuse(flag, value, "it has no effect without Q/DQ nodes")
        elif flag in _LOWERING and "--stronglyTyped" in command:
            recipe.refuse(flag, value, "it has no effect with --stronglyTyped")
        elif flag in trtexec_flags.SETTERS:
            recipe.flags[flag], recipe.settings[flag] = value, (value, command.origin)
        elif flag not in _READ_ELSEWHERE and not trtexec_flags.is_of_the_run(flag):
            recipe.refuse(flag, value, _WHY_NOT.get(flag, "trtcheck cannot set it; your own `build.command` can"))
    had = {recipe.precision.half, recipe.precision.quantized, "int8" if recipe.source.quantized else None}
    for name in sorted(command.precisions - had):
        recipe.refuse(f"--{name}", "", f"the precision is {recipe.precision}, from {recipe.precision.origin}")


def _add_formats(recipe: Recipe, command: Command) -> None:
    """One entry stands for all. TensorRT 11's have no type."""
    signature = recipe.source.signature
    for flag, names in zip(_FORMATS, (signature.inputs, signature.outputs), strict=True):
        for text in command.values(flag):
            entries = text.split(",")
            if len(entries) not in (1, len(names)):
                raise ConfigError(
                    f"{command.origin}: {flag} has {len(entries)} entries for {counted(len(names), 'tensor')} in "
                    f"{nearby(recipe.source.path)}. Name the file that it was built from as `build_from`."
                )
            for name, entry in zip(names, entries * len(names), strict=False):
                kind, _, formats = entry.rpartition(":")
                layouts = [trtexec_flags.LAYOUT_NAMES.get(word, word.upper()) for word in formats.split("+")]
                row = dtypes.find("precision", kind) or DTYPES.get(kind)
                if kind and not (row and _set_dtype(recipe, name, row.name, command.origin)):
                    recipe.refuse(flag, entry, f"{name!r} cannot be cast to {kind} without a scale")
                elif not set(layouts) <= LAYOUTS.keys():
                    recipe.refuse(flag, entry, f"trtcheck cannot pass {name!r} in that layout")
                elif layouts != ["LINEAR"]:
                    recipe.layouts[name] = layouts
                    recipe.settings[f"layout of {name}"] = (" or ".join(layouts), command.origin)


def _add_calibration(recipe: Recipe, command: Command, target: Target) -> None:
    for text in command.values("--calib") if recipe.precision.quantized and not recipe.source.quantized else ():
        recipe.calibration_cache = _found(text, command, target)
        if not recipe.calibration_cache:
            recipe.refuse("--calib", text, "that file is not here")


def _add_kept_nodes(recipe: Recipe, target: Target, command: Command | None) -> None:
    nodes, kept, origins = recipe.source.nodes, set(), []
    for pattern in target.settings.build.keep_float32:
        kept |= set(found := trtexec.matching(pattern, nodes))
        origins.append(CONFIGURATION)
        # A converter fuses some nodes of the original into one.
        if not found and not (target.onnx and trtexec.matching(pattern, _nodes_of(target.onnx))):
            raise ConfigError(
                f"{target.where('build', 'keep_float32')}: {nearby(recipe.source.path)} has no node {pattern!r}. "
                f"{suggest(pattern, nodes)}"
            )
    if command and _is_constrained(command):
        for flag in _PER_LAYER:
            for text in command.values(flag):
                kept |= _float32_layers(recipe, flag, command.pairs(flag, text))
                origins.append(command.origin)
    if kept and (recipe.precision.half or recipe.precision.quantized):
        recipe.keep_float32 = [name for name in nodes if name in kept]
        shown = ", ".join(recipe.keep_float32[:4]) + (f" and {len(kept) - 4} more" if len(kept) > 4 else "")
        recipe.settings["in float32"] = (shown, " and ".join(dict.fromkeys(origins)))


def _is_constrained(command: Command) -> bool:
    return bool({"obey", "prefer"}.intersection(command.values("--precisionConstraints")))


def _float32_layers(recipe: Recipe, flag: str, types: dict[str, str]) -> set[str]:
    """A name overrides a pattern, and a pattern the bare star."""
    chosen: dict[str, str] = {}
    for pattern, kind in sorted(types.items(), key=lambda pair: (pair[0] != "*", "*" not in pair[0])):
        names = trtexec.matching(pattern, recipe.source.nodes)
        chosen |= dict.fromkeys(names, kind)
        if not names:
            recipe.refuse(flag, f"{pattern}:{kind}", "no ONNX node has that name")
        elif not set(kind.split("+")) <= {"fp32", recipe.precision.half, recipe.precision.quantized}:
            recipe.refuse(flag, f"{pattern}:{kind}", "only float32 can be set for a node")
    return {name for name, kind in chosen.items() if "fp32" in kind}


def _nodes_of(path: Path) -> list[str]:
    return list(map(name_of, models.read(path).graph))
