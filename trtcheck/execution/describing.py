"""What the worker tells pytest's process about an engine and its profiles, as plain values."""

import contextlib
import dataclasses
import platform
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtcheck import references
from trtcheck.cases.corners import odd_sizes
from trtcheck.cases.learn import LearnedSpace
from trtcheck.cases.samples import SUFFIXES
from trtcheck.cases.space import RANGED
from trtcheck.config.settings import CONFIG_NAME
from trtcheck.core import (
    DTYPES,
    Array,
    Case,
    Description,
    Signature,
    TensorSpec,
    __version__,
    dtypes,
    files,
    sizes_of,
    tightest,
)
from trtcheck.core.errors import ConfigError, InputError, LoadError, TrtcheckError
from trtcheck.core.precision import EnginePrecision
from trtcheck.core.text import nearby
from trtcheck.devices import monitor
from trtcheck.execution import pairing
from trtcheck.execution.obstacle import obstacle
from trtcheck.execution.runner import Runner
from trtcheck.judge.precision import ENOUGH_VALUES, half_that_fits, telling_values
from trtcheck.worker.messages import Stage, announce


@dataclass(frozen=True, kw_only=True)
class Setup(LearnedSpace):
    """What was worked out about a profile before its first case."""

    precision: EnginePrecision
    is_noisy: bool
    reference: str
    data_dependent: tuple[str, ...]
    notes: tuple[str, ...]
    not_checked: tuple[str, ...]
    obstacle: tuple[str, ...]
    """Why no valid input can be generated, and which setting would help."""


def describe(runner: Runner) -> Description:
    runtime = runner.runtime
    environment = {"trtcheck": __version__, "python": platform.python_version(), **runtime.environment}
    environment |= monitor.versions() if runtime.gpu else {}
    return Description(
        runtime=runtime.runtime,
        library=runtime.library,
        signature=runtime.signature,
        profiles=runtime.profiles,
        environment=environment,
        has_cache=runtime.has_cache,
        plan=runtime.facts,
    )


def set_up(runner: Runner, profile: int) -> Setup:
    engine = runner.engine
    valid, judge = engine.valid_inputs(profile), engine.judge(profile)
    notes, not_checked, refusals = [], [], valid.refusals
    if runner.runtime.profiles_are_guessed:
        config = engine.target.config or CONFIG_NAME
        notes.append(f"No profile is configured, so the sizes are a guess. Set `profiles` in {config}.")
        refusals = refusals if not valid.is_usable else {}
    if not any(usual.l2 for usual in judge.usual.values()) and judge.variants.problem and valid.is_usable:
        notes.append(f"Tolerances come from the table, since {judge.variants.problem}")
    narrowed = (dim for dim in valid.space.free if dim.reason == RANGED)
    not_checked += [f"other sizes than {dim}" for dim in narrowed]
    not_checked += [f"{name!r} is ignored by the configuration" for name, rule in judge.rules.items() if rule.ignore]
    return Setup(
        space=valid.space,
        refusals=refusals,
        is_usable=valid.is_usable,
        precision=engine.precision,
        is_noisy=judge.variants.is_noisy,
        reference=engine.reference.runtime if engine.reference else "",
        data_dependent=tuple(name for name, fact in judge.facts.items() if fact.data_dependent and not fact.random),
        notes=tuple(notes),
        not_checked=tuple(not_checked),
        obstacle=() if valid.is_usable else obstacle(runner, valid),
    )


def set_up_beside_a_context(runner: Runner, profile: int, *, cold_too: bool) -> None:
    """With no warm cache a context compiles for seconds, and so long does the reference take to calibrate."""
    with runner.creating_ahead(profile, cold_too=cold_too) as is_created:
        space = runner.engine.valid_inputs(profile).space
        if not runner.engine.is_to_be_observed:
            variants = runner.engine.judge(profile).variants
            if not is_created() and variants.is_quick:
                variants.probe(runner.inputs(space.case(space.corner("min"))), salt=0, gain=1)  # To load it.


def observe(runner: Runner) -> str:
    """Settle the engine's precision. Gives the half precision that its float32 outputs fit, if it took that."""
    engine = runner.engine
    if engine.is_to_be_observed:
        engine.target = dataclasses.replace(engine.target, behaviour=half_that_fits(_telling_outputs(runner)))
    return engine.target.behaviour or ""


def _telling_outputs(runner: Runner) -> list[Array]:
    """Of a few ordinary calls. The checks meet again whatever goes wrong in them, and report it."""
    outputs: dict[str, list[Array]] = {}
    with contextlib.suppress(TrtcheckError):
        space = runner.engine.valid_inputs(0).space
        for seed in range(2 * ENOUGH_VALUES):
            call = runner.call(runner.prepare(space.case(odd_sizes(space) if seed else space.corner("min"), seed)))
            for name, value in call.outputs.items():
                # What the reference gives too, such as the rows of a table, says nothing of the arithmetic.
                if value.dtype == np.float32 and not np.array_equal(value, call.expected.get(name, ())):
                    outputs.setdefault(name, []).append(value.copy())
            is_enough = all(len(telling_values(parts)) >= ENOUGH_VALUES for parts in outputs.values())
            if is_enough and (outputs or seed):
                break
    runner.restart()
    return list(map(telling_values, outputs.values()))


def precision(runner: Runner) -> str:
    observe(runner)
    return runner.engine.precision.name


def disagreement(runner: Runner) -> str:
    return pairing.disagreement(runner.engine)


def reference_problem(runner: Runner) -> str:
    return pairing.reference_problem(runner.engine)


def reference_signature(runner: Runner, profile: int) -> Signature | None:
    """An ONNX file is only read. Any other kind shows its outputs on one call, and None if it takes none."""
    engine = runner.engine
    if path := engine.target.onnx:
        return references.read_signature(path)
    assert engine.reference
    space, declared = engine.valid_inputs(profile).space, engine.reference.signature
    if not (expected := runner.prepare(space.case(space.corner("opt"))).expected):
        return None
    outputs = {}
    for name, value in expected.items():
        own = declared.outputs[name]
        is_alike = dtypes.is_float(value) == DTYPES[own.dtype].is_float
        outputs[name] = TensorSpec(name, own.dtype if is_alike else dtypes.name_of(value), value.shape)
    return Signature(declared.inputs, outputs)


def reference_digest(runner: Runner, path: Path) -> str | None:
    """None if it cannot be read, which `signature` and `accuracy` report."""
    with contextlib.suppress(LoadError, OSError):
        return files.digest(references.files_of(path))
    return None


def unread_samples(runner: Runner) -> list[str]:
    """What lies among the samples and is none."""
    _, others = runner.sample_files
    more = f" and {len(others) - 1} more" if len(others) > 1 else ""
    return [f"{nearby(path)}{more}, since samples end in {', '.join(SUFFIXES)}" for path in others[:1]]


def sample_cases(runner: Runner, profile: int) -> list[Case]:
    """The user's samples that fit the profile."""
    paths, _ = runner.sample_files
    namesakes = Counter(path.name for path in paths)
    names = (path.name if namesakes[path.name] == 1 else f"{path.parent.name}/{path.name}" for path in paths)
    return [case for path, name in zip(paths, names, strict=True) for case in cases_in(runner, path, name, profile)]


def cases_in(runner: Runner, path: Path, name: str, profile: int) -> list[Case]:
    """Those of one file that fit the profile. One that fits no profile is an error."""
    announce(Stage(f"reading {name}"[:200]))
    cases, runtime, stored = [], runner.runtime, runner.engine.own_samples(str(path))
    for index, sample in enumerate(stored):
        sizes = sizes_of(runtime.signature, sample.inputs)
        try:
            tightest(runtime.profiles, sizes)
        except InputError as error:
            raise ConfigError(f"{path}: {error}") from None
        if not runtime.profiles[profile].refusal(sizes):
            label = name if len(stored) == 1 else f"{name}, case {index + 1}"
            cases.append(Case(profile, sample=str(path), sample_index=index, label=label))
    return cases
