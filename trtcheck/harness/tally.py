"""Counting a check's calls into its result."""

import math
from collections import Counter

from trtcheck.core import Call, Result, Trial
from trtcheck.core.text import counted

_MOST_TRIALS = 400


class Tally:
    def __init__(self, result: Result) -> None:
        self._result = result
        self._reasons: Counter[tuple[str, str]] = Counter()

    def add(self, call: Call) -> None:
        result, case, scores = self._result, call.case, call.verdict.scores
        result.counts[call.status] = result.counts.get(call.status, 0) + 1
        if case.profile == result.profile and case.sizes and (len(result.trials) < _MOST_TRIALS or call.failed):
            used = max((score.used for score in scores.values()), default=0.0)
            result.trials.append(Trial(dict(case.sizes), call.status, round(min(used, 1e6), 3)))
        if call.status not in ("ok", "failed"):
            self._reasons[call.status, call.verdict.reason] += 1
            return
        for name, score in scores.items():
            known = result.worst.get(name)
            if math.isfinite(score.error) and (not known or score.relative.error >= known.error):
                result.worst[name] = score.relative

    @property
    def is_enough(self) -> bool:
        """A few easy cases among many that are out of range are no check of the engine."""
        return 4 * self._result.counts.get("ok", 0) > self._result.counts.get("out of range", 0)

    def list_unchecked(self) -> None:
        """A line for each status, with its most common reason."""
        for status in dict.fromkeys(status for status, _ in self._reasons):
            reason = next(reason for (other, reason), _ in self._reasons.most_common() if other == status)
            self._result.not_checked.append(f"{counted(self._result.counts[status], 'case')} {status}: {reason}")
        self._reasons.clear()
