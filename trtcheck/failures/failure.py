"""A failure, and its text."""

import itertools
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trtcheck.core import Call, Case, Finding, TrtcheckError, first_failure
from trtcheck.store.goldens import StoredCase

SHOWN_CALLS = 8
_WIDTH = 100

Replay = Callable[[Sequence[Case]], list[Call]]
"""It makes the cases' calls on a fresh context, in the way of the check that has failed."""

# Several checks can fail for one of these causes, and only the first of them is red.
VALUES = "value"
NO_INPUTS = "no inputs"


class Failed(TrtcheckError):
    """A check has found a fault. Its arguments are a headline and then lines of detail."""

    def __init__(self, *lines: str, causes: Sequence[str] = ()) -> None:
        super().__init__(*lines)
        self.causes = causes


@dataclass(eq=False)
class Failure(Failed):
    """Holds the calls that show a fault. A check raises it, and its message and its bundle are views of it."""

    calls: Sequence[Call]
    circumstance: str = ""
    """The headline ends with it."""
    remarks: Sequence[str] = ()
    hints: Sequence[str] = ()
    stored: StoredCase | None = None
    """This case of a golden is what it has failed against."""
    replay: Replay | None = None
    """With it, the failure is also tried with and without a runtime cache."""
    is_history: bool = False
    """The calls are all that a context has had, and are yet to be shrunk."""

    @property
    def call(self) -> Call:
        return self.calls[first_failure(self.calls)]

    @property
    def finding(self) -> Finding:
        return self.call.verdict.findings[0]

    def lines(self, profile: int | None = None) -> Iterator[str]:
        """Gives a headline, then the details. `profile` is the one that the title names."""
        calls = self.calls
        failing = first_failure(calls)
        first = self.finding
        yield f"{first.headline} {self.circumstance}".rstrip()
        names_profiles = len({profile, *(call.case.profile for call in calls)} - {None}) > 1
        shown = [number for number in range(len(calls)) if number < 2 or failing - SHOWN_CALLS + 2 < number <= failing]
        for before, number in itertools.pairwise([-1, *shown]):
            if number > before + 1:
                yield f"...      {number - before - 1} more calls"
            call = calls[number]
            where = f"profile {call.case.profile}, " if names_profiles else ""
            outcome = call.verdict.findings[0].summary if call.failed else call.status
            yield from _call_lines(f"call {number + 1}", where + call.description, outcome)
        if first.worst:
            yield f"{'worst' if first.kind != 'unwritten' else 'where':<8} {first.worst}"
        yield from (f"log      {line}" for line in first.log)
        yield from (f"also     {other.headline}: {other.summary}" for other in self.call.verdict.findings[1:])
        remark = " ".join(filter(None, self.remarks))
        yield from filter(None, (remark, "" if self.circumstance else first.hint, *self.hints))


def _call_lines(title: str, inputs: str, outcome: str) -> list[str]:
    """Gives one line, or with many inputs the error first and then those."""
    if len(inputs) <= 2 * _WIDTH:
        return [f"{title:<8} {inputs}   {outcome}"]
    indent = " " * 9
    wrapped = textwrap.wrap(
        inputs,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        max_lines=4,
        placeholder=" ... the bundle has them all",
        break_on_hyphens=False,
    )
    return [f"{title:<8} {outcome}", *wrapped]
