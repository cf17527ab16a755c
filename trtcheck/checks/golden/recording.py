"""--trt-update-golden: record all of an engine's profiles, or none."""

from collections import defaultdict
from dataclasses import replace

from trtcheck.cases import corners
from trtcheck.cases.strategies import draw_cases
from trtcheck.checks.run import CheckRun
from trtcheck.core import Case, Figure, counted
from trtcheck.failures.failure import Failed, Failure
from trtcheck.store import goldens
from trtcheck.store.goldens import Golden, StoredProfile

_GENERATED = 6
_KEPT = "The old golden, if there is one, is kept."


def make_golden(run: CheckRun) -> tuple[Golden, dict[str, bytes]]:
    target, description = run.target, run.description
    figures: dict[int, list[Figure]] = defaultdict(list)
    for gate in run.gates():
        if gate.outcome == "failed" and not gate.is_unchecked:
            headline = f"not recorded, since the engine fails test_{gate.check}[{gate.subject}]: {gate.headline}"
            raise Failed(headline, *gate.details, _KEPT)
        # The samples' paths stay out of a golden.
        figures[gate.profile] += [replace(figure, worst=()) for figure in gate.quality]
    budget = target.settings.golden_budget_mb * 2**20 / len(description.profiles)
    profiles = []
    files: dict[str, bytes] = {}
    for profile in description.profiles:
        setup = run.setup if profile == run.profile else run.session.setup(profile.index)
        if setup.refusals:
            raise Failed(
                f"not recorded, since the {' and '.join(setup.refusals)} of profile {profile.index} cannot run", _KEPT
            )
        recording = run.session.record(_cases(run, profile.index), budget)
        if recording.failure:
            headline, *rest = Failure(recording.failure).lines()
            raise Failed(f"not recorded, since on profile {profile.index} {headline}", *rest, _KEPT)
        if not recording.cases:
            raise Failed(
                f"not recorded, since no case of profile {profile.index} could be stored",
                recording.left_out[0],
                f"Raise golden_budget_mb or give valid inputs under {target.where()}. {_KEPT}",
            )
        inputs, outputs = goldens.blob_for("inputs", recording.inputs), goldens.blob_for("outputs", recording.outputs)
        files |= {inputs.file: recording.inputs, outputs.file: recording.outputs}
        profiles.append(
            StoredProfile(
                dict(profile.bounds),
                inputs,
                outputs,
                tuple(recording.cases),
                tuple(recording.left_out),
                tuple(figures[profile.index]),
            )
        )
    signature = description.signature
    golden = Golden(
        engine=target.name,
        folder=target.folder.name,
        engine_sha256=run.session.engine_digest,
        onnx_sha256=run.session.reference_digest,
        precision=run.session.pairing.precision.name,
        environment=dict(description.environment),
        inputs={name: str(spec) for name, spec in signature.inputs.items()},
        outputs={name: str(spec) for name, spec in signature.outputs.items()},
        profiles=tuple(profiles),
        plan=description.plan,
    )
    return golden, files


def same_subject(old: Golden, new: Golden) -> bool:
    """Tells whether they differ at most in the outputs' last bits, which some engines do from run to run."""

    def bare(golden: Golden) -> object:
        profiles = [
            (
                profile.bounds,
                profile.inputs,
                [case.sample for case in profile.cases],
                profile.left_out,
                [(figure.metric, figure.least, figure.count) for figure in profile.quality],
            )
            for profile in golden.profiles
        ]
        return replace(golden, profiles=()), profiles

    return bare(old) == bare(new)


def note_left_out(run: CheckRun, profile: StoredProfile) -> None:
    if profile.left_out:
        shown = "; ".join(profile.left_out[:3]) + ("; more in the manifest" if len(profile.left_out) > 3 else "")
        run.result.not_checked.append(f"the golden leaves out {counted(len(profile.left_out), 'case')}: {shown}")


def _cases(run: CheckRun, profile: int) -> list[Case]:
    """The most telling come first, since the budget cuts from the end. No seed of the run goes in."""
    space = run.session.space(profile)
    fixed, first = corners.corners(space, 0), len(corners.bounds(space, 0))
    odd = corners.odd_sizes(space)
    generated = [replace(case, label="generated") for case in draw_cases(space, _GENERATED, 0)]
    seeds = [space.case(odd, seed, "generated") for seed in (101, 102)]
    return [
        fixed[0],
        *run.session.samples(profile),
        *seeds,
        *fixed[1:first],
        *generated[:2],
        *fixed[first:],
        *generated[2:],
    ]
