"""One call of the engine, watched for what it does to memory."""

from __future__ import annotations

import re
from typing import Any

from trtcheck.core.errors import DeviceMemoryError, TrtcheckError
from trtcheck.core.verdict import Finding
from trtcheck.worker.messages import Fatal


def refusal(error: TrtcheckError, gpu: Any) -> Finding:
    """The finding for a call that failed, unless the worker cannot go on after it."""
    if isinstance(error, DeviceMemoryError) or re.search(r"out of memory|OutOfMemory", str(error), re.IGNORECASE):
        raise Fatal("out_of_memory", error.summary)
    try:
        if gpu:
            gpu.synchronize()
    except RuntimeError as sticky:
        raise Fatal("cuda_error", str(sticky).strip().partition("\n")[0]) from None
    return Finding("refused", "", error.summary, log=error.details)
