"""The values and helpers that three or more packages share. It imports none of those packages."""

from trtcheck.core.arrays import all_finite, identical, is_equal, is_finite, norms
from trtcheck.core.calls import FATAL, HEADLINES, Call, Case, Category, Finding, Score, Verdict, first_failure
from trtcheck.core.dtypes import DTYPES, WIDE_INTEGERS, Array, Tensors
from trtcheck.core.errors import ConfigError, InputError, LoadError, RecordError, RunError, TrtcheckError, suggest
from trtcheck.core.facts import InputFact, Mask, OutputFact, Ranking, TrueIs, fact_from_name, is_named
from trtcheck.core.files import Closing
from trtcheck.core.paths import absolute, from_home, nearby, relative, with_relative_paths
from trtcheck.core.precision import HALVES, QUANTIZED, ROUNDOFF, Arithmetic, EnginePrecision, coarsest
from trtcheck.core.results import Drift, Figure, LayerComparison, LayerError, Report, Result
from trtcheck.core.specs import (
    CORNERS,
    Bounds,
    PlanFacts,
    Profile,
    Shape,
    Signature,
    TensorSpec,
    show_shape,
    sizes_of,
    tightest,
)
from trtcheck.core.text import command, counted, milliseconds, one_line, percent, printable, size, some_of
from trtcheck.core.times import Layer, ProfiledLayer, Timing

__version__ = "0.1.0"
