"""Whether an engine keeps the reference that it was given."""

import dataclasses

from trtcheck import references
from trtcheck.config.settings import Target
from trtcheck.core.errors import LoadError
from trtcheck.core.text import nearby
from trtcheck.execution.loaded import LoadedEngine
from trtcheck.judge.signatures import differences


def disagreement(engine: LoadedEngine) -> str:
    """The first, with a reference that is a guess. A build may change dtypes, so those do not count."""
    target = engine.target
    assert target.reference
    try:
        graph = references.read_signature(target.reference)
    except LoadError as error:
        return error.summary
    found = (differences(profile, graph, target.settings, dtypes=False) for profile in engine.runtime.profiles)
    return next((line for lines in found for line in lines), "")


def confirmed(target: Target, disagreement: str) -> Target:
    """A guess from the names stands only if the signatures agree."""
    if not (disagreement and target.reference):
        return target
    why = f"{nearby(target.reference)} has a similar name, but does not fit ({disagreement.rstrip('.')})."
    return target.without_reference(f"{why} Set `onnx` under {target.where()}.", keep_graph=False)


def reference_problem(engine: LoadedEngine) -> str:
    """Why it cannot be loaded."""
    try:
        engine.reference  # noqa: B018
    except LoadError as error:
        return str(error)
    return ""


def unloadable(target: Target, why: str) -> Target:
    """An ONNX file may hold what only TensorRT can run. Any other reference was named to be used."""
    bare = target.without_reference(f"The reference cannot be loaded. {why}", keep_graph=True)
    return dataclasses.replace(bare, is_broken=target.reference != target.onnx)
