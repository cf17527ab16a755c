"""Arrays in, a verdict out. docs/tolerances.md states the rules."""
