"""pytest's side of a check: its run, its tally, shrinking and bundles."""
