"""Tolerances and verdicts, as functions of arrays."""
