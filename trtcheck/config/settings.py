"""The settings of trtcheck.toml, as values. Each field's annotation is also its validation."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

import tomlkit

from trtcheck.core import TrueIs
from trtcheck.core.schema import Strings, at_least

Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8"]
Specialization = Literal["lazy", "eager", "none"]
SPECIALIZATIONS: tuple[str, ...] = get_args(Specialization)
CONFIG_NAME = "trtcheck.toml"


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


@dataclass(frozen=True)
class DimRule:
    multiple_of: int | None = field(default=None, metadata=at_least(1))
    min: int | None = field(default=None, metadata=at_least(0))
    max: int | None = field(default=None, metadata=at_least(0))


@dataclass(frozen=True)
class OutputRule:
    compare: str = "ordered"
    """The name of a metric."""
    axis: int | None = None
    atol: float | None = field(default=None, metadata=at_least(0))
    rtol: float | None = field(default=None, metadata=at_least(0))
    ignore: bool = False
    non_finite: bool = False

    @property
    def has_tolerance(self) -> bool:
        return self.atol is not None or self.rtol is not None


@dataclass(frozen=True)
class ShapeRange:
    min: tuple[int, ...]
    max: tuple[int, ...]
    opt: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Defaults:
    """What `[defaults]` can set for every engine."""

    examples: int = field(default=50, metadata=at_least(0))
    precision: Precision | None = None
    plugins: Strings = ()
    allow_host_code: bool = False
    kernel_specialization: Specialization | None = None
    reference_device: Literal["auto", "cpu"] = "auto"
    memory_budget_mb: float = field(default=4096, metadata=at_least(0))
    golden_budget_mb: float = field(default=8, metadata=at_least(0))
    timing_threshold: float = field(default=0.05, metadata=at_least(0))
    independent_rows: bool | None = None
    max_tolerance: float | None = field(default=None, metadata=at_least(0))


@dataclass(frozen=True)
class Settings(Defaults):
    """One `[engines.NAME]` table."""

    engine: str | None = None
    onnx: str | None = None
    build_from: str | None = None
    samples: Strings = ()
    adjust: str | None = None
    profiles: tuple[dict[str, ShapeRange], ...] = ()
    inputs: dict[str, InputRule] = field(default_factory=dict)
    dims: dict[str, str | DimRule] = field(default_factory=dict)
    outputs: dict[str, OutputRule] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    """An engine to check. Paths are absolute, those in `settings` too."""

    name: str
    engine: Path
    reference: Path | None = None
    settings: Settings = field(default_factory=Settings)
    config: Path | None = None
    folder: Path = Path()
    """The engine folder in which it was found."""
    no_reference: str = ""
    """Why there is no reference, and how to name one."""
    ambiguous: bool = False
    is_piece: bool = False
    """It was cut from a larger graph, so only stored inputs make sense for it."""

    @property
    def is_candidate(self) -> bool:
        return self.engine.suffix.lower() == ".onnx"

    @property
    def pinned(self) -> Path:
        """Where the bundles lie that every run tries."""
        return self.folder / "pinned"

    def where(self, *keys: str) -> str:
        """The place of a setting, for a message."""
        return f"{self.config or CONFIG_NAME}: {table_name('engines', self.name, *keys)}"


def table_name(*keys: str) -> str:
    """Dotted keys as TOML spells them."""
    return tomlkit.key(keys).as_string() if keys else ""
