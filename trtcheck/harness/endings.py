"""The ways in which a check ends early. Each takes a headline, then lines of detail."""

from __future__ import annotations

from trtcheck.core.errors import TrtcheckError


class Failed(TrtcheckError):
    """The check found a fault."""


class Skipped(TrtcheckError):
    """The check does not apply."""


class Lacking(Skipped):
    """The check lacks a reference, a golden or a baseline. --trt-strict makes that a failure."""


class Inconclusive(Skipped):
    """The check ran, under conditions that make its result worthless."""
