"""accuracy: corners, samples and generated cases against the reference, on one context."""

from trtcheck.harness import sensitivity
from trtcheck.harness.failure import try_last_failure
from trtcheck.harness.kinds import PlainCheck
from trtcheck.harness.pinning import try_pinned
from trtcheck.harness.run import CheckRun
from trtcheck.harness.search import Search


class Accuracy(PlainCheck):
    name = "accuracy"
    needs_reference = gates_recording = searches = True

    def run(self, run: CheckRun) -> None:
        setup, result = run.setup(), run.result
        rules = [str(dim) for dim in setup.space.dims.values() if dim.reason]
        result.notes += setup.notes
        result.not_checked += setup.not_checked
        if setup.usable < 1:
            share = "all" if not setup.usable else "over 99.9%" if setup.usable <= 5e-4 else f"{1 - setup.usable:.1%}"
            why = f": {'; '.join(rules)}" if rules else ""
            result.not_checked.append(f"{share} of the profile's shapes, which the reference rejects{why}")
        if setup.refusals:
            run.fail(
                f"the profile's {' and '.join(setup.refusals)} cannot run",
                *(f"{which:<8} {_sizes(run, which)}   {reason}" for which, reason in setup.refusals.items()),
                *(f"usable   {rule}" for rule in rules),
                "The reference rejects that input. "
                f"Narrow the profile, or state valid inputs under {run.target.where()}.",
            )
        try_last_failure(run)
        try_pinned(run)
        search = Search(run)
        search.run()
        sensitivity.assess(run, search.passed)


def _sizes(run: CheckRun, which: str) -> str:
    return ", ".join(f"{name} {list(getattr(bounds, which))}" for name, bounds in run.profile.bounds.items())
