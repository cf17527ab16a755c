"""Having scouts compile for the shapes that a search is about to try, without blaming a case for their crash."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from trtcheck.core import Case
from trtcheck.harness.failure import fail
from trtcheck.harness.run import CheckRun


@contextlib.contextmanager
def scouting(run: CheckRun) -> Iterator[Callable[[Sequence[Case]], None]]:
    """Gives the function that names the cases to come. Call it once an ordinary case has passed."""

    def send(cases: Sequence[Case]) -> None:
        if run.description.has_cache and run.result.counts.get("ok") and not run.unplaced_crash:
            run.send_scouts(cases)

    try:
        yield send
    finally:
        run.recall_scouts()
    kinds = {finding.kind for call in run.unplaced_crash for finding in call.verdict.findings}
    # Scouts can themselves use up memory or time, and do not ask the reference whether a shape is valid.
    if kinds & {"crash", "cuda_error"} and "rejected" not in run.result.counts:
        fail(run, run.unplaced_crash)
    if kinds:
        summary = run.unplaced_crash[-1].verdict.findings[0].summary
        run.result.notes.append(f"While other contexts compiled ahead, and not without them: {summary}.")
