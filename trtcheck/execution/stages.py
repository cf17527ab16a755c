"""The stages that an engine's work goes through, and what an error in one of them means."""

import re

from trtcheck.core import Device, Finding
from trtcheck.core.errors import DeviceMemoryError, Fatal, TrtcheckError
from trtcheck.worker.messages import Stage

BUILDING = Stage("building the engine", patience=86400.0)
LOADING = Stage("loading the engine", 10)
UNLOADING = Stage("freeing the engine", 10)
CREATING = Stage("creating a context", 10)
CLOSING = Stage("freeing a context", 10)
LOADING_REFERENCE = Stage("loading the reference")
REFERENCE = Stage("running the reference")
_OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory", re.IGNORECASE)  # In the words of CUDA and of TensorRT.


def refusal(error: TrtcheckError, gpu: Device | None) -> Finding:
    """The finding for a call that failed, unless the worker cannot go on after it."""
    if isinstance(error, DeviceMemoryError) or _OUT_OF_MEMORY.search(str(error)):
        raise Fatal("out_of_memory", error.summary)
    if gpu:
        gpu.require_sound()
    return Finding("refused", "", error.summary, log=error.details)
