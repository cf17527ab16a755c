"""One module for each check, and the registry of them."""

from trtcheck.checks.accuracy import Accuracy
from trtcheck.checks.added import Added, Check
from trtcheck.checks.batch import Batch
from trtcheck.checks.concurrency import Concurrency
from trtcheck.checks.cuda_graph import CudaGraph
from trtcheck.checks.golden import GoldenCheck
from trtcheck.checks.layers import Layers
from trtcheck.checks.quality import Quality
from trtcheck.checks.rollout import Rollout
from trtcheck.checks.run import BaseCheck
from trtcheck.checks.sequence import SequenceCheck
from trtcheck.checks.signature import SignatureCheck
from trtcheck.checks.timing import TimingCheck
from trtcheck.core import extensions

_BUILT_IN = (
    SignatureCheck,
    Accuracy,
    Quality,
    Rollout,
    SequenceCheck,
    Batch,
    Concurrency,
    CudaGraph,
    GoldenCheck,
    TimingCheck,
    Layers,  # Building its twin unloads the engine, so it comes last.
)


def registry() -> dict[str, BaseCheck]:
    """Gives every check by name, in the order of the tests. Those of other packages come last."""
    checks: dict[str, BaseCheck] = {kind.name: kind() for kind in _BUILT_IN}
    for name, entry in extensions.installed("trtcheck.checks", set(checks)).items():
        checks[name] = Added(name, extensions.create(entry, Check))
    return checks
