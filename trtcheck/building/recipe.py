"""The settings that an engine was shipped with, each with where it came from."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trtcheck.building.old import OldEngine, Setting
from trtcheck.building.wanted import FILES_TYPES, Source, Wanted, wanted_for
from trtcheck.config import trtexec
from trtcheck.config.profiles import declared_profiles, ranges
from trtcheck.config.settings import Target
from trtcheck.config.trtexec import Command
from trtcheck.core import DTYPES, WIDE_INTEGERS, ConfigError, LoadError, counted, dtypes, nearby, some_of, suggest
from trtcheck.core import command as command_line
from trtcheck.core.specs import show_bounds
from trtcheck.graph import model as models
from trtcheck.graph.values import name_of, signature_of
from trtcheck.judge.precision import CONFIGURATION
from trtcheck.runtimes.tensorrt import flags as trtexec_flags
from trtcheck.runtimes.tensorrt.layout import LAYOUTS
from trtcheck.session.session import Session

OR = " or "
"""It stands between the layouts that a tensor may have."""
_PLUGINS = ("--plugins", "--staticPlugins", "--dynamicPlugins")
_PER_LAYER = ("--layerPrecisions", "--layerOutputTypes")
_FORMATS = ("--inputIOFormats", "--outputIOFormats")
_LOWERING = ("--fp16", "--bf16", "--int8", "--best")
_READ = {
    *("--minShapes", "--optShapes", "--maxShapes", "--shapes", "--profile"),
    *(*_LOWERING, "--fp8", "--int4", "--stronglyTyped", "--precisionConstraints"),
    *("--calib", "--calibProfile", "--minShapesCalib", "--optShapesCalib", "--maxShapesCalib"),
    *(*_PLUGINS, *_PER_LAYER, *_FORMATS, *trtexec_flags.SETTERS),
}
_EDGE_TYPES = ("float32", "float16", "bfloat16")


class Recipe:
    """Holds all that is needed to build one engine again."""

    def __init__(self, target: Target, command: Command, old: OldEngine, modelopt_python: Path | None) -> None:
        self.target = target
        self.settings = target.settings
        self.build = target.settings.build
        self.command = command
        self.old = old
        self.modelopt_python = modelopt_python
        self.notes: list[str] = []
        # `making.explain` sets these two, since they depend on the installed TensorRT.
        self.builder = ""
        self.conversion: Setting | None = None
        self.flags = dict(old.flags)
        """These flags of trtexec set the builder."""
        self.layouts = dict(old.layouts)
        self.dtypes: dict[str, Setting] = {}
        """These inputs and outputs had another type than the ONNX file gives them."""
        self._choose_source()
        self._choose_profiles()
        for name, dtype in old.dtypes.items():
            self._set_dtype(name, dtype, old.origin)
        self._read_flags()
        self._read_formats()
        self.calibration_cache = None
        if self.lacks_quantizers:
            for text in command.values("--calib"):
                self.calibration_cache = _found(text, command, target)
                if not self.calibration_cache:
                    self.refuse("--calib", text, "that file is not here")
        self._choose_kept_nodes()
        for name in self.build.unfuse:
            if name not in self.source.tensors:
                where = target.where("build", "unfuse")
                raise ConfigError(
                    f"{where}: no node of {self.source} makes {name!r}. {suggest(name, self.source.tensors)}"
                )
        for plugin in target.settings.plugins:
            if Path(plugin).parent.name and not Path(plugin).exists():
                self.notes.append(
                    f"The plugin {plugin} is not here. Put it beside the engine, or name it in `plugins`."
                )

    @property
    def lacks_half(self) -> bool:
        """One half-precision node in the source does not stand for a flag or for `convert`."""
        source = self.source
        is_float32 = not source.half or (self._is_half_asked_for and source.has_only_float32_products)
        return bool(self.precision.half and is_float32 and not source.is_converted)

    @property
    def lacks_quantizers(self) -> bool:
        return bool(self.precision.quantized and not self.source.quantized)

    @property
    def builder_flags(self) -> dict[str, str]:
        flags = {flag: setting.value for flag, setting in self.flags.items()}
        if self.precision.float32 == "fp32":
            flags["--noTF32"] = ""
        return flags

    def refuse(self, flag: str, value: str, why: str) -> None:
        self.flags.pop(flag, None)
        self.notes.append(f"Not honoured: {trtexec_flags.spelt(flag, value)}, since {why}.")

    def rows(self) -> Iterator[tuple[str, ...]]:
        """Gives the name, the value and the origin of each setting that is honoured."""
        yield "source", str(self.source), self._source_origin
        yield "precision", str(self.precision), self.precision.origin
        for index, bounds in enumerate(self.profiles):
            yield f"profile {index}", show_bounds(bounds), self.profiles_origin
        for prefix, settings in (("type of ", self.dtypes), ("", self.flags), ("layout of ", self.layouts)):
            for name in settings:
                yield prefix + name, *settings[name]
        if self.keep_float32:
            yield "in float32", some_of(self.keep_float32), self._kept_origin
        if self.build.command:
            yield "command", command_line(*self.build.command), CONFIGURATION
        elif self.build.unfuse:
            yield "not fused across", some_of(self.build.unfuse), CONFIGURATION
        logged = {trtexec.as_path(text).name for text in self.command.values(*_PLUGINS)}
        for plugin in map(Path, self.settings.plugins):
            yield f"plugin {nearby(plugin)}", "", self.command.origin if plugin.name in logged else CONFIGURATION
        if self.builder:
            yield "builder", self.builder, "what is installed"
        if self.conversion:
            yield "conversion", *self.conversion

    def _choose_source(self) -> None:
        """Chooses the ONNX file and the precision, which depend on each other."""
        target = self.target
        path, self._source_origin = self._named_source()
        source = Source(path)
        wanted = wanted_for(target, source, self.command, self.old)
        is_outdated = (
            not wanted.fits(source)
            or wanted.quantized != source.quantized
            or (source.quantized and self.build.keep_float32)
        )
        if source.is_converted and is_outdated and target.onnx and not target.is_candidate:
            self._source_origin = f"the reference, since {path.name} was converted with other settings"
            source = Source(target.onnx)
            wanted = wanted_for(target, source, self.command, self.old)
        self._is_half_asked_for = wanted.half in self.command.precisions or self.build.convert
        if not wanted.fits(source):
            names = {source.half or wanted.half, source.quantized or wanted.quantized, wanted.float32}
            own = Wanted(names, FILES_TYPES)
            self.refuse(f"{wanted} from {wanted.origin}", "", f"{source} is {own} already")
            wanted = own
        if wanted.is_guess and not self.build.command:
            self.notes.append(
                f"The precision is a guess: {wanted}, from {wanted.origin}. "
                f"If the old engine had another, set `precision` under {target.where()}."
            )
        self.source = source
        self.precision = wanted

    def _named_source(self) -> tuple[Path, str]:
        target = self.target
        command = self.command
        if target.is_candidate:
            return target.engine, CONFIGURATION
        if target.settings.build_from:
            return Path(target.settings.build_from), CONFIGURATION
        for text in command.values("--onnx"):
            if "$" in text or (target.onnx and trtexec.as_path(text).name == target.onnx.name):
                break
            if path := _found(text, command, target):
                return path, command.origin
            self.notes.append(
                f"{command.origin} built it from {text}, which is not here. If it differs, name it as `build_from`."
            )
        if not target.onnx:
            unnamed = f"There is no ONNX file to build it from. Set `onnx` or `build_from` under {target.where()}."
            raise ConfigError(target.no_reference if target.settings.reference is None else unnamed)
        return target.onnx, CONFIGURATION if target.settings.onnx else "the file's name"

    def _choose_profiles(self) -> None:
        target = self.target
        signature = self.source.signature
        where = target.where("profiles")
        if given := target.settings.profiles:
            self.profiles_origin = CONFIGURATION
        elif given := self.command.profiles(list(signature.inputs)):
            self.profiles_origin = where = self.command.origin
        else:
            given = ranges([profile.bounds for profile in self.old.profiles])
            self.profiles_origin = self.old.origin if given else "the ONNX"
        profiles, is_assumed = declared_profiles(signature, given, where)
        self.profiles = [profile.bounds for profile in profiles]
        if is_assumed and self.build.command:
            self.profiles = []
        elif is_assumed and not target.is_candidate:
            raise ConfigError(
                f"{where} is not set, there is no golden, and the old plan does not load. "
                "Set it, name the build's log as `build.trtexec`, or pass the folder of the goldens as --golden-dir."
            )

    def _set_dtype(self, name: str, dtype: str, origin: str) -> bool:
        """Tells whether it can have that one. A cast needs no scale only between floats, or between wide integers."""
        signature = self.source.signature
        spec = signature.outputs.get(name) or signature.inputs.get(name)
        if not spec or spec.dtype == dtype:
            return True
        is_castable = any({spec.dtype, dtype}.issubset(kinds) for kinds in (_EDGE_TYPES, WIDE_INTEGERS))
        if is_castable:
            self.dtypes[name] = Setting(dtype, origin)
        return is_castable

    def _read_flags(self) -> None:
        command = self.command
        precision = self.precision
        # A few flags with no --onnx are for an engine that trtexec never built.
        if "--onnx" in command and not self.build.command:
            self.flags |= {flag: Setting(value, "trtexec's default") for flag, value in trtexec_flags.DEFAULTS.items()}
        for flag, value in command.flags:
            if why := self._why_not(flag, value):
                self.refuse(flag, value, why)
            elif flag in trtexec_flags.SETTERS:
                self.flags[flag] = Setting(value, command.origin)
        # With Q/DQ nodes of any type, --int8 only allows what the file has.
        honoured = {precision.half, "int8" if self.source.quantized else precision.quantized}
        for name in sorted(command.precisions - honoured):
            self.refuse(f"--{name}", "", f"the precision is {precision}, from {precision.origin}")

    def _why_not(self, flag: str, value: str) -> str | None:
        if (flag, value) == ("--sparsity", "force"):
            return "it would prune the weights; prune the ONNX file, and use --sparsity=enable"
        if flag in _PER_LAYER and {"obey", "prefer"}.isdisjoint(self.command.values("--precisionConstraints")):
            return "it has no effect without --precisionConstraints"
        if flag in ("--fp8", "--int4") and not self.precision.quantized:
            return "it has no effect without Q/DQ nodes"
        if flag in _LOWERING and "--stronglyTyped" in self.command:
            return "it has no effect with --stronglyTyped"
        if flag == "--timingCacheFile":
            return "a timing cache does not outlive its version of TensorRT"
        if flag in _READ or trtexec_flags.is_of_the_run(flag):
            return None
        return "trtcheck cannot set it; your own `build.command` can"

    def _read_formats(self) -> None:
        """One entry stands for all tensors. TensorRT 11's entries have no type."""
        command = self.command
        signature = self.source.signature
        for flag, names in zip(_FORMATS, (signature.inputs, signature.outputs), strict=True):
            for text in command.values(flag):
                entries = text.split(",")
                if len(entries) not in (1, len(names)):
                    raise ConfigError(
                        f"{command.origin}: {flag} has {len(entries)} entries for {counted(len(names), 'tensor')} in "
                        f"{self.source}. Name the file that it was built from as `build_from`."
                    )
                for name, entry in zip(names, itertools.cycle(entries)):
                    kind, _, formats = entry.rpartition(":")
                    layouts = [trtexec_flags.LAYOUT_NAMES.get(word, word.upper()) for word in formats.split("+")]
                    row = dtypes.find("precision", kind) or DTYPES.get(kind)
                    if kind and not (row and self._set_dtype(name, row.name, command.origin)):
                        self.refuse(flag, entry, f"{name!r} cannot be cast to {kind} without a scale")
                    elif set(layouts).difference(LAYOUTS):
                        self.refuse(flag, entry, f"trtcheck cannot pass {name!r} in that layout")
                    elif layouts != ["LINEAR"]:
                        self.layouts[name] = Setting(OR.join(layouts), command.origin)

    def _choose_kept_nodes(self) -> None:
        target = self.target
        nodes = self.source.nodes
        by_origin: dict[str, set[str]] = defaultdict(set)
        for pattern in self.build.keep_float32:
            found = trtexec.matching(pattern, nodes)
            by_origin[CONFIGURATION].update(found)
            # A converter fuses some nodes of the original into one.
            if not (found or (target.onnx and trtexec.matching(pattern, map(name_of, models.read(target.onnx).graph)))):
                raise ConfigError(
                    f"{target.where('build', 'keep_float32')}: {self.source} has no node {pattern!r}. "
                    f"{suggest(pattern, nodes)}"
                )
        for flag, text in self.command.flags:
            if flag in _PER_LAYER and not self._why_not(flag, text):
                by_origin[self.command.origin] |= self._float32_layers(flag, text)
        kept = set().union(*by_origin.values())
        is_lowered = self.precision.half or self.precision.quantized
        self.keep_float32 = [name for name in nodes if is_lowered and name in kept]
        self._kept_origin = " and ".join(by_origin)

    def _float32_layers(self, flag: str, text: str) -> set[str]:
        """A name overrides a pattern, and a pattern the bare star."""
        types = self.command.pairs(flag, text)
        chosen: dict[str, str] = {}
        for pattern in sorted(types, key=lambda pattern: (pattern != "*", "*" not in pattern)):
            kind = types[pattern]
            names = trtexec.matching(pattern, self.source.nodes)
            chosen |= dict.fromkeys(names, kind)
            if not names:
                self.refuse(flag, f"{pattern}:{kind}", "no ONNX node has that name")
            elif not set(kind.split("+")) <= {"fp32", self.precision.half, self.precision.quantized}:
                self.refuse(flag, f"{pattern}:{kind}", "only float32 can be set for a node")
        return {name for name, kind in chosen.items() if "fp32" in kind}


def recipe_of(session: Session, source: Path | None = None, modelopt_python: Path | None = None) -> Recipe:
    """Gives the recipe of an engine that is loaded. Without its trtexec command, the precision has to do."""
    profiles = ranges([profile.bounds for profile in session.description.profiles])
    precision = session.pairing.precision.name
    target = session.target.with_settings(precision=precision, profiles=profiles)
    if source:
        theirs = sorted(signature_of(models.read(source)).inputs)
        if theirs != (ours := sorted(session.description.signature.inputs)):
            raise ConfigError(f"{nearby(source)} takes {theirs}, and the engine {ours}. Pass its own as --source.")
        target = replace(target, engine=source) if target.is_candidate else target.with_settings(build_from=str(source))
    command = None
    notes = []
    try:
        command = None if target.is_candidate else trtexec.command_of(target)
    except (ConfigError, LoadError) as error:
        notes.append(f"Building without trtexec's flags. {error}")
    recipe = Recipe(target, command or Command(), OldEngine(target, None, session.worker, session), modelopt_python)
    recipe.notes += notes
    return recipe


def with_its_command(target: Target, shared: Path | None) -> tuple[Target, Command]:
    """The command and its plugins become settings, so that the new folder has them and --untrusted sees them."""
    command = trtexec.command_of(target, None if target.is_candidate else shared)
    if not command:
        return target, Command()
    target = target.with_settings(build=replace(target.settings.build, trtexec=command.line))
    if target.is_candidate:  # Nothing builds it, but the new folder will not have the log.
        return target, Command()
    known = {Path(plugin).name for plugin in target.settings.plugins}
    named = (text for text in command.values(*_PLUGINS) if trtexec.as_path(text).name not in known)
    added = (str(_found(text, command, target) or text) for text in named)
    return target.with_settings(plugins=(*target.settings.plugins, *added)), command


def _found(text: str, command: Command, target: Target) -> Path | None:
    """The command may have run in another folder, or on another machine."""
    path = trtexec.as_path(text)
    folders = (command.folder, target.engine.parent, target.folder)
    return next(filter(Path.is_file, (folder / part for part in (path, path.name) for folder in folders)), None)
