"""Running one check to its result."""

from __future__ import annotations

import time
from importlib import import_module

from trtcheck.core.errors import ConfigError, TrtcheckError
from trtcheck.harness.job import Failed, Inconclusive, Job, Skipped, Wanting

# A fault in one of these keeps an engine's outputs out of the goldens.
_AGAINST_REFERENCE = ("signature", "accuracy", "sequence")


def run_check(job: Job, is_last: bool = False) -> bool:
    """Fill in `job.result`. Returns whether the configuration was at fault.

    An engine's last check also answers for freeing it.
    """
    result, start, misconfigured = job.result, time.monotonic(), False
    result.runtime, result.environment = job.description.runtime, dict(job.description.environment)
    result.bounds = job.profile.key
    try:
        import_module(f"trtcheck.checks.{result.check}").run(job)
    except Skipped as skip:
        result.outcome, result.message = (
            "inconclusive" if isinstance(skip, Inconclusive) else "skipped",
            str(skip),
        )
        if isinstance(skip, Wanting) and job.options.strict:
            result.fail("not checked, under --trt-strict", str(skip))
    except Failed as failure:
        result.fail(*failure.args)
    except TrtcheckError as error:
        misconfigured = isinstance(error, ConfigError)
        result.fail(f"{result.check} cannot run", *error.args)
    try:
        if is_last:
            job.worker.release(job.target)
    except TrtcheckError as error:
        result.fail("the engine cannot be freed", *error.args)
    job.summarize()
    if result.outcome == "failed" and result.check in _AGAINST_REFERENCE and job.target.onnx:
        job.memo.setdefault("failed", f"test_{result.check}[{result.subject}]")
    result.seconds = round(time.monotonic() - start, 3)
    return misconfigured
