"""The settings of trtcheck.toml, as values. Each field's annotation is also its validation."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from trtcheck.core import Category, ConfigError, TrueIs, nearby
from trtcheck.core.extensions import is_function
from trtcheck.core.schema import Amount, AtLeast, Count, Strings

Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8"]
Specialization = Literal["lazy", "eager", "none"]
SPECIALIZATIONS: tuple[str, ...] = get_args(Specialization)
CONFIG_NAME = "trtcheck.toml"
PLAN_SUFFIXES = (".engine", ".plan", ".trt", ".eng", ".trtmodel")


def file_of(text: str | Path) -> str:
    """Gives the file or the module of a setting that names a file or a function."""
    return str(text).rpartition(":")[0] if is_function(text) else str(text)


def is_code(text: str | Path) -> bool:
    """A .pt2 file may hold pickles."""
    return is_function(text) or Path(text).suffix.lower() == ".pt2"


def is_command_line(text: str) -> bool:
    """Tells a trtexec command from the name of a file."""
    return bool(re.search(r"(^|\s)--\w", text))


def is_onnx(reference: Path) -> bool:
    """An ONNX file may have any name that is no other kind's."""
    return not is_code(reference) and reference.suffix.lower() not in PLAN_SUFFIXES


@dataclass(frozen=True)
class InputRule:
    kind: Literal["values", "mask", "length"] | None = None
    range: tuple[float | int, float | int] | None = None
    """Whole numbers stay whole: a range of int64 values would not survive as floats."""
    length_of: str | None = None
    distributions: Strings | None = None
    non_finite: bool = False
    values: tuple[float | int | bool, ...] | None = None
    padding: Literal["left", "right", "both"] | None = None
    true_is: TrueIs | None = None
    modified: bool = False
    """The engine writes to it by design."""


@dataclass(frozen=True)
class DimRule:
    multiple_of: Annotated[int, AtLeast(1)] | None = None
    min: Count | None = None
    max: Count | None = None


@dataclass(frozen=True)
class OutputRule:
    compare: str = "ordered"
    """It names a metric."""
    axis: int | None = None
    atol: Amount | None = None
    rtol: Amount | None = None
    spread: Amount | None = None
    ignore: bool = False
    non_finite: bool = False
    partly_written: bool = False
    """The engine leaves some of it unwritten by design."""

    @property
    def has_tolerance(self) -> bool:
        return self.atol is not None or self.rtol is not None


@dataclass(frozen=True)
class ShapeRange:
    min: tuple[int, ...]
    max: tuple[int, ...]
    opt: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Build:
    """Says how `trtcheck build` makes the engine."""

    trtexec: str | None = None
    """It is a log, a script, or the command line itself."""
    convert: Literal["autocast", "quantize"] | None = None
    keep_float32: Strings = ()
    unfuse: Strings = ()
    command: tuple[str, ...] = ()


@dataclass(frozen=True)
class Known:
    """Describes a failure that is expected. All but `check` and `reason` narrow it."""

    check: str
    reason: str
    output: str | None = None
    kind: str | None = None
    profile: Count | None = None
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    values: Category | None = None
    error: Amount | None = None
    tensorrt: str | None = None
    gpu: str | None = None
    intermittent: bool = False


@dataclass(frozen=True)
class Defaults:
    """Holds what `[defaults]` can set for every engine."""

    examples: Count = 50
    precision: Precision | None = None
    plugins: Strings = ()
    allow_host_code: bool = False
    kernel_specialization: Specialization | None = None
    reference_device: Literal["auto", "cpu"] = "auto"
    memory_budget_mb: Amount = 4096
    golden_budget_mb: Amount = 8
    timing_threshold: Amount = 0.05
    copy_samples: bool = False
    independent_rows: bool | None = None
    max_tolerance: Amount | None = None
    layers: bool = False


@dataclass(frozen=True)
class Settings(Defaults):
    """Holds one `[engines.NAME]` table."""

    engine: str | None = None
    onnx: str | None = None
    reference: str | bool | None = None
    operators: dict[str, str] = field(default_factory=dict)
    build_from: str | None = None
    build: Build = Build()
    samples: Strings = ()
    preprocess: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    steps: Annotated[int, AtLeast(2)] = 200
    adjust: str | None = None
    profiles: tuple[dict[str, ShapeRange], ...] = ()
    inputs: dict[str, InputRule] = field(default_factory=dict)
    dims: dict[str, str | DimRule] = field(default_factory=dict)
    outputs: dict[str, OutputRule] = field(default_factory=dict)
    known: tuple[Known, ...] = ()

    @property
    def ignored(self) -> set[str]:
        """Gives the outputs that are not compared."""
        return {name for name, rule in self.outputs.items() if rule.ignore}

    @property
    def companions(self) -> list[str]:
        """Gives the functions and files that it names besides models, plugins and samples."""
        named = (self.reference, self.adjust, self.preprocess, *self.operators.values())
        return [*(text for text in named if text and isinstance(text, str)), *filter(is_function, self.metrics)]

    def with_paths(self, moved: Callable[[str], str]) -> "Settings":
        """Gives a copy with every file and module but the samples put through `moved`."""

        def place(text: Any) -> Any:
            if not (text and isinstance(text, str)):
                return text
            file = file_of(text)
            return moved(file) + text.removeprefix(file)

        keys = ("engine", "onnx", "reference", "build_from", "adjust", "preprocess")
        log = self.build.trtexec
        return replace(
            self,
            build=replace(self.build, trtexec=moved(log) if log and not is_command_line(log) else log),
            **{key: place(getattr(self, key)) for key in keys},
            plugins=tuple(map(moved, self.plugins)),
            operators={name: place(text) for name, text in self.operators.items()},
            metrics={place(key) if is_function(key) else key: least for key, least in self.metrics.items()},
        )


@dataclass(frozen=True)
class Target:
    """Describes an engine to check. Paths are absolute, those in `settings` too."""

    name: str
    engine: Path
    reference: Path | None = None
    settings: Settings = field(default_factory=Settings)
    config: Path | None = None
    folder: Path = Path()
    """It was found in this engine folder."""
    no_reference: str = ""
    """It says why there is no reference, and how to name one."""
    ambiguous: bool = False
    is_broken: bool = False
    """Its `reference` cannot be loaded."""
    is_guess: bool = False
    """The reference's name leaves doubt that it is this engine's."""
    graph: Path | None = None
    """This ONNX file is not the reference, and still tells the signature and the valid inputs."""
    is_untrusted: bool = False
    """No code that its configuration names may run."""
    table: str = ""
    """This is its table in `config`. In a subfolder's file, that name may be shorter than the engine's."""
    behaviour: str | None = field(default=None, compare=False)
    """Its float32 outputs fit this half precision, or none if it is "". It is None until the engine has run."""
    is_piece: bool = False
    """It was cut from a larger graph, so only stored inputs make sense for it."""

    @property
    def is_candidate(self) -> bool:
        return self.engine.suffix.lower() == ".onnx"

    @property
    def pinned(self) -> Path:
        """Gives the folder of the bundles that every run tries."""
        return self.folder / "pinned"

    @property
    def onnx(self) -> Path | None:
        """Gives its ONNX file, even one that cannot be run or is not the reference."""
        return self.reference if self.reference and is_onnx(self.reference) else self.graph

    @property
    def sources(self) -> list[Path]:
        """Gives the ONNX files whose nodes it may have."""
        return [Path(path) for path in dict.fromkeys((self.onnx, self.settings.build_from)) if path]

    @property
    def original(self) -> Path | None:
        """Gives what it is held against, if only for its signature."""
        return self.reference or self.graph

    @property
    def paths(self) -> list[str]:
        """Gives every file and module that it is run or checked with, but the samples."""
        settings = self.settings
        named = (self.engine, self.reference, *self.sources, *settings.plugins, *settings.companions)
        return list(dict.fromkeys(file_of(text) for text in named if text))

    @property
    def code(self) -> list[str]:
        """Lists the code that its configuration runs, for people to read."""
        settings = self.settings
        functions = filter(is_code, (self.reference or "", *settings.companions))
        named = [*settings.plugins, *dict.fromkeys(map(file_of, functions))]
        shown = [nearby(Path(text)) if Path(text).is_absolute() else text for text in named]
        return [*shown, f"any host code in {nearby(self.engine)}"] if settings.allow_host_code else shown

    @property
    def guess_note(self) -> str:
        assert self.reference
        return f"Pairing it with {nearby(self.reference)} is a guess from the names. Set `onnx` under {self.where()}."

    def require_trust(self) -> None:
        if self.is_untrusted and self.code:
            raise ConfigError(
                f"{self.where()} names code, which an untrusted run refuses: {', '.join(self.code)}. "
                "Read that code, and run without the option if you trust it."
            )

    def with_settings(self, **changes: Any) -> "Target":
        return replace(self, settings=replace(self.settings, **changes))

    def without_reference(self, why: str, *, keep_graph: bool) -> "Target":
        graph = self.onnx if keep_graph else None
        return replace(self, reference=None, no_reference=why, graph=graph, is_guess=False)

    def where(self, *keys: str) -> str:
        """Gives the place of a setting, for a message."""
        return f"{self.config or CONFIG_NAME}: {table_name('engines', self.table or self.name, *keys)}"


def code_lines(targets: Iterable[Target]) -> list[str]:
    """Gives the lines that name each configuration's code before any of it runs."""
    trusted = (target for target in targets if not target.is_untrusted)
    lines = (f"{nearby(target.config)} runs {code}" for target in trusted if target.config for code in target.code)
    return list(dict.fromkeys(lines))


def table_name(*keys: str) -> str:
    """Gives the keys as one dotted key of TOML."""
    if all(re.fullmatch(r"[A-Za-z0-9_-]+", key) for key in keys):
        return ".".join(keys)
    import tomlkit  # It takes 30 ms to import, and most runs quote no key.

    return tomlkit.key(keys).as_string()
