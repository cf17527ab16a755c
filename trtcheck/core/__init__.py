"""The values and protocols that every other package shares. It imports none of them."""

from trtcheck.core.call import Call, first_failure
from trtcheck.core.case import Case, Standing
from trtcheck.core.device import Device, DeviceArray, Memory, Stream
from trtcheck.core.dtypes import DTYPES, Array, Tensors
from trtcheck.core.facts import InputFact, Mask, OutputFact, Ranking, TrueIs, fact_from_name
from trtcheck.core.figure import Figure
from trtcheck.core.plan import Layer, PlanFacts, ProfiledLayer
from trtcheck.core.protocols import Cache, Closing, Context, Guarded, Runtime, Stopwatch
from trtcheck.core.reference import ReferenceSource, Variants
from trtcheck.core.result import CheckTraits, Drift, ErrorMap, Report, Result, SizesTried, Trial, by_subject, has_grown
from trtcheck.core.specs import CORNERS, Bounds, Description, Profile, Shape, Signature, TensorSpec

# isort: split
from trtcheck.core.specs import pick_profile, show_bounds, show_shape, sizes_of, tightest
from trtcheck.core.timing import DISTURBANCE, Timing
from trtcheck.core.verdict import FATAL, HEADLINES, Finding, Score, Verdict

__version__ = "0.1.0"
