"""One call of the engine, watched for what it does to memory."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from trtcheck.compare import explain
from trtcheck.core.dtypes import Array, Tensors
from trtcheck.core.errors import TrtcheckError
from trtcheck.core.verdict import Finding
from trtcheck.worker.messages import Fatal

# Both are large as floats, so that an engine that adds to its output shows too.
POISONS = (0x7B, 0xF6)
Watched = tuple[dict[str, Array], list[Finding]]


def watched_call(context: Any, inputs: Tensors) -> Watched:
    if not hasattr(context, "_enqueue"):  # ONNX Runtime owns a candidate's memory.
        return context.run(inputs), []

    def call(poison: int) -> Watched:
        pending = context._enqueue(inputs, None, False, poison)
        return pending.wait(), memory_findings(pending._binding)

    return watch(call)


def memory_findings(binding: Any) -> list[Finding]:
    return [Finding(*fault) for fault in binding.memory_faults()]


def watch(call: Callable[[int], Watched]) -> Watched:
    """An element that equals the poison may be a true result, so it has to equal a second poison too."""
    outputs, findings = call(POISONS[0])
    suspects = {name: mask for name, value in outputs.items() if (mask := _poisoned(value, POISONS[0])).any()}
    if suspects:
        again, _ = call(POISONS[1])
        for name, mask in suspects.items():
            if (
                again[name].shape == mask.shape
                and (unwritten := np.asarray(mask & _poisoned(again[name], POISONS[1]))).any()
            ):
                first = np.unravel_index(int(np.argmax(unwritten)), unwritten.shape)
                summary = f"{np.count_nonzero(unwritten)} of {unwritten.size} elements still hold the poison"
                place = f"{name}[{','.join(map(str, first))}] is the first{explain.where(unwritten)}"
                findings.append(Finding("unwritten", name, summary, place))
    return outputs, findings


def _poisoned(array: Array, poison: int) -> Array:
    return np.asarray(array.view(f"u{array.itemsize}") == int.from_bytes(bytes([poison]) * array.itemsize, "little"))


def refusal(error: TrtcheckError, gpu: Any) -> Finding:
    """The finding for a call that failed, unless the worker cannot go on after it."""
    summary, *log = str(error).splitlines()
    if re.search(r"out of memory|OutOfMemory|no memory for", str(error), re.IGNORECASE):
        raise Fatal("out_of_memory", summary)
    try:
        if gpu:
            gpu.synchronize()
    except RuntimeError as sticky:
        raise Fatal("cuda_error", str(sticky).strip().partition("\n")[0]) from None
    return Finding("refused", "", summary, log=tuple(line.strip() for line in log))
