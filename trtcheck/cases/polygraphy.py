"""Inputs and outputs in Polygraphy's JSON. It imports torch wherever that is installed, unless it is hidden."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from trtcheck.core import Array, RecordError, Tensors
from trtcheck.core.extensions import hidden


def _serde() -> Any:
    from polygraphy import json
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1
    return json


def read_inputs(path: Path) -> list[dict[str, Array]]:
    """Reads what `polygraphy run --save-inputs` wrote."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        with nullcontext() if '"tensor":' in text else hidden("torch"):
            stored = _serde().from_json(text)
        feeds = stored if isinstance(stored, list) else [stored]
        return [{name: np.asarray(value) for name, value in feed.items()} for feed in feeds]
    except Exception as error:  # Its decoders raise whatever NumPy, torch or base64 do.
        raise RecordError(
            f"{path}: these are not Polygraphy's inputs ({error}). Write them with `polygraphy run --save-inputs`."
        ) from None


@hidden("torch")
def encode_inputs(calls: Sequence[Tensors]) -> bytes:
    return str(_serde().to_json([dict(call) for call in calls])).encode()


@hidden("torch")
def encode_outputs(runner: str, calls: Sequence[Tensors]) -> bytes:
    serde = _serde()
    from polygraphy.comparator import RunResults

    results = RunResults()
    results.add([dict(call) for call in calls], runner_name=runner)
    return str(serde.to_json(results)).encode()
